"""Sizes that an export fixed, though it was asked to keep them dynamic."""

from collections.abc import Iterator

from inspector.analysis.remedies.base import Remedy
from inspector.model import Finding, Journal

KIND = "specialized_size"


class FreeSize(Remedy):
    wording = (
        "If the size must vary, make that line read it from the tensor, as with `x.shape[0]` or "
        "`-1`, and mark every size that it is combined with as dynamic too."
    )


def findings(journal: Journal) -> Iterator[Finding]:
    told = set()
    for compilation in journal.compilations:
        for each in () if compilation.error else compilation.specializations:
            if (compilation.function, each) in told:
                continue
            told.add((compilation.function, each))
            at = each.location
            line = f"{at} (`{at.code}`)" if at and at.code else at or "its code"
            message = (
                f"`{compilation.function}` was asked to keep `{each.size}` dynamic, but {line} "
                f"fixes it to {each.value}. The exported program accepts no other size there."
            )
            yield FreeSize(at).finding(KIND, message, 0.0, at, compilation.id)
