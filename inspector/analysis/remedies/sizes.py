"""Remedies for a size that changed."""

from inspector.analysis.remedies.base import CauseRemedy, Change
from inspector.model import CauseKind, Location, Part, Role, Root, Use

SHAPE = CauseKind.SHAPE


class PadPyTensorInput(CauseRemedy, kind=SHAPE, generated=True):
    wording = "Pad `{target}` to one shape, or on torch build with `inspector.mode(dynamic=True)`."


class PadForJit(CauseRemedy, kind=SHAPE, use=Use.SPECIALIZED):
    wording = (
        "`jit` compiles for each shape. Pad `{target}` to a few fixed sizes, or use "
        "`torch.compile` with `dynamic=True`."
    )


class DynamicParameters(CauseRemedy, kind=SHAPE, role=(Role.PARAMETER, Role.BUFFER), use=Use.OTHER):
    wording = (
        "Parameter shapes are static. To share one graph, compile with `dynamic=True` after "
        "setting `force_parameter_static_shapes = False` and "
        "`force_nn_module_property_static_shapes = False` in `torch._dynamo.config`."
    )


class MarkUnbacked(CauseRemedy, kind=SHAPE, use=Use.ZERO_OR_ONE):
    dims: tuple[int, ...]
    wording = (
        "Sizes 0 and 1 get graphs of their own. Drop or pad such inputs, or call "
        "`torch._dynamo.decorators.mark_unbacked({target}, {dims})` if nothing branches on it."
    )


class MoveSizeBranchOut(CauseRemedy, kind=SHAPE, use=Use.BRANCH):
    """Torch suggests `mark_unbacked` here, which only turns the branch into a graph break."""

    location: Location | None
    wording = (
        "The code branches on this size{location}, and each side needs its own graph. "
        "Move the branch out of the compiled function, or accept the recompile."
    )


class PadToFixedSizes(CauseRemedy, kind=SHAPE, use=Use.CONSTANT):
    location: Location | None
    wording = (
        "The code{location} needs this size as a constant, so marking it dynamic would fail. "
        "Pad `{target}` to a few fixed sizes, or write that line with tensor ops."
    )


class WarmUpWithUnequalSizes(CauseRemedy, kind=SHAPE, use=Use.RELATION):
    wording = (
        "The graph assumed a relation between sizes that held at first. Warm up with sizes that "
        "differ from each other."
    )


class WarmUpWithBothSizes(CauseRemedy, kind=SHAPE, use=Use.CONDITION):
    accepts = True
    wording = (
        "This recompile is needed once: the graph holds only for some sizes. Warm up with both."
    )


class MarkAlike(CauseRemedy, kind=SHAPE, part=Part.MARKS):
    wording = "Mark the dimensions of `{target}` in the same way before every call."


class CompileDynamic(CauseRemedy, kind=SHAPE):
    """For what cannot carry a mark: a NumPy array, or a value that has no variable."""

    wording = "Compile with `dynamic=True`."

    @staticmethod
    def applies(change: Change) -> bool:
        has_variable = change.target.name.isidentifier() or change.root == Root.UNNAMED
        return change.role == Role.ARRAY or not has_variable


class MarkDynamic(CauseRemedy, kind=SHAPE):
    dims: tuple[int, ...]
    wording = "Call `torch._dynamo.mark_dynamic({target}, {dims})` before the first call."
