"""The Guards tab."""

from inspector.model import Compilation, Guard, Root
from inspector.observe.privacy import shorten
from inspector.views import wording
from inspector.views.markup import (
    MOST_ROWS,
    Element,
    chip,
    el,
    fold,
    message,
    place,
    prose,
    table,
)
from inspector.views.panels.base import DROPPED, Tab


@Tab("guards", 30, lambda compilation: sum(not each.boilerplate for each in compilation.guards))
def guards(compilation: Compilation) -> list[Element]:
    parts = _symbols(compilation)
    if not compilation.guards:
        text = DROPPED if compilation.dropped else "No guards were seen for this compilation."
        return [*parts, message(text)]
    own = [guard for guard in compilation.guards if not guard.boilerplate]
    rest = [guard for guard in compilation.guards if guard.boilerplate]
    blamed = {name for cause in compilation.causes for name in (cause.name, *cause.also)}
    if any(cause.path.root == Root.SETTING for cause in compilation.causes):
        blamed.add("settings")
    if own:
        parts += [el("h4", "A call hits this entry only if"), _guard_table(own, blamed)]
    if rest:
        summary = f"{wording.counted(len(rest), 'check')} on library internals"
        parts.append(fold(summary, _guard_table(rest, set())))
    raw = list(dict.fromkeys(guard.raw for guard in compilation.guards if guard.raw))
    if raw:
        more = [f"… and {len(raw) - 500:,} more"] if len(raw) > 500 else []
        lines = [*(shorten(line, 400) for line in raw[:500]), *more]
        parts.append(fold("Raw guards", el("pre.pre", "\n".join(lines))))
    return parts


def _guard_table(guards: list[Guard], blamed: set[str]) -> Element:
    by_name: dict[str, list[Guard]] = {}
    for guard in guards:
        by_name.setdefault(guard.name, []).append(guard)
    ordered = sorted(by_name.items(), key=lambda item: item[0] not in blamed)
    rows = [
        [
            el(
                "span",
                el("code", name),
                " ",
                chip("changed", "recompile") if name in blamed else "",
            ),
            el("div", *(prose(text, "div") for text in dict.fromkeys(g.text for g in group))),
            place(next((guard.location for guard in group if guard.location), None)),
        ]
        for name, group in ordered[:MOST_ROWS]
    ]
    # The table only counts these.
    rows += [[] for _ in ordered[MOST_ROWS:]]
    return table(["variable", "condition", "read at"], rows)


def _symbols(compilation: Compilation) -> list[Element]:
    rows = [[el("code", name), prose(size)] for name, size in compilation.symbols.items()]
    return [el("h4", "Symbolic sizes"), table(["symbol", "stands for"], rows)] if rows else []
