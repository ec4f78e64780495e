"""Whether a value departs from eager's by more than rounding, and how."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from inspector.compat.torch import distributed, private
from inspector.compat.torch.private import pytree
from inspector.model import Accuracy
from inspector.observe.values import describe, error_text
from inspector.rerun import accuracy, comparison
from inspector.rerun.accuracy import Compared
from inspector.rerun.runs import Run
from inspector.rerun.tolerance import RERUNS, precision_of

_EXACT = (int, str, bytes, bytearray, set, frozenset, range, enum.Enum)
_EXACT_IN_TORCH = (torch.Size, torch.dtype, torch.device)
_DEEPEST = 8


@dataclass(frozen=True)
class Reruns:
    """Give the same value from other eager runs, which are made only if they are needed."""

    jittered: Callable[[], Iterable[Any]]
    #: One, or none where float64 cannot run.
    in_float64: Callable[[], Iterable[Any]] = tuple

    def mapped(self, change: Callable[[Iterable[Any]], Iterable[Any]]) -> "Reruns":
        return Reruns(lambda: change(self.jittered()), lambda: change(self.in_float64()))


class Comparer:
    """Compares values with those of an eager run, and remembers which it could not look into."""

    def __init__(
        self,
        eager: Run,
        jittered: Callable[[int], Run],
        in_float64: Callable[[], Run] = Run,
        *,
        quote: bool = True,
    ) -> None:
        """The callables give the eager run again, as the methods of `Sandbox` do.

        Without `quote`, no clause holds a value, as it must not if a recording is to keep it.
        """
        self.skipped: dict[str, None] = {}
        self._eager, self._jittered, self._in_float64 = eager, jittered, in_float64
        #: If false, float64 is asked only about values that are outside the tolerance.
        self.measures_all = True
        self._quote, self._name, self._found = quote, "", Compared()

    @cached_property
    def _largest(self) -> float:
        eager = self._eager
        values = filter(_is_inexact, [*eager.values.values(), *eager.gradients.values()])
        sizes = (comparison.largest_in(as_array(t)) for each in values for t in _parts(each))
        return max(sizes, default=1.0)

    def compare(self, run: Run, gradients: bool = True) -> Compared:
        eager, found = self._eager, Compared()
        self._found = found
        found.how = self._first_among(eager.values, run.values) or ""
        if not found.how:
            found.aspect, found.how = "sharing", _other_sharing(eager, run)
        if not found.how and gradients and not eager.backward_error:
            found.aspect = "gradient"
            if run.backward_error and eager.gradients:
                found.how = f"backward raises {error_text(run.backward_error, lines=2)}"
            else:
                found.how = self._first_among(eager.gradients, run.gradients) or ""
        return found

    def compare_value(self, expected: Any, actual: Any, reruns: Reruns) -> Compared:
        """For a value that is none of the run's own, such as a node's."""
        self._name, self._found = "it", Compared()
        self._found.how = self._departure(expected, actual, reruns) or ""
        return self._found

    def _first_among(self, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> str | None:
        for self._name, wanted in expected.items():
            if self._name not in actual:
                return f"{self._name} is missing"
            if how := self._departure(wanted, actual[self._name], self._reruns()):
                return f"{self._name} {how}"
        extra = [name for name in actual if name not in expected]
        return f"there is {extra[0]}, which eager does not return" if extra else None

    def _reruns(self) -> Reruns:
        runs = Reruns(lambda: map(self._jittered, range(RERUNS)), lambda: [self._in_float64()])
        name = self._name
        return runs.mapped(lambda all_: (r.values.get(name, r.gradients.get(name)) for r in all_))

    def _departure(self, expected: Any, actual: Any, reruns: Reruns, depth: int = 0) -> str | None:
        """The rest of a sentence about `actual`, or None if it is as good as `expected`."""
        if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
            with private.no_torch_function():
                if how := _other_type(expected, actual):
                    return how
                if expected.is_meta:
                    self.skipped[self._name] = None
                    return None
            return self._among(_parts, expected, actual, reruns, depth, "{}")
        if type(expected) is not type(actual):
            return f"is of type {type(actual).__name__}, not {type(expected).__name__}"
        if isinstance(expected, np.ndarray | np.generic) and expected.dtype.kind in "biufc":
            how = _other_type(expected, actual)
            return how or self._values(expected, actual, precision_of(expected.dtype), reruns)
        if isinstance(expected, float | complex):
            # Such a number is often a float32 tensor's `.item()`.
            return self._values(expected, actual, "float32", reruns)
        if expected is actual or isinstance(expected, (*_EXACT, *_EXACT_IN_TORCH)):
            same = expected is actual or expected == actual
            told = f"is {describe(actual)}, not {describe(expected)}" if self._quote else "differs"
            return None if same else told
        return self._among(_attributes, expected, actual, reruns, depth, "holds a value that {}")

    def _among(
        self,
        parts: Callable[[Any], list[Any] | None],
        expected: Any,
        actual: Any,
        reruns: Reruns,
        depth: int,
        wording: str,
    ) -> str | None:
        wanted, got = parts(expected), parts(actual)
        if wanted is None or got is None or depth == _DEEPEST:
            self.skipped[self._name] = None
            return None
        if len(wanted) != len(got):
            return f"holds {len(got)} values, not {len(wanted)}"
        for index, pair in enumerate(zip(wanted, got, strict=True)):

            def picked(others: Iterable[Any], index: int = index) -> Iterator[Any]:
                alike = (parts(each) or [] for each in others if type(each) is type(expected))
                return (each[index] for each in alike if len(each) == len(wanted))

            again = reruns.mapped(picked)
            if parts is _parts:
                precision = precision_of(pair[0].dtype)
                how = _other_type(*pair) or self._values(*pair, precision, again)
            else:
                how = self._departure(*pair, again, depth + 1)
            if how:
                return wording.format(how)
        return None

    def _values(self, expected: Any, actual: Any, precision: str, reruns: Reruns) -> str | None:
        wanted, got, found = as_array(expected), as_array(actual), self._found
        if np.array_equal(wanted, got, equal_nan=True):
            return None
        found.is_equal = False
        if not (self.measures_all or comparison.compare(wanted, got, precision)):
            return None
        # TF32 keeps as many digits as float16.
        tf32 = "float16" if self._eager.uses_tf32 else ""
        made_in = comparison.coarsest([precision, tf32, *self._eager.precisions])

        def noises() -> Iterator[Any]:
            others = map(as_array, reruns.jittered())
            yield from comparison.noise_in(others, wanted, self._largest, made_in)

        if not precision and made_in in ("float16", "bfloat16"):
            # With so few bits, an index is often a near tie, which either side may tip.
            for other in map(as_array, reruns.jittered()):
                is_alike = other is not None and other.shape == wanted.shape
                got = np.where(other != wanted, wanted, got) if is_alike else got
        true = next(map(as_array, reruns.in_float64()), None)
        is_known = true is not None and true.shape == wanted.shape
        exact = accuracy.Exact(true, made_in, self._largest) if is_known else None
        judged = accuracy.judge(wanted, got, precision, noises(), exact)
        if is_known:
            errors = accuracy.deviation(wanted, true), accuracy.deviation(got, true)
            departs = bool(judged.mismatch or judged.improvement)
            found.accuracies.append(Accuracy(self._name, *errors, departs=departs))
        if judged.improvement and not found.improvement:
            found.improvement = f"{self._name} {self._told(judged.improvement)}"
        return self._told(judged.mismatch) if judged.mismatch else None

    def _told(self, found: comparison.Mismatch) -> str:
        count = f"differs in {found.count} of {found.size} elements" if found.index else "differs"
        if not self._quote:
            return count + ", with NaN or infinity" * (not np.isfinite(found.largest_error))
        values = f"is {_number(found.actual)}, not {_number(found.expected)}"
        return f"{count}: at {list(found.index)} it {values}" if found.index else values


def _other_sharing(eager: Run, run: Run) -> str:
    for name, owner in eager.sharing.items():
        if (now := run.sharing.get(name, owner)) != owner:
            return f"{name} {'now' if now else 'no longer'} shares memory with {now or owner}"
    return ""


def _attributes(value: Any) -> list[Any] | None:
    """The values that an object holds. None if they cannot be seen, as in a closure."""
    state = None if callable(value) else object.__getstate__(value)
    if isinstance(value, dict | list | tuple):
        state = state, dict(value) if isinstance(value, dict) else list(value)
    return None if state is None else list(pytree.tree_leaves(state))


def _other_type(expected: Any, actual: Any) -> str | None:
    if expected.dtype != actual.dtype:
        return f"has dtype {actual.dtype}, not {expected.dtype}"
    if _shape(expected) != _shape(actual):
        return f"has shape {_shape(actual)}, not {_shape(expected)}"
    return None


def _shape(value: Any) -> tuple[object, ...]:
    """A nested tensor has none of its own, and its parts are compared."""
    return () if getattr(value, "is_nested", False) else tuple(value.shape)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta and bool(precision_of(value.dtype))


def _parts(tensor: Any) -> list[Any]:
    return list(tensor.unbind()) if tensor.is_nested else distributed.inner_tensors(tensor)


def as_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value if value is None else np.asarray(value)
    with private.no_torch_function():
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        if precision_of(dense.dtype) not in ("", "float32", "float64"):
            dense = dense.to(torch.complex64 if dense.is_complex() else torch.float32)
        return dense.numpy(force=True)


def _number(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)
