"""The Guards tab."""

from inspector.model import Cause, CauseKind, Compilation, Guard, Root
from inspector.model.values import show_setting
from inspector.observe.privacy import shorten
from inspector.torch_trace.parsers.guards import parse_state
from inspector.views import wording
from inspector.views.markup import (
    MOST_ROWS,
    Child,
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


@Tab(
    "guards",
    30,
    lambda compilation: sum(not each.boilerplate for each in compilation.guards),
    group="Recompiles",
    about="The conditions for a cache hit",
)
def guards(compilation: Compilation) -> list[Element]:
    parts = _symbols(compilation)
    if not compilation.guards:
        text = DROPPED if compilation.dropped else "No guards were seen for this compilation."
        return [*parts, message(text)]
    settings = [cause for cause in compilation.causes if cause.path.root == Root.SETTING]
    own: list[Guard] = []
    rest: list[Guard] = []
    for guard in compilation.guards:
        is_folded = guard.boilerplate and not _cause_of(guard, settings)
        (rest if is_folded else own).append(guard)
    blamed = {name for cause in compilation.causes for name in (cause.name, *cause.also)}
    if settings:
        blamed.add("settings")
    if own:
        parts += [el("h4", "A call hits this entry only if"), _guard_table(own, blamed, settings)]
    if rest:
        summary = f"{wording.counted(len(rest), 'check')} on library internals"
        parts.append(fold(summary, _guard_table(rest, set(), [])))
    raw = list(dict.fromkeys(guard.raw for guard in compilation.guards if guard.raw))
    if raw:
        more = [f"… and {len(raw) - 500:,} more"] if len(raw) > 500 else []
        lines = [*(shorten(line, 400) for line in raw[:500]), *more]
        parts.append(fold("Raw guards", el("pre.pre", "\n".join(lines))))
    return parts


def _guard_table(guards: list[Guard], blamed: set[str], settings: list[Cause]) -> Element:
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
            _settings(group, settings) if name == "settings" else _conditions(group),
            place(next((guard.location for guard in group if guard.location), None)),
        ]
        for name, group in ordered[:MOST_ROWS]
    ]
    # The table only counts these.
    rows += [[] for _ in ordered[MOST_ROWS:]]
    return table(["variable", "condition", "read at"], rows)


def _conditions(guards: list[Guard]) -> Element:
    return el("div", *(prose(text, "div") for text in dict.fromkeys(g.text for g in guards)))


def _settings(guards: list[Guard], causes: list[Cause]) -> Element:
    """One line for each setting, with those that caused the recompile first."""
    lines: dict[str, Cause | None] = {}
    for guard in guards:
        if state := parse_state(guard.raw):
            for (_, name), value in sorted(state.items(), key=_is_rarely_switched):
                cause = next((each for each in causes if each.name == name), None)
                lines[f"{name}: {show_setting(value)}"] = cause
        else:
            lines[guard.text] = _cause_of(guard, causes)
    rows = [
        el(".setting", prose(text), *_mark(cause))
        for text, cause in sorted(lines.items(), key=lambda line: line[1] is None)
    ]
    return el("div", *rows)


def _cause_of(guard: Guard, causes: list[Cause]) -> Cause | None:
    """The guard that failed holds the old value of a setting, and this one the new."""
    subject = guard.raw.partition(" == ")[0]
    failed = (each for each in causes if subject and each.guard.partition(" == ")[0] == subject)
    return next(failed, None)


def _is_rarely_switched(setting: tuple[tuple[CauseKind, str], object]) -> bool:
    return setting[0][0] == CauseKind.GLOBAL_STATE


def _mark(cause: Cause | None) -> list[Child]:
    if cause is None:
        return []
    return [" ", chip("changed", "recompile"), el("span.dim", f" was {cause.before}")]


def _symbols(compilation: Compilation) -> list[Element]:
    rows = [[el("code", name), prose(size)] for name, size in compilation.symbols.items()]
    return [el("h4", "Symbolic sizes"), table(["symbol", "stands for"], rows)] if rows else []
