"""The histories of some causes in words, and the line that a finding stands at."""

from collections import defaultdict

from inspector.analysis.remedies.base import listed
from inspector.analysis.units import counted
from inspector.model import Cause, CauseKind, Compilation, Journal, Location, Outcome
from inspector.observe.sources import library_of

_MOST_CHANGES = 6
FRESH = "`%%inspect --fresh` or `record(fresh=True)` shows what a first run does."


def changes_text(journal: Journal, function: str, history: list[Cause]) -> str:
    """Each aspect of each value, such as each dimension, has a series of its own."""
    by_aspect: dict[object, list[Cause]] = defaultdict(list)
    for cause in history:
        by_aspect[cause.name, cause.kind, cause.aspect].append(cause)
    every = list(by_aspect.values())
    told = [_series(journal, function, causes) for causes in every[:_MOST_CHANGES]]
    more = len(every) - _MOST_CHANGES
    return "; ".join(told) + (f"; and {more} more" if more > 0 else "")


def earlier_run(journal: Journal, compilations: list[Compilation]) -> str:
    """A sentence for recompiles that may be no fault of the code that was recorded."""
    missed = {each.previous for each in compilations}
    is_from_earlier = any(journal.is_earlier(c) for c in journal.compilations if c.id in missed)
    return f" The cached graph that it missed came from an earlier run. {FRESH}" * is_from_earlier


def outside_library(
    at: Location | None, compilation: Compilation | None, via: Location | None = None
) -> Location | None:
    """A library's line, or none, gives way to `via`, or else to the line that made the call."""
    if at is not None and not library_of(at.file):
        return at
    caller = compilation.caller if compilation else None
    return via or (caller.location if caller else None) or at


def all_reused(journal: Journal) -> str:
    """A sentence for a run whose every call hit a graph of an earlier one."""
    graphs = list(journal.compilations)
    all_hit = all(run.call.outcome == Outcome.HIT for run in journal.calls.runs)
    if not (graphs and all_hit and all(map(journal.is_earlier, graphs))):
        return ""
    names = [f"`{name}`" for name in dict.fromkeys(run.call.function for run in journal.calls.runs)]
    more = [f"{len(names) - _MOST_CHANGES} more"] * (len(names) > _MOST_CHANGES)
    return (
        f"Nothing was compiled: the calls reused {counted(len(graphs), 'graph')} of "
        f"{listed(names[:_MOST_CHANGES] + more)} from an earlier run. {FRESH}"
    )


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
    subject = first if all(each.also == first.also for each in history) else first.along_with(())
    how = "changes on every call" if every else "changed repeatedly"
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
