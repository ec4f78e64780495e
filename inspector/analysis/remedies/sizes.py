"""Remedies for a size that changed."""

import re
from typing import ClassVar

from inspector.analysis.remedies.base import CauseRemedy, Change, Dimensions, dims_text, listed
from inspector.model import Caller, CauseKind, Compilation, Location, Part, Role, Root, Use
from inspector.torch_trace.parsers.guards import parse_tensor

SHAPE = CauseKind.SHAPE
_STATIC = (Role.PARAMETER, Role.BUFFER)


def compile_dynamic(caller: Caller) -> str:
    """How to get `dynamic=True`, also where a library makes the call of `torch.compile`."""
    words = "Compile with `dynamic=True`"
    if "Trainer" in caller.entry:
        words += (
            "; with `torch_compile=True` in the training arguments, set "
            "`os.environ['ACCELERATE_DYNAMO_USE_DYNAMIC'] = '1'` before you make the trainer"
        )
    elif caller.compiled_by == "accelerate":
        words += (
            "; where `prepare` compiles the model, give that to your `TorchDynamoPlugin`, or else "
            "set `os.environ['ACCELERATE_DYNAMO_USE_DYNAMIC'] = '1'` before you make the "
            "`Accelerator`"
        )
    return words


def _can_be_marked(change: Change) -> bool:
    has_variable = change.target.name.isidentifier() or change.root == Root.UNNAMED
    return change.held and has_variable and change.role not in (Role.ARRAY, Role.BASE)


class _Marks:
    """The words that remedies with a mark share."""

    function: ClassVar[str]
    sizes: Dimensions
    caller: Caller

    @property
    def calls(self) -> str:
        return listed([f"`{call}`" for call in self._calls()])

    @property
    def statements(self) -> str:
        return "\n".join(self._calls())

    def _calls(self) -> list[str]:
        return [f"{self.function}({name}, {dims_text(dims)})" for name, dims in self.sizes]

    @property
    def when(self) -> str:
        if not self.caller.has_loader:
            return "before every call"
        loop = f" at {self.caller.location}" if self.caller.location else ""
        return (
            f"on every batch, just before the call{loop}. A mark belongs to one tensor object, so "
            "it is lost in `.to(device)` and in a `DataLoader` worker"
        )


class PadPyTensorInput(CauseRemedy, kind=SHAPE, generated=True):
    wording = "Pad `{target}` to one shape, or build with `inspector.mode(dynamic=True)`."


class PadForJit(CauseRemedy, kind=SHAPE, use=Use.SPECIALIZED):
    wording = (
        "`jit` compiles for each shape. Pad `{target}` to a few fixed sizes, or use "
        "`torch.compile` with `dynamic=True`."
    )


class DynamicParameters(CauseRemedy, kind=SHAPE, use=(Use.OTHER, Use.CONSTANT)):
    wording = (
        "Parameter shapes are static. To share one graph, compile with `dynamic=True` after "
        "setting `force_parameter_static_shapes = False` and "
        "`force_nn_module_property_static_shapes = False` in `torch._dynamo.config`."
    )
    snippet = (
        "torch._dynamo.config.force_parameter_static_shapes = False\n"
        "torch._dynamo.config.force_nn_module_property_static_shapes = False"
    )

    @staticmethod
    def applies(change: Change) -> bool:
        """Also for a size that is a constant only because it must match a parameter's."""
        if change.use == Use.OTHER:
            return change.role in _STATIC
        sizes = [each for each in change.compilation.causes if each.kind == SHAPE]
        static = {
            (each.old, each.new)
            for each in sizes
            if each.path.role in _STATIC and each.use == Use.OTHER
        }
        return any(each.name == change.name and (each.old, each.new) in static for each in sizes)


class CloneView(CauseRemedy, kind=(SHAPE, CauseKind.STRIDE), role=Role.BASE, held=True):
    wording = (
        "The graph depends on the base tensor of this view. Pass "
        "`{self.target.parent.code}.clone()`."
    )
    snippet = "{self.target.parent.code}.clone()"


class MarkUnbacked(CauseRemedy, _Marks, kind=SHAPE, use=Use.ZERO_OR_ONE):
    sizes: Dimensions
    caller: Caller
    function = "torch._dynamo.decorators.mark_unbacked"
    wording = (
        "Torch compiles separate graphs for sizes 0 and 1. Drop or pad such inputs, or, if "
        "nothing branches on the size, call {self.calls} {self.when}. Some graphs fail to compile "
        "with `mark_unbacked`."
    )
    snippet = "{self.statements}"

    @staticmethod
    def applies(change: Change) -> bool:
        # Whether a library's layers branch on a size is not the user's to know.
        return _can_be_marked(change) and change.editable


def shapes_spec(mark: MarkUnbacked, compilation: Compilation, keyword: str) -> str:
    """The same marks as an option of `torch.compile`, where it has `keyword` for them."""
    tensors = {
        each.name: parse_tensor(each.raw)
        for each in compilation.guards
        if "check_tensor(" in each.raw
    }
    specs = []
    for name, dims in mark.sizes:
        if not (keyword and name.isidentifier() and (tensor := tensors.get(name))):
            return ""
        sizes = ("ShapeVar()" if dim in dims else "None" for dim in range(len(tensor.sizes)))
        specs.append(f'"{name}": TensorSpec([{", ".join(sizes)}])')
    option = f"{keyword}=ParamsSpec({{{', '.join(specs)}}})"
    return (
        f" Instead of that mark, you can compile with `{option}`, with these names from "
        "`torch.fx.experimental.dynamic_spec`."
    )


class DropLastBatch(CauseRemedy, kind=SHAPE, use=Use.ZERO_OR_ONE, dims=((0,),)):
    caller: Caller
    wording = (
        "Torch compiles a separate graph for size 1. If this is the last batch, drop it with "
        "`{self.option}`."
    )
    snippet = "{self.option}"

    @property
    def option(self) -> str:
        return "dataloader_drop_last=True" if "Trainer" in self.caller.entry else "drop_last=True"

    @staticmethod
    def applies(change: Change) -> bool:
        is_batched = "Trainer" in change.caller.entry or change.caller.has_loader
        return is_batched and change.new == 1


class AcceptSizeOne(CauseRemedy, kind=SHAPE, use=Use.ZERO_OR_ONE):
    accepts = True
    wording = (
        "This recompile is needed: torch compiles separate graphs for sizes 0 and 1. Every graph "
        "stays cached."
    )


class MoveSizeBranchOut(CauseRemedy, kind=SHAPE, use=Use.BRANCH, editable=True):
    """Torch suggests `mark_unbacked` here, which only turns the branch into a graph break."""

    location: Location | None
    wording = (
        "The code branches on this size{location}, and each side needs its own graph. "
        "Move the branch out of the compiled function, or accept the recompile."
    )


class AcceptLibraryBranch(
    CauseRemedy, kind=(SHAPE, CauseKind.VALUE), use=Use.BRANCH, editable=False
):
    accepts = True
    location: Location | None
    wording = (
        "This recompile is needed: a library branches on it{location}. Every graph stays cached."
    )


class DropOutArgument(CauseRemedy, kind=SHAPE, use=Use.CONSTANT, editable=True):
    location: Location | None
    wording = (
        "Dynamo specializes on the sizes of a tensor passed as `out=`{location}. Drop `out=`, and "
        "use the result of the operation. If the old tensor must hold the result, use `copy_`."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        code = change.location.code if change.location else ""
        written = re.search(r"[(,]\s*out=(\([^)]*|[^,)]*)", code)
        names = re.findall(r"\w+", written[1]) if written else []
        return any(each.path.leaf in names for each in change.compilation.causes)


class PadToFixedSizes(CauseRemedy, kind=SHAPE, use=Use.CONSTANT, held=True):
    location: Location | None
    editable: bool
    wording = (
        "The code{location} needs this size as a constant, so marking it dynamic would fail. "
        "Pad `{target}` to a few fixed sizes{self.rewrite}."
    )

    @property
    def rewrite(self) -> str:
        return ", or write that line with tensor ops" * self.editable


class PadForBackend(CauseRemedy, kind=SHAPE, use=Use.BACKEND, held=True):
    location: Location | None
    wording = (
        "The compiler specializes on this size for an operation{location}, so marking it dynamic "
        "would fail. Pad `{target}` to a few fixed sizes."
    )


class TellSizesApart(CauseRemedy, kind=SHAPE, use=Use.EQUAL_BY_CHANCE):
    wording = (
        "Sizes that are equal in the first call are assumed to stay equal (duck sizing). Warm up "
        "with sizes that differ from each other, or set "
        "`torch.fx.experimental._config.use_duck_shape = False`."
    )
    snippet = "torch.fx.experimental._config.use_duck_shape = False"


class AcceptCondition(CauseRemedy, kind=SHAPE, use=(Use.CONDITION, Use.RELATION)):
    accepts = True
    location: Location | None
    wording = (
        "The size is dynamic, but the code{location} put a condition on it, and sizes that fail "
        "the condition need another graph. Use only sizes that meet it, or warm up with both "
        "kinds."
    )


class MarkAlike(CauseRemedy, kind=SHAPE, part=Part.MARKS, held=True):
    wording = "Mark the dimensions of `{target}` in the same way before every call."


class AllowDynamic(CauseRemedy, kind=SHAPE, use=Use.OTHER, dynamic=False):
    """No symbol was tried, so the code may need a constant, and `mark_dynamic` would then raise."""

    sizes: Dimensions
    held: bool
    wording = "`dynamic=False` compiles a new graph for every size. Remove that option{self.marks}."

    @property
    def marks(self) -> str:
        calls = [f"`torch._dynamo.maybe_mark_dynamic({n}, {dims_text(d)})`" for n, d in self.sizes]
        return f", or call {listed(calls)} before every call" * self.held


class MarkDynamic(CauseRemedy, _Marks, kind=SHAPE, use=Use.OTHER):
    sizes: Dimensions
    caller: Caller
    function = "torch._dynamo.mark_dynamic"
    wording = "Call {self.calls} {self.when}."
    snippet = "{self.statements}"

    @staticmethod
    def applies(change: Change) -> bool:
        return _can_be_marked(change)


class CompileDynamic(CauseRemedy, kind=SHAPE, use=Use.OTHER, dynamic=None):
    """For what cannot carry a mark: a NumPy array, or a tensor that the user never holds."""

    caller: Caller
    wording = "{self.reason}{self.advice}."

    @property
    def reason(self) -> str:
        library = self.caller.library
        return f"`{library}` makes these tensors, so you cannot mark them. " * bool(library)

    @property
    def advice(self) -> str:
        return compile_dynamic(self.caller)
