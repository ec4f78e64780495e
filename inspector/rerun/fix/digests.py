"""Small stand-ins for arrays of any size, which can be compared within rounding error."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from inspector.rerun import comparison
from inspector.rerun.tolerance import PRECISIONS, precision_of

#: An array with more elements is kept as a sample of them and as weighted sums over all.
_WHOLE = 1024
# A prime, so that the sums do not follow the rows or the columns of an array.
_SUMS = 251


@dataclass(frozen=True, eq=False)
class Numbers:
    #: A dtype, or the type of a Python number.
    kind: str
    #: None for a Python number.
    shape: tuple[int, ...] | None
    parts: tuple[Any, ...]
    #: A hash of what must be equal exactly: large arrays of integers, and infinities.
    exact: bytes = b""

    def __str__(self) -> str:
        if self.shape is None:
            return f"the {self.kind} {self.parts[0][0]:.7g}"
        single = f" of {self.parts[0][0]:.7g}" if self.shape == () else ""
        return f"a {self.kind} tensor{single or f' of shape {self.shape}'}"


#: Anything that is not numbers is compared as text.
Digest = Numbers | str


def of_array(array: Any, kind: str, shape: tuple[int, ...] | None) -> Numbers:
    flat = np.asarray(array).reshape(-1)
    if flat.size <= _WHOLE:
        return Numbers(kind, shape, (flat.copy(),))
    if flat.dtype.kind not in "fc":
        return Numbers(kind, shape, (), _hash(flat))
    special = ~np.isfinite(flat)
    exact = _hash(special) + _hash(np.nan_to_num(flat[special])) if special.any() else b""
    rows = np.zeros((math.ceil(flat.size / _SUMS), _SUMS), np.result_type(flat, np.float64))
    # Large values are compressed, since those of a mask would swamp any sum.
    np.arcsinh(flat, out=rows.reshape(-1)[: flat.size], where=~special, dtype=rows.dtype)
    places, weights = _random(flat.size)
    return Numbers(kind, shape, (flat[places], weights @ rows), exact)


def _hash(array: Any) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


@lru_cache(maxsize=64)
def _random(size: int) -> tuple[Any, Any]:
    generator, rows = np.random.default_rng(0), math.ceil(size / _SUMS)
    weights = generator.uniform(0.5, 1.5, rows) * generator.choice([-1, 1], rows)
    return generator.integers(size, size=_SUMS), weights / math.sqrt(rows)


def identical(one: Digest | None, other: Digest | None) -> bool:
    if isinstance(one, Numbers) and isinstance(other, Numbers):
        return one is other or _key(one) == _key(other)
    return one == other


def _key(numbers: Numbers) -> object:
    return numbers.kind, numbers.shape, numbers.exact, [each.tobytes() for each in numbers.parts]


def difference(
    old: Digest | None, new: Digest | None, floor: float = 0.0, any_type: bool = False
) -> str:
    """Empty if they agree. Numbers within `floor` of each other always do.

    With `any_type`, a Python number may have become a tensor.
    """
    if not (isinstance(old, Numbers) and isinstance(new, Numbers)):
        return "" if old == new else f"went from {old or 'nothing'} to {new or 'nothing'}"
    is_converted = any_type and old.shape is None and new.shape == ()
    if (old.kind, old.shape) != (new.kind, new.shape) and not is_converted:
        return f"went from {old} to {new}"
    # A Python float is often a float32 tensor's `.item()`.
    precision = "float32" if new.kind in ("float", "complex") else precision_of(new.kind)
    gaps = [_gap(a, b, precision, floor) for a, b in zip(old.parts, new.parts, strict=True)]
    if old.exact == new.exact and not any(gaps):
        return ""
    if not old.shape:
        return f"went from {old.parts[0][0]:.7g} to {new.parts[0][0]:.7g}"
    if gaps and not math.isfinite(gaps[0]):
        return "differs in where it is NaN or infinite"
    return f"differs by {gaps[0]:.3g}" if gaps and gaps[0] else "differs"


def largest_in(digests: Iterable[Digest | None]) -> float:
    parts = (d.parts[0] for d in digests if isinstance(d, Numbers) and precision_of(d.kind))
    return max(map(comparison.largest_in, parts), default=0.0)


def _gap(old: Any, new: Any, precision: str, floor: float) -> float:
    """The largest difference that is more than rounding, or 0."""
    found = comparison.compare(old, new, precision, _noises(old, precision, floor))
    return float(np.maximum(found.largest_error, np.finfo(float).tiny)) if found else 0.0


def _noises(old: Any, precision: str, floor: float) -> Iterator[float]:
    """A program cannot be run with jitter, so its smaller values stand for the terms of its sums.

    A mask's value counts once, and nothing counts as more than 1.
    """
    sizes = np.unique(np.abs(old[np.isfinite(old) & (old != 0)]))
    typical = float(np.quantile(sizes, 0.25, method="lower")) if sizes.size else 0.0
    yield PRECISIONS[precision][0] * min(typical, 1.0) + floor
