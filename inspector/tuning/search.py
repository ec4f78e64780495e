"""Runs trials within a time limit, and picks the best by a second measurement."""

from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Protocol

from inspector.analysis import tunings
from inspector.analysis.units import counted, duration
from inspector.model import Trial, Tuning
from inspector.observe.values import error_text
from inspector.rerun import lockstep
from inspector.rerun.interrupts import Interrupts, OutOfTime, limited
from inspector.rerun.runs import freeing, is_out_of_memory
from inspector.rerun.timing import Paired

#: How long two trials are timed side by side: in the search, and for the winner.
_ROUND_SECONDS, _FINAL_SECONDS = 1.0, 2.5
#: A round makes at least about so many calls.
_CALLS_IN_ROUND = 30
_MOST_CONFIRMED = 3


def _problem(error: Exception) -> str:
    told = error_text(error, lines=2).rstrip(".:")
    return "it ran out of memory" if is_out_of_memory(error) else f"it raises {told}"


class Contest(Protocol):
    """The ways to run one function."""

    def openers(self) -> Sequence[Trial]:
        """The baseline, and then those that need no compile. They are built last first."""

    def proposals(self, tuning: Tuning) -> Iterator[tuple[Trial, float]]:
        """Those not tried yet, the best first, each with the seconds that it may take."""

    def build(self, trial: Trial) -> None:
        """Compiles and checks it, and fills in all but its time. It may raise anything."""

    def pair(self, first: Trial, second: Trial, seconds: float) -> Paired: ...

    def compile_cold(self, trial: Trial) -> None:
        """Measures its compile again, with no kernel of another trial to reuse."""

    def keep_only(self, trials: Sequence[Trial]) -> None:
        """Frees what the other trials hold."""


class Search:
    def __init__(
        self, contest: Contest, tuning: Tuning, deadline: float, on_change: Callable[[], None]
    ) -> None:
        """It fills in `tuning`, and ends by `deadline` on `perf_counter`'s clock."""
        self._contest, self._tuning = contest, tuning
        self._deadline, self._on_change = deadline, on_change
        self._reserve = max(self._left / 10, min(self._left / 3, 2.0))
        #: The trial that each other is timed beside: the baseline, if that runs.
        self._yardstick: Trial | None = None
        self._is_final = False

    @property
    def _left(self) -> float:
        return float(lockstep.smallest(self._deadline - perf_counter()))

    def run(self, interrupts: Interrupts) -> None:
        """After Ctrl-C the best so far is chosen, and the interrupt is raised again."""
        self._interrupts, tuning = interrupts, self._tuning
        try:
            with lockstep.together():
                self._open()
                self._explore()
                self._confirm()
            self._is_final = True
        except KeyboardInterrupt:
            tuning.was_interrupted = True
            for trial in tuning.trials:
                if trial.seconds is None:
                    trial.problem = trial.problem or "it was interrupted"
            raise
        finally:
            self._choose()
            self._show("")

    def _show(self, status: str) -> None:
        self._tuning.status = status
        self._on_change()

    def _open(self) -> None:
        trials = self._tuning.trials
        trials += self._contest.openers()
        # The quick ones come first, so that there is an answer even if the baseline hangs.
        built = [
            trial
            for trial in reversed(trials)
            if self._attempt(trial, self._left - self._reserve, self._contest.build)
        ][::-1]
        if built:
            self._yardstick = built[0]
            for trial in built[1:] or built:
                self._attempt(trial, self._left, self._time)
        slowest = max(each.seconds or 0.0 for each in trials)
        self._reserve = min(2 * self._reserve, 3 * (_FINAL_SECONDS + _CALLS_IN_ROUND * slowest))

    def _explore(self) -> None:
        tuning = self._tuning
        while self._yardstick and self._yardstick.seconds:
            usable = self._left - self._reserve
            waiting = list(self._contest.proposals(tuning))
            # A guess is rough, so at the end the quickest is tried even if it may not fit.
            quickest = sorted(waiting, key=lambda each: each[1])[:1]
            fitting = [e for e in waiting if e[1] < usable] or [
                e for e in quickest if e[1] < 2 * usable
            ]
            trial, guess = next(iter(fitting), (None, 0.0))
            if trial is None:
                if waiting:
                    rest = counted(len(waiting), "more combination")
                    tuning.notes.append(f"There was no time for {rest}. Raise `seconds`.")
                return
            tuning.trials.append(trial)
            # One that hangs must leave time for others.
            limit = min(max(usable / 2, 1.5 * guess), usable)
            self._attempt(trial, limit, self._contest.build, self._time)
            self._contest.keep_only([self._yardstick, *self._leaders()])

    def _leaders(self) -> list[Trial]:
        tuning = self._tuning
        allowed = [each for each in tuning.trials if tunings.is_allowed(each, tuning)]
        ranked = sorted(allowed, key=lambda each: tunings.cost(each, tuning.calls))
        return [tuning.best, *ranked[:_MOST_CONFIRMED]]

    def _attempt(self, trial: Trial, seconds: float, *steps: Callable[[Trial], None]) -> bool:
        """Whether the steps ran to their end. If not, the trial has the reason."""
        self._interrupts.check()
        self._show(f"Trying {trial.name}, with {duration(max(self._left, 1))} left")
        try:
            with freeing(), lockstep.together(), limited(seconds):
                for step in steps:
                    step(trial)
            return True
        except OutOfTime:
            trial.stopped_after = max(seconds, 0)
            trial.problem = f"it was stopped after {duration(trial.stopped_after)}"
        except Exception as error:
            self._interrupts.check()
            trial.problem = _problem(error)
        finally:
            self._choose()
        return False

    def _time(self, trial: Trial, seconds: float = _ROUND_SECONDS) -> None:
        yardstick = self._yardstick
        assert yardstick is not None
        times = self._contest.pair(yardstick, trial, min(seconds, self._left / 4))
        # Only the ratio carries over from one round to the next, since the load changes.
        yardstick.seconds = yardstick.seconds or times.first
        if trial is not yardstick:
            trial.seconds = yardstick.seconds / times.ratio
            trial.spread = times.spread if yardstick is self._tuning.baseline else None

    def _confirm(self) -> None:
        """The best of many noisy times is flattered, so only a second round counts."""
        tuning = self._tuning
        for _ in range(_MOST_CONFIRMED + 1):
            best = tuning.best
            if best is self._yardstick or best.is_confirmed or self._left <= 0:
                return
            self._interrupts.check()
            self._show(f"Timing {best.name} again")
            try:
                with lockstep.together(), limited(self._left):
                    self._time(best, _FINAL_SECONDS)
                    best.is_confirmed = True
                    if tuning.calls and best.shares_kernels:
                        self._contest.compile_cold(best)
            except OutOfTime:
                return
            except Exception as error:
                best.problem = _problem(error)
            self._choose()

    def _choose(self) -> None:
        tuning = self._tuning
        if tuning.trials:
            tuning.chosen = tunings.winner(tuning, tuning.calls)
            if self._is_final and not tuning.best.is_confirmed:
                confirmed = tunings.winner(tuning, tuning.calls, among=lambda t: t.is_confirmed)
                tuning.chosen = confirmed or tuning.chosen
            if tuning.baseline.seconds and tuning.best.seconds:
                ratio, low, high = tunings.gain(tuning.best, tuning.baseline, tuning.calls)
                tuning.speedup, tuning.spread = ratio, (low, high)
