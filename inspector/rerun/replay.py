"""Makes captured calls again, in order and from cold caches, and compares them with eager mode."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch

from inspector.compat.torch import caches, callables
from inspector.model import Journal
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.rerun import lockstep
from inspector.rerun.capture import CapturedCall
from inspector.rerun.effects import Refused
from inspector.rerun.isolation import Caches, apart
from inspector.rerun.runs import Run
from inspector.rerun.timing import Call, Paired, Timer, Trial, averaged
from inspector.rerun.variant import EagerRun, Outcome, Variant, lacks_memory, staged

#: These run torch's own eager kernels, and so round and draw as eager mode does.
PLAIN_BACKENDS = ("eager", "aot_eager")
#: How long the timing of one call goes on, where it is quick enough.
_SECONDS = 0.3
#: The calls that are timed: one of each of the busiest functions, and more while they are quick.
_MOST_TIMED = 4


@dataclass(frozen=True)
class Mismatch:
    call: CapturedCall
    #: A clause.
    how: str
    #: If so, nothing is known of the call.
    is_out_of_memory: bool = False


class Replay:
    """Holds what it compiled until it is closed, so that its calls can be timed."""

    def __init__(
        self, calls: Sequence[CapturedCall], variant: Variant, backend: str | None = None
    ) -> None:
        """With `backend`, all calls are compiled with that one."""
        self.calls, self.variant = calls, variant
        self.journal = Journal()
        self.mismatches: list[Mismatch] = []
        #: What the calls had to compare with eager mode.
        self.aspects: dict[str, None] = {}
        #: The seconds of each call that compiled, and of each other one.
        self.cold: dict[CapturedCall, float] = {}
        self.warm: dict[CapturedCall, float] = {}
        #: What an unedited call gave, where dynamo itself changes its meaning, as with `np.random`.
        self.unlike_eager: dict[CapturedCall, Run] = {}
        self._backend = backend
        self._compiled: dict[object, Any] = {}
        self._caches, self._closing = Caches(), ExitStack()
        self._closing.callback(self._caches.close)

    @property
    def cold_seconds(self) -> float:
        return sum(self.cold.values())

    def close(self) -> None:
        self._closing.close()

    def run(
        self,
        observed: Callable[[], AbstractContextManager[Journal]],
        *,
        original: "Replay | None" = None,
        on_call: Callable[[], None] = lambda: None,
    ) -> None:
        """`observed` opens a recording.

        With the `original`, its unedited counterpart, the first mismatch ends the replay.
        """
        folder = tempfile.TemporaryDirectory(prefix="inspector-", ignore_cleanup_errors=True)
        with (
            caches.with_cold_binaries(self._closing.enter_context(folder)),
            caches.without_graphs_from_disk(),
            observed() as self.journal,
            hub.only(self.journal),
        ):
            for call in self.calls:
                on_call()
                self._make(call, original)
                if self.mismatches and original:
                    break

    def _make(self, call: CapturedCall, original: "Replay | None") -> None:
        # An operator such as `torch.cond` compiles even in eager mode.
        with apart():
            reference = EagerRun(call, Variant())
            own = EagerRun(call, self.variant) if self.variant.changes_program else reference
        if self._lacks_memory(call, reference.outcome, own.outcome):
            return
        # Only an eager run that reaches its end tells all that a compiled one would have to undo.
        error = own.outcome.error or reference.outcome.error
        if error and (not call.has_raised or isinstance(error, Refused)):
            self.mismatches.append(Mismatch(call, f"it raises {error_text(error, 1).rstrip('.')}"))
            return
        known = len(self.journal.compilations), len(self.journal.breaks)
        outcome, seconds = self._compiled_run(own)
        if self._lacks_memory(call, outcome):
            return
        is_cold = known != (len(self.journal.compilations), len(self.journal.breaks))
        (self.cold if is_cold else self.warm)[call] = seconds
        expected = reference.outcome.run
        self.aspects |= dict.fromkeys(_aspects(expected) if expected else ["exceptions"])
        is_plain = (self._backend or callables.backend_name(call.backend)) in PLAIN_BACKENDS
        # Another backend draws other random numbers, and may round too far for a comparison.
        is_unreliable = original and any(each.call is call for each in original.mismatches)
        if not (is_plain or outcome.error) and (is_unreliable or (expected and expected.is_random)):
            return
        instead = original.unlike_eager.get(call) if original else None
        with apart():
            how = reference.difference(outcome, self.variant, printed=is_plain, instead=instead)
        if how and is_plain and outcome.run and not original:
            self.unlike_eager[call] = outcome.run
            again, _ = self._compiled_run(own)
            how = reference.difference(again, self.variant, instead=outcome.run)
        if how:
            self.mismatches.append(Mismatch(call, how))

    def _lacks_memory(self, call: CapturedCall, *outcomes: Outcome) -> bool:
        if is_short := lacks_memory(*outcomes) and not call.has_raised:
            self.mismatches.append(Mismatch(call, "it ran out of memory", is_out_of_memory=True))
        return is_short

    def _compiled_run(self, eager: EagerRun) -> tuple[Outcome, float]:
        call = eager.call
        with (
            # A stance also reaches the compiled callables that run inside this one, after a break.
            torch.compiler.set_stance(force_backend=self._backend),
            staged(call, self.variant),
            self._caches.in_use(),
        ):
            run = partial(eager.sandbox.compiled, self._callable(call), gradients=call.has_backward)
            began = perf_counter()
            outcome = Outcome.of(run)
            return outcome, outcome.run.seconds if outcome.run else perf_counter() - began

    def _callable(self, call: CapturedCall) -> Callable[..., Any]:
        options = self.variant.options(call)
        key = id(call.callee), id(call.backend)
        if key not in self._compiled:
            self._compiled[key] = (
                callables.compiled_again(call.compiled, **options) if options else call.compiled
            )
        return self.variant.converting(call, self._compiled[key])

    @contextmanager
    def _trial(self, eager: EagerRun) -> Iterator[Call]:
        with (
            staged(eager.call, self.variant),
            self._caches.in_use(),
            eager.on_copies(self._callable(eager.call)) as call,
        ):
            yield call


def time_calls(first: Replay, second: Replay) -> Paired | None:
    """The program's average call under each of two replays. None if every call raises."""
    slowest = lockstep.largest(max(first.warm.values(), default=0))
    weights = calls_to_time(first.calls, slowest < _SECONDS / 10)
    if not weights:
        return None
    times = []
    for call in weights:
        with apart():
            runs = [EagerRun(call, first.variant)] * 2
            if first.variant.changes_program or second.variant.changes_program:
                runs[1] = EagerRun(call, second.variant)
        trials = partial(first._trial, runs[0]), partial(second._trial, runs[1])
        with hub.muted(), caches.without_graphs_from_disk():
            times.append(time_pair(runs, *trials, _SECONDS))
    return averaged(times, list(weights.values()))


def time_pair(runs: Sequence[EagerRun], first: Trial, second: Trial, seconds: float) -> Paired:
    """Times two trials of one call. `runs` are their eager runs."""
    repeats = not lockstep.largest(any(run.changes_python_state for run in runs))
    timer = Timer(runs[0].call.device, repeats, lockstep.largest)
    for trial in (first, second):
        timer.batch(trial)
    with lockstep.ungated():
        return timer.paired(first, second, seconds)


def calls_to_time(calls: Sequence[CapturedCall], are_quick: bool) -> dict[CapturedCall, float]:
    """Some calls, each with the number of the program's calls that it stands for."""
    # Among equals the last, which is most like the calls of a longer run.
    calls = sorted((c for c in calls if not c.has_raised), key=lambda each: each.count)[::-1]
    totals: Counter[str] = Counter()
    for call in calls:
        totals[call.function] += call.count
    busiest = [name for name, _ in totals.most_common(_MOST_TIMED)]
    chosen = [next(call for call in calls if call.function == name) for name in busiest]
    if are_quick:
        others = (c for c in calls if c not in chosen and c.function in busiest and c.count > 1)
        chosen = [*chosen, *others][:_MOST_TIMED]
    counted = {name: sum(c.count for c in chosen if c.function == name) for name in busiest}
    return {call: call.count * totals[call.function] / counted[call.function] for call in chosen}


def _aspects(run: Run) -> Iterator[str]:
    has = {
        "results": run.results,
        "mutations": run.has_mutations,
        "gradients": run.gradients,
        "printed text": run.printed,
    }
    return (name for name in has if has[name])
