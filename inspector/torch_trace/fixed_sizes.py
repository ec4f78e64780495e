"""Sizes and integers that a compile gave a symbol, and then fixed to one value after all."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from inspector.model import Cause, CauseKind, Location, Use
from inspector.torch_trace.parsers.guards import is_branch
from inspector.torch_trace.parsers.names import user_name


@dataclass(frozen=True)
class Fixed:
    #: The line that was being traced, or whose operation was being lowered.
    location: Location | None
    #: True if dynamo had finished tracing, so that the code itself does not need the constant.
    by_backend: bool


def in_hindsight(cause: Cause, fixed: Mapping[str, Fixed], aliases: Mapping[str, str]) -> Cause:
    """Says so if no symbol can absorb the change. `fixed` is of the new compile, by source."""
    # A float that is fixed may still work as a tensor. Intermediate values all have one name.
    is_integer = cause.kind == CauseKind.VALUE and type(cause.old) is int
    can_tell = (is_integer or cause.kind == CauseKind.SHAPE) and not cause.path.is_internal
    if cause.use != Use.OTHER or not can_tell:
        return cause
    names = [cause.name, *cause.also]
    if cause.kind == CauseKind.SHAPE:
        names = [f"{name}.shape[{dim}]" for name in names for dim in cause.dims]
    found = (each for source, each in fixed.items() if user_name(source, aliases) in names)
    if (first := next(found, None)) is None:
        return cause
    if first.by_backend:
        use = Use.BACKEND if cause.kind == CauseKind.SHAPE else Use.CONSTANT
    else:
        use = Use.BRANCH if is_branch(first.location) else Use.CONSTANT
    return replace(cause, use=use, location=first.location)
