"""One captured call made again, as it was or with a change, and how two such runs differ."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from inspector.compat.torch import cudagraphs
from inspector.compat.torch.distributed import local_part
from inspector.compat.torch.private import pytree
from inspector.observe import hub
from inspector.observe.values import describe, error_text
from inspector.rerun import lockstep
from inspector.rerun.accuracy import Compared
from inspector.rerun.capture import CapturedCall
from inspector.rerun.departures import Comparer
from inspector.rerun.runs import Run, is_out_of_memory, released
from inspector.rerun.sandbox import Sandbox
from inspector.rerun.timing import Call
from inspector.rerun.tolerance import RERUNS


class Variant:
    """How a replay differs from the real run. This base class changes nothing."""

    #: Whether it changes what the calls do in eager mode.
    changes_program = False

    def in_force(self, call: CapturedCall) -> AbstractContextManager[object]:
        """Is entered around a call, once the state that the call met is in place."""
        return nullcontext()

    def options(self, call: CapturedCall) -> Mapping[str, Any]:
        """The options of `torch.compile` that it changes."""
        return {}

    def conversions(self, call: CapturedCall) -> list[tuple[str, str]]:
        """By an argument's name, each statement that runs on it, as `_0`, before the call."""
        return []

    def converting(self, call: CapturedCall, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, behind what the caller now does to the arguments."""
        return fn

    def as_before(self, name: str, value: Any) -> Any:
        """A value that a call left behind, in the form that the unchanged program has it in."""
        return value


@contextmanager
def staged(call: CapturedCall, variant: Variant) -> Iterator[None]:
    with call.state.in_place(), variant.in_force(call), call.settings.applied():
        yield


@dataclass
class Outcome:
    """A run, or else what it raised."""

    run: Run | None
    error: Exception | None = None

    @classmethod
    def of(cls, make: Callable[[], Run]) -> "Outcome":
        try:
            run = make()
        except Exception as error:
            return cls(None, released(error).with_traceback(None))
        # Any other error of a backward pass is what the call does, and is compared.
        return cls(None, run.backward_error) if is_out_of_memory(run.backward_error) else cls(run)


def lacks_memory(*outcomes: Outcome) -> bool:
    """Whether one of them ran out of memory, on any rank, and so tells nothing of the call."""
    return any(lockstep.gathered(any(is_out_of_memory(each.error) for each in outcomes)))


class EagerRun:
    """A call in eager mode. Its sandbox knows what to undo after a compiled run of the call."""

    def __init__(
        self,
        call: CapturedCall,
        variant: Variant,
        around: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`around` is entered for the call alone."""
        self.call, self.variant = call, variant
        converting = variant.converting(call, call.callee)

        def fn(*args: Any, **kwargs: Any) -> Any:
            with around():
                return converting(*args, **kwargs)

        self._fn = fn
        with staged(call, variant), hub.muted():
            self.sandbox = Sandbox(
                call.target, call.args, call.kwargs, tensors_only=True, side_effects=True
            )
            self.outcome = Outcome.of(lambda: self.sandbox.eager(fn, gradients=call.has_backward))
        #: As of now, since the compiler later leaves marks of its own on a module.
        self.changes_python_state = self.sandbox.changes_python_state
        self._jittered, self.in_float64 = cache(self._jitter), cache(self._widen)

    def _jitter(self, seed: int) -> Run:
        with staged(self.call, self.variant), hub.muted(), suppress(Exception):
            return self.sandbox.jittered(self._fn, seed)
        return Run()

    def _widen(self) -> Run:
        with staged(self.call, self.variant), hub.muted(), suppress(Exception):
            return self.sandbox.in_float64(self._fn, gradients=self.call.has_backward)
        return Run()

    @contextmanager
    def on_copies(self, fn: Callable[..., Any]) -> Iterator[Call]:
        """Gives the call of `fn` to time, with its backward pass. For use inside `staged`."""
        with self.sandbox.trial() as (args, kwargs, leaves):
            forward = partial(fn, *args, **kwargs)
            both = partial(_with_backward, forward, leaves, self.sandbox)
            yield cudagraphs.as_step(both if self.call.has_backward else forward)

    def verdict(self, other: Run, variant: Variant) -> Compared:
        """Compares another run as `check` does, with float64 to tell rounding from a fault."""
        assert self.outcome.run is not None
        ours, theirs = _aligned(self.outcome.run, other, variant)
        comparer = Comparer(ours, self._jittered, self.in_float64, quote=False)
        comparer.measures_all = False
        self._run_ahead(with_float64=True)
        found = comparer.compare(theirs)
        found.how = lockstep.reason(found.how)
        found.is_equal = all(lockstep.gathered(found.is_equal))
        return found

    def _run_ahead(self, *, with_float64: bool = False) -> None:
        """One rank alone cannot make these runs later, when it finds that it needs them."""
        if self.sandbox.groups and self.outcome.run:
            _ = with_float64 and self.in_float64(), *map(self._jittered, range(RERUNS))

    def difference(
        self,
        other: Outcome,
        variant: Variant,
        *,
        gradients: bool = True,
        printed: bool = True,
        instead: Run | None = None,
    ) -> str:
        """How another run of the call differs from this one, as a clause. Empty if in nothing.

        `instead` is a run to compare with in the place of this one.
        """
        compare = partial(self._difference, other, variant, gradients, printed, instead)
        if self.sandbox.groups:
            # Most runs agree with no allowance for rounding, and then need no further ones.
            if not lockstep.largest(bool(compare(lambda seed: Run()))):
                return ""
            self._run_ahead()
        return lockstep.reason(compare(self._jittered))

    def _difference(
        self,
        other: Outcome,
        variant: Variant,
        gradients: bool,
        printed: bool,
        instead: Run | None,
        jittered: Callable[[int], Run],
    ) -> str:
        ours, theirs = instead or self.outcome.run, other.run
        if ours is None or theirs is None:
            if other.error and ours:
                return f"it raises {error_text(other.error, lines=1).rstrip('.')}"
            return f"it no longer raises {type(self.outcome.error).__name__}" if theirs else ""
        expected, actual = _aligned(ours, theirs, variant)
        if how := Comparer(expected, jittered).compare(actual, gradients).how:
            return how
        if printed and ours.printed != theirs.printed:
            return f"it prints {describe(theirs.printed)}, not {describe(ours.printed)}"
        if gradients and not ours.backward_error:
            for name in sorted(ours.unreached ^ theirs.unreached):
                return f"{name} is {'no longer' if name in ours.unreached else 'now'} None"
        return ""


def _aligned(ours: Run, theirs: Run, variant: Variant) -> tuple[Run, Run]:
    """What only one of them changed is compared with the value that the other left alone."""
    names = {**ours.values, **theirs.values}
    expected = {n: local_part(v) for n in names if (v := ours.value(n)) is not Run.ABSENT}
    actual = {
        name: variant.as_before(name, local_part(value))
        for name in names
        if (value := theirs.value(name)) is not Run.ABSENT
    }
    return replace(ours, values=expected), replace(theirs, values=actual)


def _with_backward(forward: Call, leaves: list[torch.Tensor], sandbox: Sandbox) -> None:
    results = [t for t in pytree.tree_leaves(forward()) if torch.is_tensor(t) and t.requires_grad]
    # Where there is a loss beside other results, it is what a training step differentiates.
    results = [each for each in results if not each.dim()] or results
    if results and (leaves := [each for each in leaves if each.requires_grad]):
        ones = [each.new_ones(()).expand_as(each) for each in results]
        # A step that has run its own backward pass may still return its loss.
        try:
            sandbox.gradients(results, leaves, ones)
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise


def is_finite(run: Run) -> bool:
    tensors = (each for name in run.results if torch.is_tensor(each := run.values[name]))
    return all(bool(each.isfinite().all()) for each in tensors)
