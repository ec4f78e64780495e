"""What to do about each kind of cause and of graph break, in the user's names."""

import re
from collections.abc import Sequence
from dataclasses import replace

from inspector.model import Break, BreakKind, Cause, CauseKind

NEEDED = "This recompile is needed"
_HOOKS = re.compile(r"\._(global_)?(forward|backward)_(pre_)?hooks$")
_NUMBER = re.compile(r"-?(\d+\.?\d*(e[-+]?\d+)?|inf|nan)")


def is_counter(history: Sequence[Cause]) -> bool:
    """Whether an integer went up by one, and then kept going up."""
    return (
        all(
            cause.before.isdecimal()
            and cause.after.isdecimal()
            and len(cause.before + cause.after) < 100
            and int(cause.after) > int(cause.before)
            for cause in history
        )
        and int(history[0].after) == int(history[0].before) + 1
    )


def classify(history: Sequence[Cause]) -> str:
    """The kind of finding for one thing that changed once or many times."""
    cause = history[0]
    if cause.kind == CauseKind.SHAPE:
        kinds = {
            "zero_one": "size_zero_or_one",
            "branch": "size_branch",
            "parameter": "parameter_shape",
        }
        return kinds.get(cause.detail, "varying_size")
    if cause.kind == CauseKind.VALUE and _NUMBER.fullmatch(cause.after):
        counts = (
            cause.detail != "branch"
            and is_counter(history)
            and (len(history) > 1 or cause.detail == "attribute")
        )
        return "counter" if counts else "python_scalar"
    return "redefined" if cause.detail == "redefined" else "recompile"


def fix_for(history: Sequence[Cause], generated: bool = False) -> str:
    """`generated` says that the user wrote a PyTensor graph, not the torch code."""
    # A bare `*args` gives no name that could stand in a line of code.
    cause = replace(history[0], name=re.sub(r"\(?argument (\d+)\)?", r"arg\1", history[0].name))
    cause = replace(cause, dims=tuple(sorted({dim for each in history for dim in each.dims})))
    name = f"`{cause.name}`"
    match cause.kind:
        case CauseKind.SHAPE if generated:
            return (
                f"Pad {name} to one shape, or on torch build with `inspector.mode(dynamic=True)`."
            )
        case CauseKind.SHAPE:
            return _shape_fix(cause)
        case CauseKind.VALUE:
            return _value_fix(cause, classify(history))
        case CauseKind.TYPE | CauseKind.IDENTITY if cause.detail == "redefined":
            what = f"the class of {name}" if cause.kind == CauseKind.TYPE else name
            return f"Define {what} once, in a cell of its own that you do not re-run."
        case CauseKind.TYPE | CauseKind.CONTAINER if cause.detail == "module":
            return f"Settle {name} before the first call: each set of layers needs its own graph."
        case CauseKind.TYPE:
            return _type_fix(cause)
        case CauseKind.DTYPE if cause.detail == "parameter":
            return f"Convert the module to {cause.after} before its first call."
        case CauseKind.DTYPE if "___from_numpy" in cause.guard:
            return (
                f"Give {name} one dtype before the call: `{cause.name}.astype('{cause.before}')`."
            )
        case CauseKind.DTYPE:
            return (
                f"Give {name} one dtype before the call: `{cause.name}.to(torch.{cause.before})`."
            )
        case CauseKind.STRIDE if cause.aspect == "storage offset":
            return f"Pass `{cause.name}.clone()`, which starts where its memory does."
        case CauseKind.STRIDE if generated:
            return f"Pass `np.ascontiguousarray({cause.name})`."
        case CauseKind.REQUIRES_GRAD if cause.detail == "parameter":
            return f"{NEEDED}: freezing a parameter changes the backward graph."
        case CauseKind.INFERENCE_MODE if cause.detail != "setting":
            return (
                f"Create or clone {name} on the same side of `torch.inference_mode()` every time."
            )
        case CauseKind.CONTAINER if _HOOKS.search(cause.name):
            return "Register the hooks before the first call."
        case CauseKind.CONTAINER if cause.detail == "attribute":
            return f"Give {name} all its attributes before the first call."
        case CauseKind.CONTAINER if cause.aspect == "length":
            return (
                f"Keep the length of {name} fixed. If it holds tensors, stack them outside the "
                "compiled function and mark dimension 0 dynamic."
            )
    return _GENERAL.get(cause.kind, "").format(name=name, bare=cause.name, before=cause.before)


_GENERAL = {
    CauseKind.RANK: "Reshape {name} to one rank before the call, and reshape the result back.",
    CauseKind.STRIDE: "Pass `{bare}.contiguous()`.",
    CauseKind.DEVICE: "Move {name} to one device before the call: `{bare}.to('{before}')`.",
    CauseKind.REQUIRES_GRAD: "If you need no gradient for it, always pass `{bare}.detach()`.",
    CauseKind.CONTAINER: "Give {name} the same keys, in the same order, on every call.",
    CauseKind.IDENTITY: "Reuse one object for {name}, or compile one function for each.",
    CauseKind.ALIASING: "Always pass a distinct tensor object, such as `{bare}.view_as({bare})`.",
    CauseKind.GRAD_MODE: f"{NEEDED}: graphs with and without gradients differ. Each is kept.",
    CauseKind.INFERENCE_MODE: f"{NEEDED}, unless the warm-up call can also run in inference mode.",
    CauseKind.AUTOCAST: "Make every call, the warm-up too, inside the same `torch.autocast` block.",
    CauseKind.FUNCTION_MODE: "Make every call, the first too, inside the same modes.",
    CauseKind.GLOBAL_STATE: "Set {bare} once, before the first call.",
    CauseKind.BACKEND: "Call `torch.compile` once, with one backend and one set of options.",
    CauseKind.OTHER: "The raw guard names what to keep the same between calls.",
}


def _shape_fix(cause: Cause) -> str:
    dims = str(cause.dims[0]) if len(cause.dims) == 1 else str(list(cause.dims))
    tensor = f"{cause.name}, {dims}"
    match cause.detail:
        case "parameter":
            return (
                "Parameter shapes are static. To share one graph, compile with `dynamic=True` "
                "after setting `force_parameter_static_shapes = False` and "
                "`force_nn_module_property_static_shapes = False` in `torch._dynamo.config`."
            )
        case "zero_one":
            return (
                "Sizes 0 and 1 get graphs of their own. Drop or pad such inputs, or call "
                f"`torch._dynamo.decorators.mark_unbacked({tensor})` if nothing branches on it."
            )
        case "branch":
            # Torch suggests mark_unbacked here, which only turns the branch into a graph break.
            where = f" at {cause.location}" if cause.location else ""
            return (
                f"The code branches on this size{where}, and each side needs its own graph. "
                "Move the branch out of the compiled function, or accept the recompile."
            )
        case "pinned":
            where = f" at {cause.location}" if cause.location else ""
            return (
                f"The code{where} needs this size as a constant, so marking it dynamic would fail. "
                f"Pad `{cause.name}` to a few fixed sizes, or write that line with tensor ops."
            )
        case "tied":
            return (
                "The graph assumed a relation between sizes that held at first. Warm up with sizes "
                "that differ from each other."
            )
        case "condition":
            return f"{NEEDED} once: the graph holds only for some sizes. Warm up with both."
        case "jit":
            return (
                f"`jit` compiles for each shape. Pad `{cause.name}` to a few fixed sizes, or use "
                "`torch.compile` with `dynamic=True`."
            )
        case "marks":
            return f"Mark the dimensions of `{cause.name}` in the same way before every call."
    if "___from_numpy" in cause.guard or not re.fullmatch(r"[\w.\[\]']+", cause.name):
        return "Compile with `dynamic=True`."
    return f"Call `torch._dynamo.mark_dynamic({tensor})` before the first call."


def _value_fix(cause: Cause, kind: str) -> str:
    name = f"`{cause.name}`"
    if cause.name.rpartition(".")[2] == "training" and cause.after in ("True", "False"):
        return f"{NEEDED}: training and evaluation are different graphs. Each is kept."
    if kind == "recompile":
        return f"{NEEDED} for each value of {name}. If it takes many, keep it outside."
    if cause.detail == "branch":
        return f"The code branches on {name}. Move the branch out of the compiled function."
    if cause.detail in ("pinned", "option"):
        where = f" at {cause.location}" if cause.location else ""
        return (
            f"The code{where} needs {name} as a constant, so a tensor would not help. Keep it to "
            "a few values: each needs its own graph."
        )
    if cause.detail == "size":
        return f"{name} sets a size. Compile with `dynamic=True`, which makes it a symbol at once."
    if cause.detail == "after_break":
        return f"Keep {name} a tensor: as a Python number it is a constant of the next graph."
    if re.search(r"\.param_groups\[\d+\]\['lr'\]$", cause.name):
        return f"Give the optimizer its rate as a tensor: `lr=torch.tensor({cause.before})`."
    if cause.detail == "attribute":
        owner, _, attribute = cause.name.rpartition(".")
        return (
            f"Keep it in a tensor buffer: `{owner}.register_buffer('{attribute}', "
            f"torch.tensor({cause.before}))`, and update it in place."
        )
    verb = "Pass" if cause.detail == "argument" else "Keep"
    return f"{verb} {name} as a 0-d tensor: `torch.tensor({cause.name})`."


def _type_fix(cause: Cause) -> str:
    name, kinds = f"`{cause.name}`", {cause.before, cause.after}
    if "None" in kinds:
        return f"In place of None, pass a neutral value for {name}, such as a mask of ones."
    if "a conjugate view" in kinds:
        return f"Pass `{cause.name}.resolve_conj()`."
    if "Tensor" in kinds and not kinds & {"int", "float", "bool", "list", "tuple", "ndarray"}:
        return f"Pass one type for {name}, for instance `{cause.name}.as_subclass(torch.Tensor)`."
    return f"Convert {name} to one type before the call."


_BREAK_FIXES = {
    BreakKind.DATA_BRANCH: "Use `torch.where` or `torch.cond` instead of branching on a tensor.",
    BreakKind.ITEM: "Keep the value as a tensor, and read it outside the compiled function.",
    BreakKind.DYNAMIC_SHAPE: "Mask with `torch.where`, so that the shape stays fixed.",
    BreakKind.SIDE_EFFECT: "Move the printing or logging out of the compiled function.",
    BreakKind.UNTRACEABLE_CALL: (
        "Call it outside the compiled function, or wrap it with `torch.library.custom_op`."
    ),
    BreakKind.EXPLICIT: "Remove the `graph_break()` or `disable` if it is no longer wanted.",
    BreakKind.OTHER: "Move that line out of the compiled function, or write it with tensor ops.",
}


def break_fix(site: Break, generated: bool = False) -> str:
    if generated:
        return "Express it without that Op: `pt.switch` for a branch, static shapes for a size."
    return _BREAK_FIXES[site.kind]
