"""Remedies for graph breaks. The target of each is the line that breaks."""

from typing import ClassVar

from inspector.analysis.remedies.base import Remedy
from inspector.model import Break, BreakKind


class BreakRemedy(Remedy):
    _known: ClassVar[dict[BreakKind | None, type["BreakRemedy"]]] = {}

    def __init_subclass__(cls, kind: BreakKind | None) -> None:
        super().__init_subclass__()
        cls._known[kind] = cls

    @classmethod
    def of(cls, site: Break, generated: bool) -> Remedy:
        return cls._known[None if generated else site.kind](site.location)


class AvoidPyTensorOp(BreakRemedy, kind=None):
    wording = "Express it without that Op: `pt.switch` for a branch, static shapes for a size."


class BranchWithTensors(BreakRemedy, kind=BreakKind.DATA_BRANCH):
    wording = "Use `torch.where` or `torch.cond` instead of branching on a tensor."


class ReadOutside(BreakRemedy, kind=BreakKind.ITEM):
    wording = "Keep the value as a tensor, and read it outside the compiled function."


class MaskInsteadOfSelecting(BreakRemedy, kind=BreakKind.DYNAMIC_SHAPE):
    wording = "Mask with `torch.where`, so that the shape stays fixed."


class LogOutside(BreakRemedy, kind=BreakKind.SIDE_EFFECT):
    wording = "Move the printing or logging out of the compiled function."


class CallOutside(BreakRemedy, kind=BreakKind.UNTRACEABLE_CALL):
    wording = "Call it outside the compiled function, or wrap it with `torch.library.custom_op`."


class RemoveBreak(BreakRemedy, kind=BreakKind.EXPLICIT):
    wording = "Remove the `graph_break()` or `disable` if it is no longer wanted."


class MoveLineOut(BreakRemedy, kind=BreakKind.OTHER):
    wording = "Move that line out of the compiled function, or write it with tensor ops."
