"""Turns what was sampled into a profile for each function."""

from collections import defaultdict
from statistics import median

from inspector.analysis.profiles.graphs import matched
from inspector.analysis.profiles.summary import Summary
from inspector.model import Journal, Outcome, Profile
from inspector.model.calls import Run

_RECENT_CALLS = 20_000


def profiles(journal: Journal, *, with_limits: bool = False) -> list[Profile]:
    """Slowest first. `with_limits` measures the machine, which a live view must not do."""
    known, samples = list(journal.profiles), journal.samples
    if samples is not None:
        graphs = matched(list(samples.graphs), list(journal.compilations))
        limits = samples.limits if with_limits else lambda _: None
        for function, runs in _steady_runs(journal).items():
            if all(each.function != function for each in journal.profiles):
                known.append(Summary(runs, graphs, limits).profile(list(samples.memory)))
    return sorted(known, key=lambda each: -(each.seconds or 0))


def _steady_runs(journal: Journal) -> dict[str, dict[int, tuple[Run, float]]]:
    """By function: the calls that compiled nothing, each with the median of its recent times."""
    recent: dict[int, list[int]] = defaultdict(list)
    for index, nanoseconds, _ in journal.calls.order(_RECENT_CALLS):
        recent[index].append(nanoseconds)
    found: dict[str, dict[int, tuple[Run, float]]] = defaultdict(dict)
    for index, run in enumerate(list(journal.calls.runs)):
        if run.call.outcome in (Outcome.HIT, Outcome.EAGER) and run.count:
            # The first may be the run in which memory was followed.
            times = recent[index][1:] or recent[index]
            seconds = median(times) / 1e9 if times else run.seconds / run.count
            found[run.call.function][index] = run, seconds
    return found


def unprofiled(journal: Journal, found: list[Profile]) -> list[str]:
    """The functions that were called, but never without compiling or raising."""
    called = dict.fromkeys(run.call.function for run in journal.calls.runs)
    return [name for name in called if all(each.function != name for each in found)]
