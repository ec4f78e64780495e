"""The ways to run a PyTensor function: its backends."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from inspector.errors import InspectorError
from inspector.model import Journal, Trial, Tuning, Verdict
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.pytensor import backends, functions
from inspector.pytensor.functions import Function
from inspector.pytensor.trials import Subject
from inspector.rerun import random_state
from inspector.rerun.timing import Call, Paired, Timer, as_trial
from inspector.tuning.entry import searching
from inspector.tuning.goal import Goal
from inspector.tuning.search import Search


class _Backends:
    def __init__(self, fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._subject = subject = Subject(fn, args, kwargs, backends.chosen(None))
        self._in_use = next(filter(subject.is_on, subject.others), None)
        self._built: dict[int, Call] = {}
        try:
            with subject.compiled() as call:
                call()
        except Exception as error:
            reason = error_text(error, lines=3)
            raise InspectorError(
                f"{functions.name(fn)} cannot be tuned: it raises {reason}"
            ) from error
        #: What the Python backend gives. Where that cannot run, nothing is compared.
        self._expected: Sequence[Any] | None = None

    def openers(self) -> Sequence[Trial]:
        own = self._in_use
        code = f"mode={backends.MODES[own]}" if own else "# Keep its mode."
        baseline = Trial(name=f"its own backend, {self._subject.backend}", code=code)
        return [baseline] if own == "python" else [baseline, self._trial("python")]

    def _trial(self, backend: str) -> Trial:
        return Trial(
            {backend: True}, name=f"the backend {backend}", code=f"mode={backends.MODES[backend]}"
        )

    def proposals(self, tuning: Tuning) -> Iterator[tuple[Trial, float]]:
        tried = {self._in_use, *(name for each in tuning.trials for name in each.settings)}
        return ((self._trial(name), 0.0) for name in self._subject.others if name not in tried)

    def build(self, trial: Trial) -> None:
        task, backend = self._subject.task, next(iter(trial.settings), self._in_use)
        if backend is None:
            with self._subject.compiled() as call:
                call()
            return
        if backends.is_kept_apart(backend):
            trial.compile_seconds, _, results = backends.in_child(task, backend, None)
        else:
            with random_state.restored():
                call, first, results = backends.first_call(task, backend)
                trial.compile_seconds = max(first - Timer().batch(as_trial(call)), 0.0)
            self._built[id(trial)] = call
        if backend == "python":
            self._expected = deepcopy(results)
        if self._expected is None:
            trial.problem = "there is nothing to compare it with" if trial.settings else ""
        elif how := task.difference(results, self._expected):
            trial.verdict, trial.problem = Verdict.WRONG, f"it differs from Python's: {how}"
        else:
            trial.verdict = Verdict.EQUAL if backend == "python" else Verdict.ROUNDING

    def pair(self, first: Trial, second: Trial, seconds: float) -> Paired:
        if second.settings and id(second) not in self._built:
            beside = next(iter(first.settings), self._in_use or "python")
            return backends.in_child(self._subject.task, next(iter(second.settings)), beside)[1]
        # The one in use is built again too, so that both take their arguments in the same way.
        ours, theirs = (
            as_trial(self._built[id(each)]) if id(each) in self._built else self._subject.compiled
            for each in (first, second)
        )
        with random_state.restored():
            return Timer().paired(ours, theirs, seconds)

    def compile_cold(self, trial: Trial) -> None:
        """No two backends share a kernel."""

    def keep_only(self, trials: Sequence[Trial]) -> None:
        """There are too few to matter."""


def tune(
    fn: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    goal: Goal,
    journal: Journal,
    on_change: Callable[[], None],
) -> None:
    with searching() as interrupts, hub.muted():
        contest = _Backends(fn, args, kwargs)
        journal.tunings.append(Tuning(functions.name(fn), calls=goal.calls, allow=goal.allow))
        Search(contest, journal.tunings[-1], goal.deadline, on_change).run(interrupts)
