"""The histories of some causes, in words."""

from collections import defaultdict
from dataclasses import replace

from inspector.model import Cause, CauseKind, Journal

_MOST_CHANGES = 6


def changes_text(journal: Journal, function: str, history: list[Cause]) -> str:
    """Each aspect of each value, such as each dimension, has a series of its own."""
    by_aspect: dict[object, list[Cause]] = defaultdict(list)
    for cause in history:
        by_aspect[cause.name, cause.kind, cause.aspect].append(cause)
    every = list(by_aspect.values())
    told = [_series(journal, function, causes) for causes in every[:_MOST_CHANGES]]
    more = len(every) - _MOST_CHANGES
    return "; ".join(told) + (f"; and {more} more" if more > 0 else "")


def _series(journal: Journal, function: str, history: list[Cause]) -> str:
    first = history[0]
    if len({cause.change for cause in history}) == 1 or first.kind == CauseKind.OTHER:
        return first.sentence
    values: list[str] = []
    for cause in history:
        # A change is told against the nearest entry, which need not be the last one.
        before, after = _values(cause)
        values += [before] * (before not in values)
        values += [after] * (after != values[-1])
    shown = values if len(values) <= 4 else [*values[:3], "…", values[-1]]
    every = _changes_on_every_call(journal, function, first)
    subject = first if all(each.also == first.also for each in history) else replace(first, also=())
    how = "changes on every call" if every else "changed again and again"
    return f"{subject.subject()} {how} ({' → '.join(shown)})"


def _values(cause: Cause) -> tuple[str, str]:
    old, new = cause.old, cause.new
    if cause.kind == CauseKind.RANK and isinstance(old, tuple) and isinstance(new, tuple):
        return str(len(old)), str(len(new))
    return cause.before, cause.after


def _changes_on_every_call(journal: Journal, function: str, cause: Cause) -> bool:
    runs = [run for run in journal.calls.runs if run.call.function == function]
    if journal.origin == "log" or len(runs) < 2 or any(run.count > 1 for run in runs):
        return False
    subject = cause.kind, cause.name, cause.aspect
    values = [cause.before]
    for run in runs[1:]:
        now = [c.after for c in run.call.causes if (c.kind, c.name, c.aspect) == subject]
        if not now or now[0] == values[-1]:
            return False
        values.append(now[0])
    return True
