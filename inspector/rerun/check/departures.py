"""Whether a value departs from eager's by more than rounding, and how."""

import cmath
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from inspector.compat.torch import private
from inspector.compat.torch.private import pytree
from inspector.observe.values import describe, error_text
from inspector.rerun.sandbox import Run

# Relative and absolute. Compiled code sums in another order, and keeps half-precision
# intermediates in float32, so these are wider than those of `torch.testing`.
_TOLERANCES = {torch.float64: (1e-9, 1e-11), torch.float32: (1e-4, 1e-5)}
_HALF_TOLERANCE = (3e-2, 1e-2)
_EXACT = (int, str, bytes, bytearray, set, frozenset, range, enum.Enum)
_EXACT_IN_TORCH = (torch.Size, torch.dtype, torch.device)
_DEEPEST = 8


class Comparer:
    """Compares values with eager's, and remembers which it could not look into."""

    def __init__(self) -> None:
        self.skipped: dict[str, None] = {}
        self._name = ""

    def first_departure(self, eager: Run, run: Run, gradients: bool = True) -> str | None:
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
            if how := self.departure(wanted, actual[self._name]):
                return f"{self._name} {how}"
        extra = [name for name in actual if name not in expected]
        return f"there is {extra[0]}, which eager does not give" if extra else None

    def departure(self, expected: Any, actual: Any, depth: int = 0) -> str | None:
        """The rest of a sentence about `actual`, or None if it is as good as `expected`."""
        if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
            with private.no_torch_function():
                if expected.is_meta:
                    self.skipped[self._name] = None
                return _tensor_departure(expected, actual)
        if type(expected) is not type(actual):
            return f"is of type {type(actual).__name__}, not {type(expected).__name__}"
        if isinstance(expected, np.ndarray | np.generic) and expected.dtype.kind in "biufc":
            return self.departure(*(torch.from_numpy(np.array(e)) for e in (expected, actual)))
        if isinstance(expected, float | complex):
            # Such a number is often a float32 tensor's `.item()`.
            relative, absolute = _TOLERANCES[torch.float32]
            same = cmath.isclose(expected, actual, rel_tol=relative, abs_tol=absolute)
            same = same or (cmath.isnan(expected) and cmath.isnan(actual))
        elif expected is actual or isinstance(expected, (*_EXACT, *_EXACT_IN_TORCH)):
            same = expected is actual or expected == actual
        else:
            return self._inner_departure(expected, actual, depth)
        return None if same else f"is {describe(actual)}, not {describe(expected)}"

    def _inner_departure(self, expected: Any, actual: Any, depth: int) -> str | None:
        wanted, got = _attributes(expected), _attributes(actual)
        if wanted is None or got is None or depth == _DEEPEST:
            self.skipped[self._name] = None
            return None
        if len(wanted) != len(got):
            return f"holds {len(got)} values, not {len(wanted)}"
        found = (self.departure(*pair, depth + 1) for pair in zip(wanted, got, strict=True))
        return next((f"holds a value that {how}" for how in found if how), None)


def _attributes(value: Any) -> list[Any] | None:
    """The values that an object holds. None if they cannot be seen, as in a closure."""
    state = None if callable(value) else object.__getstate__(value)
    if isinstance(value, dict | list | tuple):
        state = state, dict(value) if isinstance(value, dict) else list(value)
    return None if state is None else list(pytree.tree_leaves(state))


def _tensor_departure(expected: torch.Tensor, actual: torch.Tensor) -> str | None:
    if expected.dtype != actual.dtype:
        return f"has dtype {actual.dtype}, not {expected.dtype}"
    if expected.shape != actual.shape:
        return f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if expected.is_meta or not expected.numel():
        return None
    dtype = expected.dtype
    wanted, got = (each.detach().to_dense().cpu() for each in (expected, actual))
    if dtype.is_floating_point or dtype.is_complex:
        relative, absolute = _TOLERANCES.get(dtype.to_real(), _HALF_TOLERANCE)
        wide = torch.complex128 if dtype.is_complex else torch.float64
        wanted, got = wanted.to(wide), got.to(wide)
        # An element near zero may be the difference of large ones, and inherits their error.
        typical = wanted.abs()[wanted.isfinite()].median().nan_to_num().item()
        wrong = ~got.isclose(wanted, relative, absolute + relative * typical, equal_nan=True)
    else:
        wrong = wanted != got
    if not wrong.any():
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    shown = [
        f"{value:.7g}" if isinstance(value, float) else str(value)
        for value in (got[index].item(), wanted[index].item())
    ]
    if not index:
        return f"is {shown[0]}, not {shown[1]}"
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} elements: "
        f"at {list(index)} it is {shown[0]}, not {shown[1]}"
    )
