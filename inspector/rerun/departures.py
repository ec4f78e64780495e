"""Whether a value departs from eager's by more than rounding, and how."""

import enum
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from inspector.compat.torch import distributed, private
from inspector.compat.torch.private import pytree
from inspector.observe.values import describe, error_text
from inspector.rerun import comparison
from inspector.rerun.runs import Run
from inspector.rerun.tolerance import RERUNS, precision_of

_EXACT = (int, str, bytes, bytearray, set, frozenset, range, enum.Enum)
_EXACT_IN_TORCH = (torch.Size, torch.dtype, torch.device)
_DEEPEST = 8

#: Gives the same value from each jittered run.
Reruns = Callable[[], Iterator[Any]]


class Comparer:
    """Compares values with those of an eager run, and remembers which it could not look into."""

    def __init__(self, eager: Run, jittered: Callable[[int], Run]) -> None:
        """`jittered` gives the eager run again for a seed, as `Sandbox.jittered` does."""
        self.skipped: dict[str, None] = {}
        self._eager, self._jittered = eager, jittered
        self._name = ""

    @cached_property
    def _largest(self) -> float:
        eager = self._eager
        values = filter(_is_inexact, [*eager.values.values(), *eager.gradients.values()])
        sizes = (comparison.largest_in(_array(t)) for each in values for t in _parts(each))
        return max(sizes, default=1.0)

    def first_departure(self, run: Run, gradients: bool = True) -> str | None:
        eager = self._eager
        if how := self._first_among(eager.values, run.values):
            return how
        if not gradients or eager.backward_error:
            return None
        if run.backward_error and eager.gradients:
            return f"backward raises {error_text(run.backward_error, lines=2)}"
        return self._first_among(eager.gradients, run.gradients)

    def _first_among(self, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> str | None:
        for self._name, wanted in expected.items():
            if self._name not in actual:
                return f"{self._name} is missing"
            if how := self.departure(wanted, actual[self._name], self._reruns):
                return f"{self._name} {how}"
        extra = [name for name in actual if name not in expected]
        return f"there is {extra[0]}, which eager does not give" if extra else None

    def _reruns(self) -> Iterator[Any]:
        for run in map(self._jittered, range(RERUNS)):
            yield (run.values | run.gradients).get(self._name)

    def departure(self, expected: Any, actual: Any, reruns: Reruns, depth: int = 0) -> str | None:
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
            return None if same else f"is {describe(actual)}, not {describe(expected)}"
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

            def again(index: int = index) -> Iterator[Any]:
                alike = (parts(each) or [] for each in reruns() if type(each) is type(expected))
                return (each[index] for each in alike if len(each) == len(wanted))

            if parts is _parts:
                precision = precision_of(pair[0].dtype)
                how = _other_type(*pair) or self._values(*pair, precision, again)
            else:
                how = self.departure(*pair, again, depth + 1)
            if how:
                return wording.format(how)
        return None

    def _values(self, expected: Any, actual: Any, precision: str, reruns: Reruns) -> str | None:
        wanted, got = _array(expected), _array(actual)

        def noises() -> Iterator[Any]:
            made_in = comparison.coarsest([precision, *self._eager.precisions])
            yield from comparison.noise_in(map(_array, reruns()), wanted, self._largest, made_in)

        found = comparison.compare(wanted, got, precision, noises())
        if found is None:
            return None
        values = f"is {_number(found.actual)}, not {_number(found.expected)}"
        if not found.index:
            return values
        return (
            f"differs in {found.count} of {found.size} elements: at {list(found.index)} it {values}"
        )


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


def _array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value if value is None else np.asarray(value)
    with private.no_torch_function():
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        if precision_of(dense.dtype) not in ("", "float32", "float64"):
            dense = dense.to(torch.complex64 if dense.is_complex() else torch.float32)
        return dense.numpy(force=True)


def _number(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)
