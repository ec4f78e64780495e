"""The order in which `profile` measures."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter

from inspector.analysis.profiles import beside_eager
from inspector.compat.torch import profiling
from inspector.dynamo.calls import unwatched
from inspector.errors import InspectorError
from inspector.model import Journal, Profile
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.profiling import eager
from inspector.profiling.trials import Trials
from inspector.rerun.timing import Call, count_within

#: About how long each of the three measurements goes on, where calls are quick enough.
_SECONDS = 2.5


@unwatched()
def measure(
    trials: Trials, sampled: Callable[[], AbstractContextManager[Journal]], backward: bool
) -> Journal:
    """`sampled` opens a recording that times kernels."""
    timer = trials.timer
    with sampled() as journal, hub.only(journal):
        try:
            timer.batch(trials.compiled)
        except Exception as error:
            reason = error_text(error, lines=4)
            raise InspectorError(f"{trials.name} raises when it is compiled: {reason}") from error
        whole = _median_call(trials)
        if journal.samples:
            journal.samples.finishers.clear()  # `trials.finish` measures the same.
    if not journal.profiles:
        raise InspectorError(f"{trials.name} compiles again on every call, so it cannot be timed.")
    profile = journal.profiles[0]
    journal.profiles, profile.backward = [profile], profile.backward or backward
    if backward:
        beside_eager.add_autograd(profile, whole)
    is_compile_known = _add_unseen_compiles(profile, journal)
    with hub.muted():
        timer.batch(trials.eager)
        times = timer.paired(trials.eager, trials.compiled, _SECONDS)
        by_line = eager.measure(trials, count_within(range(1, 10), _SECONDS, times.first * 3))
        beside_eager.compare(profile, times.second, times.ratio, times.spread, by_line)
        trials.finish(profile, journal)
    if not is_compile_known:
        profile.note = f"{profile.note} Its compile time is not known.".strip()
    _share(profile, journal)
    profile.trial_calls = len(journal.calls)
    return journal


def _median_call(trials: Trials) -> float:
    """Times each call alone, as a graph's runs are. A batch holds a busy machine's stalls."""
    seconds: list[float] = []

    def timed(call: Call) -> None:
        wait = trials.timer.waiter()
        began = perf_counter()
        call()
        wait()
        seconds.append(perf_counter() - began)

    @contextmanager
    def trial() -> Iterator[Call]:
        with trials.compiled() as call:
            yield partial(timed, call)

    trials.timer.median(trial, _SECONDS / 2, range(5, 26))
    return median(seconds)


def _add_unseen_compiles(profile: Profile, journal: Journal) -> bool:
    """False if the time of one is not known."""
    unseen = [c for c in journal.compilations if c.id in profile.compilations and not c.started]
    remembered = [profiling.compile_seconds(each.id.partition(".")[0]) for each in unseen]
    profile.compile_seconds += sum(remembered) - sum(each.seconds for each in unseen)
    return all(remembered)


def _share(profile: Profile, measured: Journal) -> None:
    """Gives the open recordings the profile and its graphs, but none of our calls."""
    if not hub.listening():
        return
    for compilation in measured.compilations:
        hub.keep(compilation)
    for site in measured.breaks:
        hub.add_break(site)
    for journal in hub.journals:
        others = [each for each in journal.profiles if each.function != profile.function]
        journal.profiles = [*others, replace(profile)]
