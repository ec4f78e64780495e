"""The one comparison of arrays, for `check`, `fix` and PyTensor."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from inspector.rerun.tolerance import MARGIN, PRECISIONS, mismatches


@dataclass(frozen=True, slots=True)
class Mismatch:
    """The elements of an array that differ from their reference by more than rounding."""

    count: int
    size: int
    #: The first of them, and its two values.
    index: tuple[int, ...]
    expected: Any
    actual: Any
    #: Not finite if a NaN or an infinity is on one side only.
    largest_error: float


def compare(
    expected: Any, actual: Any, precision: str, noises: Iterable[Any] = ()
) -> Mismatch | None:
    """None if two arrays of one shape agree. The arguments are those of `tolerance.mismatches`."""
    with np.errstate(all="ignore"):
        wanted, got = (
            widened(each) if precision else np.asarray(each) for each in (expected, actual)
        )
        return mismatch(np.asarray(mismatches(wanted, got, precision, noises)), wanted, got)  # type: ignore[no-untyped-call]


def mismatch(wrong: Any, wanted: Any, got: Any) -> Mismatch | None:
    """Sums up the elements that are marked in `wrong`, if any are."""
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    with np.errstate(all="ignore"):
        error = float(np.abs(widened(got[wrong]) - widened(wanted[wrong])).max())
    values = wanted[index].item(), got[index].item()
    return Mismatch(int(wrong.sum()), wrong.size, index, *values, error)


def noise_in(reruns: Iterable[Any], expected: Any, largest: float, precision: str) -> Iterator[Any]:
    """`reruns` are the reference again, with operands that were moved about as rounding does.

    That can also tip a comparison and move a result far. So no more is allowed than rounding in
    `precision` can cause in a computation whose values go up to `largest`.
    """
    limit = PRECISIONS[precision][0] * max(largest, largest_in(expected))
    for rerun in reruns:
        if rerun is not None and np.shape(rerun) == np.shape(expected):
            yield np.minimum(MARGIN * np.abs(widened(rerun) - widened(expected)), limit)


def largest_in(array: Any) -> float:
    sizes = np.abs(array)
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def coarsest(precisions: Iterable[str]) -> str:
    return max(filter(None, precisions), key=PRECISIONS.__getitem__, default="")


def widened(array: Any) -> Any:
    return np.asarray(array, np.result_type(array, np.float64))
