"""Replays the captured calls under a version of the program, quickly or on their own backends."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

from inspector.analysis.units import counted
from inspector.compat.torch import callables
from inspector.fixing import gains
from inspector.fixing.edits.edit import Unproven
from inspector.fixing.gains import Counts
from inspector.fixing.version import Version
from inspector.model import Attempt, Journal, Proof
from inspector.recording import observed
from inspector.rerun import lockstep
from inspector.rerun.capture import CapturedCall
from inspector.rerun.replay import PLAIN_BACKENDS, Replay, time_calls

#: A compile that loses this little is timed again, since a busy moment may be all of the loss.
_DOUBTFUL_SECONDS, _DOUBTFUL_SHARE = 3, 0.5


class Untrusted(Exception):
    """Unedited, the replay of some functions is not like the real run."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


@dataclass(eq=False)
class Step:
    """A version of the program, and what is known of it."""

    version: Version
    #: The edits that led to it.
    edits: tuple[Attempt, ...] = ()
    #: Its replay without a compiler behind dynamo, and that on the program's own backends.
    quick: Replay | None = None
    real: Replay | None = None
    inputs_compared: int = 0
    #: True while an edit that could change a result has not met unseen inputs.
    is_unprobed: bool = False
    #: Against the step before it.
    proof: Proof | None = field(default=None, repr=False)

    @cached_property
    def counts(self) -> Counts:
        assert self.quick is not None
        return Counts.of(self.quick.journal)


class Trials(ExitStack):
    """Closing it frees all that the replays compiled."""

    def __init__(
        self, calls: Sequence[CapturedCall], real_run: Journal, on_call: Callable[[], None]
    ) -> None:
        super().__init__()
        self._calls, self._real_run, self._on_call = calls, real_run, on_call
        self._is_plain = all(callables.backend_name(c.backend) in PLAIN_BACKENDS for c in calls)
        #: The first replay on each of the two backends, which is of the unedited program.
        self._originals: dict[str | None, Replay] = {}

    def _replay(self, version: Version, *, is_quick: bool) -> Replay:
        backend = "eager" if is_quick and not self._is_plain else None
        replay = Replay(self._calls, version, backend)
        self.callback(replay.close)
        replay.run(observed, original=self._originals.get(backend), on_call=self._on_call)
        self._originals.setdefault(backend, replay)
        # A replay has no callers, and the advice depends on them.
        callers = {
            run.call.function: each.caller
            for run in self._real_run.calls.runs
            for each in run.call.compilations
        }
        for run in replay.journal.calls.runs:
            for compilation in run.call.compilations:
                compilation.caller = callers.get(run.call.function)
        if backend:
            replay.close()
        return replay

    def screen_original(self, step: Step) -> None:
        """Raises `Untrusted`."""
        if step.quick is None:
            step.quick = self._replay(step.version, is_quick=True)
            step.real = step.quick if self._is_plain else None
            _require_memory(step.quick)
            if mismatches := step.quick.mismatches:
                told = "its replay differs from the run, since {}"
                raise Untrusted({m.call.function: told.format(m.how) for m in mismatches[::-1]})
            if self._is_plain or self._unlike_real_run(step.quick):
                self.measure_original(step)

    def measure_original(self, step: Step) -> None:
        """Raises `Untrusted`."""
        if step.real is None:
            step.real = self._replay(step.version, is_quick=False)
        _require_memory(step.real)
        if reasons := self._unlike_real_run(step.real):
            raise Untrusted(reasons)

    def _unlike_real_run(self, replay: Replay) -> dict[str, str]:
        real, replayed = gains.by_function(self._real_run), gains.by_function(replay.journal)
        own = {
            name: f"its replay gives {counted(now[0], 'graph')} and {counted(now[1], 'break')}, "
            f"where the run had {real[name][0]} and {real[name][1]}"
            for name in dict.fromkeys(each.function for each in self._calls)
            if name in real and (now := replayed.get(name, (0, 0))) != real[name]
        }
        return {name: why for each in lockstep.gathered(own)[::-1] for name, why in each.items()}

    def screen(self, step: Step) -> Journal:
        """Raises `Unproven` if the version changes what a call does."""
        step.quick = _agreeing(self._replay(step.version, is_quick=True))
        step.real = step.quick if self._is_plain else None
        return step.quick.journal

    def measure(self, step: Step) -> None:
        if step.real is None:
            step.real = _agreeing(self._replay(step.version, is_quick=False))

    def weigh(self, old: Step, new: Step) -> Proof:
        assert old.real is not None and new.real is not None
        call = time_calls(old.real, new.real)
        proof = gains.weighed(old.real, new.real, call)
        before, after = proof.compile_seconds
        is_doubtful = 0 < after - before < max(_DOUBTFUL_SECONDS, _DOUBTFUL_SHARE * before)
        if is_doubtful and gains.loss(proof, False):
            for replay, step in ((old.real, old), (new.real, new)):
                again = self._replay(step.version, is_quick=False)
                if not again.mismatches and again.cold_seconds < replay.cold_seconds:
                    replay.cold = again.cold
                again.close()
            proof = gains.weighed(old.real, new.real, call)
        return proof


def _require_memory(original: Replay) -> None:
    if short := [each.call.function for each in original.mismatches if each.is_out_of_memory]:
        raise Untrusted(dict.fromkeys(short, "its replay ran out of memory"))


def _agreeing(replay: Replay) -> Replay:
    for mismatch in replay.mismatches:
        replay.close()
        if mismatch.is_out_of_memory:
            raise Unproven(f"It was not compared: `{mismatch.call.function}` ran out of memory.")
        raise Unproven(f"It changes a call of `{mismatch.call.function}`: {mismatch.how}.")
    return replay
