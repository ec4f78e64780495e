"""Judges a compiled array and its reference by how far each is from the same in float64."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inspector.model import Accuracy, Deviation
from inspector.rerun import comparison
from inspector.rerun.comparison import Mismatch, widened
from inspector.rerun.tolerance import MARGIN, PRECISIONS, mismatches

#: Compiled code may be this many times as far from float64 as the reference is.
_FACTOR = 4
#: Elements so many times larger than those in doubt, such as a mask's, say nothing about them.
_PEERS = 100
#: Fewer elements than this can all round one way by chance.
_MANY = 32


@dataclass(frozen=True, slots=True)
class Exact:
    """An array as float64 gives it."""

    values: Any
    #: The coarsest type on the way to it, and the largest value of the computation.
    made_in: str
    largest: float


@dataclass(frozen=True, slots=True)
class Judgement:
    #: Where the compiled array is wrong.
    mismatch: Mismatch | None = None
    #: Where the two differ by more than rounding, and the reference is the one that is off.
    improvement: Mismatch | None = None


@dataclass
class Compared:
    """How one run stands to the reference."""

    #: How it first departs, as a clause. Empty if it does not.
    how: str = ""
    #: What departs: a `value`, a `gradient`, or the `sharing` of memory.
    aspect: str = "value"
    is_equal: bool = True
    #: The first difference beyond rounding in which the reference is the side that is off.
    improvement: str = ""
    #: Of the values that are not equal, where float64 could run.
    accuracies: list[Accuracy] = field(default_factory=list)


def judge(
    expected: Any, actual: Any, precision: str, noises: Iterable[Any], exact: Exact | None
) -> Judgement:
    """The first four arguments are those of `comparison.compare`."""
    if exact is None or not exact.made_in or np.shape(exact.values) != np.shape(expected):
        return Judgement(comparison.compare(expected, actual, precision, noises))
    with np.errstate(all="ignore"):
        wanted, got, true = (
            widened(each) if precision else np.asarray(each)
            for each in (expected, actual, exact.values)
        )
        wrong = np.asarray(mismatches(wanted, got, precision, noises))  # type: ignore[no-untyped-call]
        if precision and not wrong.any():
            return Judgement(comparison.mismatch(_biased(wanted, got, true, exact), wanted, got))
        if precision and _errs_alike(wrong, wanted, got, true, exact):
            return Judgement()
        is_right = ~np.asarray(mismatches(true, got, precision and exact.made_in))  # type: ignore[no-untyped-call]
        is_further = abs(got - true) > abs(wanted - true) if precision else np.False_
        better = wrong & is_right & ~is_further
    return Judgement(*(comparison.mismatch(e, wanted, got) for e in (wrong & ~better, better)))


def _errs_alike(wrong: Any, wanted: Any, got: Any, true: Any, exact: Exact) -> bool:
    """Rounding that tips a ReLU moves other elements on each side, but about as far."""
    sizes = np.maximum(np.maximum(abs(true), abs(wanted)), abs(got))
    if not np.isfinite(sizes[wrong]).all():
        return False
    peers = sizes <= _PEERS * sizes[wrong].max()
    theirs, ours = abs(wanted - true)[peers], abs(got - true)[peers]
    limit = MARGIN * PRECISIONS[exact.made_in][0] * max(exact.largest, abs(true[peers]).max())
    return bool(
        np.linalg.norm(ours) <= _FACTOR * np.linalg.norm(theirs)
        and ours.max() <= min(_FACTOR * theirs.max(), limit)
    )


def _biased(wanted: Any, got: Any, true: Any, exact: Exact) -> Any:
    """The tolerance of 16 bits would hide a result that is 2% off throughout."""
    tolerance, step, _ = PRECISIONS[exact.made_in]
    theirs, ours = abs((wanted - true) / true), abs((got - true) / true)
    known = theirs < tolerance
    is_judged = exact.made_in in ("float16", "bfloat16") and known.sum() >= max(_MANY, got.size / 2)
    bound = max(step, _FACTOR * np.median(theirs[known])) if is_judged else np.inf
    return known & (ours > bound) & bool(is_judged and np.median(ours[known]) > bound)


def deviation(values: Any, exact: Any) -> Deviation:
    """The root of the mean square of the errors, as a share of that of the exact values."""
    with np.errstate(all="ignore"):
        got, true = widened(values), widened(exact)
        finite = np.isfinite(got) & np.isfinite(true)
        lost = ~finite & (got != true) & ~(np.isnan(got) & np.isnan(true))
        got, true = got[finite], true[finite]
        scale = max(comparison.largest_in(true), comparison.largest_in(got)) or 1.0
        error, size = (float(np.linalg.norm(each / scale)) for each in (got - true, true))
        # Against zeros any error is the whole of it.
        return Deviation(min(error / (size or error or 1), 1e9), int(lost.sum()))
