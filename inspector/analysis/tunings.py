"""Which trial wins for a number of calls, and whether its gain is more than noise."""

from collections.abc import Callable
from typing import NamedTuple

from inspector.model import Trial, Tuning

#: Two builds of the same code differ by this share in a call, and by these in compiling.
CALL_NOISE, COMPILE_NOISE, COMPILE_NOISE_SECONDS = 0.03, 0.1, 0.1


class Gain(NamedTuple):
    ratio: float
    low: float
    high: float

    @property
    def is_real(self) -> bool:
        return self.low > 1 and self.ratio > 1 + CALL_NOISE


def cost(trial: Trial, calls: int | None) -> float:
    """The seconds of compiling and of so many calls, or without `calls` of one steady call."""
    seconds = trial.seconds or 0.0
    return seconds if calls is None else (trial.compile_seconds or 0.0) + calls * seconds


def gain(trial: Trial, baseline: Trial, calls: int | None) -> Gain:
    """How many times as fast as the baseline it is. Both must have been timed."""
    before, after = cost(baseline, calls), cost(trial, calls)
    low, high = trial.spread if trial.spread and min(trial.spread) > 0 else (1.0, 1.0)
    if calls is None or trial is baseline:
        return Gain(before / after, low, high)
    compiling = trial.compile_seconds or 0.0
    noise = COMPILE_NOISE_SECONDS + COMPILE_NOISE * max(compiling, baseline.compile_seconds or 0.0)
    running = calls * (baseline.seconds or 0.0)
    slowest, quickest = compiling + running / low, compiling + running / high
    return Gain(before / after, max(before - noise, 0.0) / slowest, (before + noise) / quickest)


def is_sound(trial: Trial) -> bool:
    return (trial.seconds or 0) > 0 and not trial.problem


def is_allowed(trial: Trial, tuning: Tuning) -> bool:
    return is_sound(trial) and set(trial.needs) <= set(tuning.allow)


def is_decided(trial: Trial, baseline: Trial, calls: int | None) -> bool:
    """A baseline that was stopped has lost only to a trial that would have ended before that."""
    if baseline.stopped_after is None:
        return True
    spent = baseline.stopped_after if baseline.compile_seconds is None else baseline.compile_seconds
    return calls is not None and cost(trial, calls) < spent


def winner(
    tuning: Tuning,
    calls: int | None,
    *,
    with_trades: bool = False,
    among: Callable[[Trial], bool] = bool,
) -> int:
    """The position of the best trial. Among those that tie, the one that changes least wins.

    `with_trades` takes in the trials that `allow` leaves out.
    """
    trials, baseline = tuning.trials, tuning.baseline
    fit = [
        index
        for index, trial in enumerate(trials)
        if among(trial) and (is_sound(trial) if with_trades else is_allowed(trial, tuning))
        if not is_sound(baseline) or gain(trial, baseline, calls).is_real
    ]
    least = min((cost(trials[index], calls) for index in fit), default=0.0)
    close = [index for index in fit if cost(trials[index], calls) <= least * (1 + CALL_NOISE)]

    def changes(index: int) -> tuple[float, ...]:
        trial = trials[index]
        return len(trial.needs), len(trial.settings), cost(trial, calls)

    return min(close, key=changes, default=0)


def frontier(tuning: Tuning) -> list[Trial]:
    """The allowed trials that no other beats in both times, from the quickest to compile."""
    found: list[Trial] = []
    allowed = (each for each in tuning.trials if is_allowed(each, tuning))
    for trial in sorted(allowed, key=lambda each: (each.compile_seconds or 0, each.seconds)):
        if not found or cost(trial, None) < cost(found[-1], None):
            found.append(trial)
    return found
