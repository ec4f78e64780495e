"""What a widget shows, as an output that a saved notebook keeps."""

from typing import Any

from inspector.model import Compilation
from inspector.views import assets, overview, wording
from inspector.views.graph.static_image import static_image
from inspector.views.markup import Child, el, encodable
from inspector.views.panels.base import tabs
from inspector.views.requests import RequestHandler

_PARTS = {"summary": ["summary"], "findings": ["findings"], "calls": ["lanes"]}
_PARTS["dashboard"] = ["summary", "findings", "lanes"]


def bundle(
    handler: RequestHandler, shown: dict[str, Any], panel: str, selection: dict[str, Any], name: str
) -> dict[str, str]:
    """`shown` is the overview, and `name` the class by which the widget hides this copy."""
    journal = handler.journal
    shown = shown | {"summary": overview.summary(journal, static=True)}
    parts: list[Child] = [el(f".section.{each}", *shown[each]) for each in _PARTS.get(panel, ())]
    compilation = journal.compilation(selection["compilation"])
    scope = next((tab.scope for tab in tabs() if tab.name == panel), "")
    if scope == "recording" or (scope == "compilation" and compilation):
        subject = selection["compilation"] if scope == "compilation" else None
        parts.append(el(".section.bounded", *handler.answer(["panel", subject, panel])))
    elif compilation and panel in ("dashboard", "stages") and selection.get("step") is not None:
        step = handler.answer(["step", compilation.id, selection["step"], 0])
        parts.append(el(".section", step["says"], step["code"]))
    elif panel == "dashboard" and (journal.tunings or journal.watched or journal.profiles):
        tab = "tune" if journal.tunings else "values" if journal.watched else "profile"
        parts.append(el(".section.bounded", *handler.answer(["panel", None, tab])))
    elif compilation and panel in ("dashboard", "stages"):
        parts.append(_picture(compilation, selection.get("stage")))
    parts.append(el(".section.dim", "A static copy. Run the cell to explore it."))
    return {
        "text/html": assets.static_html(*parts, name=f"snapshot.{name}"),
        "text/plain": encodable(wording.totals(journal)),
    }


def _picture(compilation: Compilation, wanted: str | None) -> Child:
    drawable = {name: stage for name, stage in compilation.stages.items() if stage.nodes}
    name = next((n for n in (wanted, "rewritten", "aten", *drawable) if n in drawable), None)
    if name is None:
        return None
    caption = f"{compilation.function}, compilation {compilation.id}, stage {name}"
    return el(".section", el("p.dim", caption), el(".figure", static_image(drawable[name])))
