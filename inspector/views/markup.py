"""Panels as trees of plain lists, which the browser and `html` both build without parsing text.

An element is `[tag, attributes, *children]`, and a child is an element or a string. Strings only
ever become text, so the user's names cannot become markup.
"""

import json
import re
from collections.abc import Iterable, Sequence, Sized
from html import escape
from typing import Any

from inspector.model import Compilation, Location
from inspector.observe.cells import as_typed

Element = list[Any]
Child = Element | str | None

_CODE = re.compile(r"`([^`]+)`")
_SURROGATE = re.compile("[\ud800-\udfff]")


def el(selector: str, *children: Child, **attributes: object) -> Element:
    """`el("td.dim", "text", title="x")`. Classes get our prefix; empty children are left out."""
    tag, *classes = selector.split(".")
    named = {
        name.replace("_", "-"): str(value)
        for name, value in attributes.items()
        if value is not None and value != ""
    }
    if any(classes):
        named["class"] = " ".join(f"ci-{name}" for name in classes if name)
    return [tag or "div", named, *(child for child in children if child)]


def prose(text: str, selector: str = "span") -> Element:
    """Text in which code stands in backticks."""
    parts = _CODE.split(text)
    return el(selector, *(el("code", part) if i % 2 else part for i, part in enumerate(parts)))


def chip(text: str, tone: str = "plain") -> Element:
    return el(f"span.chip.{tone}", text)


def message(text: str) -> Element:
    return prose(text, "p.message")


def button(selector: str, selection: dict[str, Any], *children: Child, **more: object) -> Element:
    """A button that makes `selection` the shared selection."""
    chosen = json.dumps({key: value for key, value in selection.items() if value is not None})
    return el(f"button.{selector}", *children, type="button", data_select=chosen, **more)


def place(location: Location | None, compilation: str | None = None) -> Child:
    """A location, as a link into the source pane if its compilation is given."""
    if location is None:
        return None
    if compilation is None:
        return el("span.place", str(location), title=location.code)
    selection = {"compilation": compilation, "file": location.file, "line": location.line}
    return button("link.place", selection, str(location), title=location.code, data_tab="graph")


def linked_place(location: Location | None, compilation: Compilation | None) -> Child:
    """A location, as a link if `compilation` has kept its file."""
    if location and compilation and location.file in compilation.sources:
        return place(location, compilation.id)
    return place(location)


def quoted(location: Location | None) -> Child:
    """A location, followed by the text of its line."""
    if location is None:
        return None
    return el("span", place(location), " ", location.code and el("code", as_typed(location.code)))


MOST_ROWS = 500


def table(head: Sequence[str], rows: Iterable[Sequence[Child]], most: int = MOST_ROWS) -> Element:
    listed = list(rows)
    body = [el("tr", *(el("td", cell) for cell in row)) for row in listed[:most]]
    if len(listed) > most:
        rest = el("td.dim", f"… and {len(listed) - most:,} more", colspan=max(len(head), 1))
        body.append(el("tr", rest))
    top = el("thead", el("tr", *(el("th", name) for name in head))) if any(head) else None
    return el("table.table", top, el("tbody", *body))


def left_out(items: Sized, most: int, noun: str) -> list[Element]:
    """Says how many `items` come after the first `most`, if any do."""
    rest = len(items) - most
    return [el(".dim", f"… and {rest:,} more {noun}{'s' * (rest > 1)}")] if rest > 0 else []


def fold(summary: str, *children: Child) -> Element:
    return el("details.fold", el("summary", summary), *children)


def pasteable(code: str) -> Element:
    """Code, with a button that copies it."""
    copy = el("button.tool", "Copy", type="button", data_copy=code, aria_live="polite")
    return el(".pasteable", el("pre.pre.wrap", el("code", code)), copy)


def patch_block(patch: str) -> Element:
    return el("pre.pre.patch", *map(_diff_line, patch.removesuffix("\n").split("\n")))


def _diff_line(line: str) -> Element | None:
    if line.startswith("--- a/"):
        return None
    if line.startswith("+++ b/"):
        return el("b", line.removeprefix("+++ b/") + "\n")
    tag = {"+": "ins", "-": "del", "@": "span.dim"}.get(line[:1], "span")
    return el(tag, line + "\n")


def encodable(text: str) -> str:
    """Lone surrogates, as from an undecodable file name, cannot be sent or saved as UTF-8."""
    return _SURROGATE.sub("\ufffd", text)


def to_json(data: object) -> str:
    return encodable(json.dumps(data, ensure_ascii=False, separators=(",", ":")))


def html(child: Child) -> str:
    if not isinstance(child, list):
        return escape(encodable(child or ""))
    tag, attributes, *children = child
    if attributes.get("class") == "ci-action" or "data-copy" in attributes:
        return ""
    if tag == "button":
        # Nothing answers a click on a static page.
        attributes = {k: attributes[k] for k in ("class", "style") if k in attributes}
        tag = "span"
    opening = tag + "".join(f' {name}="{html(value)}"' for name, value in attributes.items())
    if tag in ("img", "input"):
        return f"<{opening}>"
    # An untrusted notebook drops the styles, and with them the gaps between chips.
    gap = " " if tag in ("div", "span") and all(isinstance(c, list) for c in children) else ""
    return f"<{opening}>{gap.join(map(html, children))}</{tag}>"
