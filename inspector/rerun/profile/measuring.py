"""The order in which `profile` measures."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from statistics import median
from time import perf_counter

import torch

from inspector.analysis.profiles import beside_eager
from inspector.compat.torch import profiling
from inspector.dynamo.calls import unwatched
from inspector.errors import InspectorError
from inspector.model import Journal, Profile
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.rerun.profile import eager
from inspector.rerun.profile.trials import Call, Trials

Trial = Callable[[], AbstractContextManager[Call]]

#: About how long each of the three measurements goes on, where calls are quick enough.
_SECONDS = 2.5
_PAIRS = range(7, 102)
# A turn of quick calls is made this long, since a call on cold caches is no fair sample.
_TURN_SECONDS = 0.01
# Cold caches no longer matter to a call this long, so it has no call before it to warm them.
_LONG_CALL_SECONDS = 0.2


@unwatched()
def measure(
    trials: Trials, sampled: Callable[[], AbstractContextManager[Journal]], backward: bool
) -> Journal:
    """`sampled` opens a recording that times kernels."""
    with sampled() as journal:
        try:
            _turn(trials, trials.compiled, 1)
        except Exception as error:
            reason = error_text(error, lines=4)
            raise InspectorError(f"{trials.name} raises when it is compiled: {reason}") from error
        once = _turn(trials, trials.compiled, 1)
        least = 2 if once < _LONG_CALL_SECONDS else 1
        calls = least if trials.repeats else 1
        # A lone call is slow on cold caches, so the turn grows until it is long enough.
        while trials.repeats and once * calls < _TURN_SECONDS:
            calls = min(calls * 8, math.ceil(1.5 * _TURN_SECONDS / once))
            once = _turn(trials, trials.compiled, calls)
        turns = _count(range(5, 26), once * calls * 2)
        whole = median(_turn(trials, trials.compiled, calls) for _ in range(turns))
    if not journal.profiles:
        raise InspectorError(f"{trials.name} compiles again on every call, so it cannot be timed.")
    profile = journal.profiles[0]
    journal.profiles, profile.backward = [profile], profile.backward or backward
    if backward and trials.device == "cpu":
        beside_eager.add_autograd(profile, whole)
    is_compile_known = _add_unseen_compiles(profile, journal)
    with hub.muted():
        theirs = _turn(trials, trials.eager, min(calls, 2))
        calls = min(calls, max(round(10 * _TURN_SECONDS / theirs), least))
        pairs = [
            _pair(trials, calls, n % 2) for n in range(_count(_PAIRS, (whole + theirs) * calls))
        ]
        beside_eager.compare(
            profile, pairs, eager.measure(trials, _count(range(1, 10), theirs * 3))
        )
        trials.finish(profile, journal)
    if not is_compile_known:
        profile.note = f"{profile.note} The time of its compile is not known.".strip()
    profile.trial_calls = len(journal.calls)
    _share(profile)
    return journal


def _count(allowed: range, seconds: float) -> int:
    return min(max(round(_SECONDS / seconds), allowed[0]), allowed[-1])


def _turn(trials: Trials, trial: Trial, calls: int) -> float:
    """The seconds of one call, up to the end of the device's work."""
    with trial() as call:
        if calls > 1:
            call()
        _wait(trials.device)
        began = perf_counter()
        for _ in range(calls):
            call()
        _wait(trials.device)
        seconds = (perf_counter() - began) / calls
    return trials.agree(seconds)


def _wait(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize()


def _pair(trials: Trials, calls: int, eager_last: int) -> tuple[float, float]:
    """They take turns at going first, so that a drift in the machine's speed favours neither."""
    order = (trials.compiled, trials.eager) if eager_last else (trials.eager, trials.compiled)
    seconds = {trial: _turn(trials, trial, calls) for trial in order}
    return seconds[trials.eager], seconds[trials.compiled]


def _add_unseen_compiles(profile: Profile, journal: Journal) -> bool:
    """False if the time of one is not known."""
    unseen = [c for c in journal.compilations if c.id in profile.compilations and not c.started]
    remembered = [profiling.compile_seconds(each.id.partition(".")[0]) for each in unseen]
    profile.compile_seconds += sum(remembered) - sum(each.seconds for each in unseen)
    return all(remembered)


def _share(profile: Profile) -> None:
    """A recording that is open has the user's own calls, to which the compile can be compared."""
    for journal in hub.journals if hub.listening() else ():
        earlier = [each for each in journal.profiles if each.function == profile.function]
        trial_calls = profile.trial_calls + sum(each.trial_calls for each in earlier)
        kept = [each for each in journal.profiles if each not in earlier]
        journal.profiles = [*kept, replace(profile, trial_calls=trial_calls)]
