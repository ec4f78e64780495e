"""One recipe for remedies that would undo each other if each were followed alone."""

from collections.abc import Sequence
from typing import NamedTuple

from inspector.analysis.remedies import objects, sizes, tensors
from inspector.analysis.remedies.base import Remedy, listed

#: These pass a new tensor, which has none of the old one's marks.
_CONVERSIONS = (
    tensors.Contiguous,
    tensors.KeepChannelsLast,
    tensors.CloneToPlainStrides,
    tensors.CloneToOffsetZero,
    tensors.OneDtype,
    tensors.OneDevice,
    tensors.OneRank,
    tensors.DistinctTensor,
    objects.ResolveConjugate,
    objects.OneTensorClass,
)
_Mark = sizes.MarkDynamic | sizes.MarkUnbacked


class Recipe(NamedTuple):
    words: str
    code: str


def resolved(advice: Sequence[tuple[str, Remedy, str]]) -> list[Recipe]:
    """The recipe for each remedy. Each comes with its function, and with its words alone."""
    return [
        _beside(remedy, words, [other for name, other, _ in advice if name == function])
        for function, remedy, words in advice
    ]


def _beside(remedy: Remedy, words: str, others: list[Remedy]) -> Recipe:
    code = remedy.code
    if not isinstance(remedy, _Mark):
        return Recipe(words, code)
    alike = [each for each in others if isinstance(each, _Mark) and _dims(each) & _dims(remedy)]
    dynamic = next((each for each in alike if isinstance(each, sizes.MarkDynamic)), None)
    unbacked = next((each for each in alike if isinstance(each, sizes.MarkUnbacked)), None)
    if dynamic and unbacked:
        code = dynamic.code
        words = (
            f"This size varies, and is sometimes 0 or 1. Call {dynamic.calls} {dynamic.when}, and "
            f"drop or pad such inputs. Or, if nothing branches on the size, use {unbacked.calls} "
            "instead. Some graphs fail to compile with `mark_unbacked`."
        )
    converted = {getattr(e.target, "code", "") for e in others if isinstance(e, _CONVERSIONS)}
    if names := [f"`{name}`" for name, _ in remedy.sizes if name in converted]:
        words += f" Convert {listed(names)} first and mark the result, or the mark is lost."
    return Recipe(words, code)


def _dims(mark: _Mark) -> set[tuple[str, int]]:
    return {(name, dim) for name, dims in mark.sizes for dim in dims}
