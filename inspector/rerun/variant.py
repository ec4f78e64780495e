"""One captured call made again, as it was or with a change, and how two such runs differ."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from inspector.observe import hub
from inspector.observe.values import describe, error_text
from inspector.rerun.capture import CapturedCall
from inspector.rerun.departures import Comparer
from inspector.rerun.runs import Run
from inspector.rerun.sandbox import Sandbox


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
            return cls(make())
        except Exception as error:
            return cls(None, error.with_traceback(None))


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
        self._jittered = cache(self._jitter)

    def _jitter(self, seed: int) -> Run:
        with staged(self.call, self.variant), hub.muted(), suppress(Exception):
            return self.sandbox.jittered(self._fn, seed)
        return Run()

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
        ours, theirs = instead or self.outcome.run, other.run
        if ours is None or theirs is None:
            if other.error and ours:
                return f"it raises {error_text(other.error, lines=1).rstrip('.')}"
            return f"it no longer raises {type(self.outcome.error).__name__}" if theirs else ""
        # What only one of them changed is compared with the value that the other left alone.
        names = {**ours.values, **theirs.values}
        expected = {n: v for n in names if (v := ours.value(n)) is not Run.ABSENT}
        actual = {
            name: variant.as_before(name, value)
            for name in names
            if (value := theirs.value(name)) is not Run.ABSENT
        }
        comparer = Comparer(replace(ours, values=expected), self._jittered)
        if how := comparer.compare(replace(theirs, values=actual), gradients).how:
            return how
        if printed and ours.printed != theirs.printed:
            return f"it prints {describe(theirs.printed)}, not {describe(ours.printed)}"
        if gradients and not ours.backward_error:
            for name in sorted(ours.unreached ^ theirs.unreached):
                return f"{name} is {'no longer' if name in ours.unreached else 'now'} None"
        return ""


def is_finite(run: Run) -> bool:
    tensors = (each for name in run.results if torch.is_tensor(each := run.values[name]))
    return all(bool(each.isfinite().all()) for each in tensors)
