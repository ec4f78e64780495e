"""The one timer of calls. Two are timed in alternating pairs, so that load favours neither."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import fmean, median
from time import perf_counter
from typing import Any

Call = Callable[[], Any]
#: Opens a trial and gives the call to make in it. Leaving the trial undoes the calls.
Trial = Callable[[], AbstractContextManager[Call]]

#: A batch of quick calls is made this long, since a call on cold caches is no fair sample.
_BATCH_SECONDS = 0.01
#: Cold caches no longer matter to a call this long, so it has no call before it to warm them.
_LONG_CALL_SECONDS = 0.2
_PAIRS = range(7, 102)


@dataclass(frozen=True, slots=True)
class Paired:
    """The seconds of one call of each of two trials."""

    first: float
    second: float
    #: The 95% confidence interval of `first / second`.
    spread: tuple[float, float]

    @property
    def ratio(self) -> float:
        return self.first / self.second


@dataclass(frozen=True, slots=True)
class Timer:
    device: str = "cpu"
    #: Whether a trial may make its call more than once.
    repeats: bool = True
    #: Gives all ranks the same time, since they must go on to make the same number of calls.
    agree: Callable[[float], float] = float

    def batch(self, trial: Trial, calls: int = 1) -> float:
        """The seconds of one call among `calls`, up to the end of the device's work."""
        with trial() as call:
            if calls > 1:
                call()
            wait = self.waiter()
            wait()
            began = perf_counter()
            for _ in range(calls):
                call()
            wait()
            seconds = (perf_counter() - began) / calls
        return self.agree(seconds)

    def batch_size(self, trial: Trial) -> tuple[int, float]:
        """How many calls make a fair sample, and the seconds of one."""
        once = self.batch(trial)
        calls = 2 if self.repeats and once < _LONG_CALL_SECONDS else 1
        while self.repeats and once * calls < _BATCH_SECONDS:
            calls = min(calls * 8, math.ceil(1.5 * _BATCH_SECONDS / once))
            once = self.batch(trial, calls)
        return calls, once

    def median(self, trial: Trial, seconds: float, batches: range = _PAIRS) -> float:
        """Times one trial alone, for about `seconds`."""
        calls, once = self.batch_size(trial)
        count = count_within(batches, seconds, once * calls)
        return median(self.batch(trial, calls) for _ in range(count))

    def paired(self, first: Trial, second: Trial, seconds: float) -> Paired:
        """Times two trials side by side, for about `seconds`. Both must be warm."""
        began = perf_counter()
        calls = {trial: self.batch_size(trial)[0] for trial in (first, second)}
        pairs: list[tuple[float, float]] = []
        while len(pairs) < _PAIRS.start or (
            len(pairs) + 1 in _PAIRS and self.agree(perf_counter() - began) < seconds
        ):
            order = (second, first) if len(pairs) % 2 else (first, second)
            times = {trial: self.batch(trial, calls[trial]) for trial in order}
            pairs.append((times[first], times[second]))
        return summed_up(pairs)

    def waiter(self) -> Callable[[], None]:
        """What waits until the queued work is done."""
        if self.device == "cpu":
            return lambda: None
        from inspector import devices

        return devices.waiter()


def summed_up(pairs: list[tuple[float, float]]) -> Paired:
    ratios = sorted(first / second for first, second in pairs)
    # These two ranks enclose the true median 19 times in 20, whatever the noise is like.
    outer = max(math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2) - 1, 0)
    second = median(second for _, second in pairs)
    return Paired(second * median(ratios), second, (ratios[outer], ratios[-1 - outer]))


def averaged(times: list[Paired], weights: list[float]) -> Paired:
    """The average call, where each of `times` stands for so many."""

    def average(seconds: Callable[[Paired], float]) -> float:
        return fmean(map(seconds, times), weights)

    second = average(lambda each: each.second)
    low = average(lambda each: each.second * each.spread[0]) / second
    high = average(lambda each: each.second * each.spread[1]) / second
    return Paired(average(lambda each: each.first), second, (low, high))


def count_within(allowed: range, seconds: float, each: float) -> int:
    """How many things that take `each` seconds fit into `seconds`."""
    return min(max(round(seconds / each), allowed[0]), allowed[-1])


def as_trial(call: Call) -> Trial:
    """For a call that leaves nothing to undo."""
    return lambda: nullcontext(call)
