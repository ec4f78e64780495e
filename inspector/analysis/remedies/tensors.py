"""Remedies for a tensor that changed in something other than its sizes."""

from inspector.analysis.remedies.base import CauseRemedy, Change
from inspector.model import CauseKind, Part, Role, Root, Value

STRIDE, DTYPE = CauseKind.STRIDE, CauseKind.DTYPE


class OneRank(CauseRemedy, kind=CauseKind.RANK, held=True):
    wording = (
        "Reshape `{target}` to the same number of dimensions before every call, and reshape the "
        "result back."
    )


class CloneToOffsetZero(CauseRemedy, kind=STRIDE, part=Part.OFFSET, held=True):
    wording = "Pass `{target}.clone()` in every call, since a clone always has storage offset 0."
    snippet = "{target}.clone()"


class OneNumbaLayout(CauseRemedy, kind=STRIDE):
    wording = (
        'Numba compiles for each layout. Pass `np.require({target}, requirements="CW")` in every '
        "call."
    )
    snippet = 'np.require({target}, requirements="CW")'

    @staticmethod
    def applies(change: Change) -> bool:
        return change.compilation.backend == "numba"


class ContiguousArray(CauseRemedy, kind=STRIDE, held=True):
    wording = "Pass `np.ascontiguousarray({target})` in every call."
    snippet = "np.ascontiguousarray({target})"

    @staticmethod
    def applies(change: Change) -> bool:
        return change.generated or change.role == Role.ARRAY


class ConvertLayoutFirst(CauseRemedy, kind=STRIDE, role=Role.PARAMETER):
    wording = "Set the module's memory format before its first call."


class KeepChannelsLast(
    CauseRemedy, kind=STRIDE, part=(Part.CHANNELS_LAST, Part.CHANNELS_LAST_3D), held=True
):
    part: Part
    wording = (
        "Only some calls have the {part} layout. Pass "
        "`{target}.contiguous(memory_format=torch.{part})` in every call."
    )
    snippet = "{target}.contiguous(memory_format=torch.{part})"


class CloneToPlainStrides(CauseRemedy, kind=STRIDE, part=Part.UNIT_STRIDES, held=True):
    wording = (
        "Both layouts count as contiguous. Pass "
        "`{target}.clone(memory_format=torch.contiguous_format)` in every call."
    )
    snippet = "{target}.clone(memory_format=torch.contiguous_format)"


class Contiguous(CauseRemedy, kind=STRIDE, held=True):
    wording = "Pass `{target}.contiguous()` in every call, including the first."
    snippet = "{target}.contiguous()"


class ConvertModule(CauseRemedy, kind=DTYPE, role=Role.PARAMETER):
    new: Value
    wording = "Convert the module to {new} before its first call."


class OneArrayDtype(CauseRemedy, kind=DTYPE, role=Role.ARRAY, held=True):
    old: Value
    wording = "Give `{target}` one dtype before the call: `{target}.astype('{old}')`."
    snippet = "{target}.astype('{old}')"


class OneDtype(CauseRemedy, kind=DTYPE, held=True):
    old: Value
    wording = "Give `{target}` one dtype before the call: `{target}.to(torch.{old})`."
    snippet = "{target}.to(torch.{old})"


class MoveModule(CauseRemedy, kind=CauseKind.DEVICE, role=(Role.PARAMETER, Role.BUFFER)):
    new: Value
    wording = "Move the module to `{new}` before its first call."


class OneDevice(CauseRemedy, kind=CauseKind.DEVICE, held=True):
    old: Value
    wording = "Move `{target}` to one device before the call: `{target}.to('{old}')`."
    snippet = "{target}.to('{old}')"


class AcceptFreezing(CauseRemedy, kind=CauseKind.REQUIRES_GRAD, role=Role.PARAMETER):
    accepts = True
    wording = "This recompile is needed: freezing a parameter changes the backward graph."


class RequireGradient(CauseRemedy, kind=CauseKind.REQUIRES_GRAD, held=True):
    """For blocks in a row, where detaching would leave the earlier ones untrained."""

    wording = (
        "Call `{target}.requires_grad_()` on the first block's input. All blocks then share one "
        "graph, and the weights get the same gradients."
    )
    snippet = "{target}.requires_grad_()"

    @staticmethod
    def applies(change: Change) -> bool:
        return change.compilation.other_instance


class Detach(CauseRemedy, kind=CauseKind.REQUIRES_GRAD, held=True):
    wording = (
        "Call `{target}.requires_grad_()` before every call. Pass `{target}.detach()` instead "
        "only if no gradient needs to flow back through it."
    )
    snippet = "{target}.requires_grad_()"


class SeparateMemory(CauseRemedy, kind=CauseKind.ALIASING, part=Part.OVERLAP, held=True):
    accepts = True
    wording = (
        "This recompile is needed: the code writes into inputs, and the result depends on which "
        "of them share memory."
    )


class DistinctTensor(CauseRemedy, kind=CauseKind.ALIASING, held=True):
    wording = "Always pass a distinct tensor object, such as `{target}.view_as({target})`."
    snippet = "{target}.view_as({target})"

    @staticmethod
    def applies(change: Change) -> bool:
        return bool(change.role != Role.OBJECT)


class OneSideOfInferenceMode(CauseRemedy, kind=CauseKind.INFERENCE_MODE, held=True):
    wording = (
        "Create or clone `{target}` either always inside `torch.inference_mode()` or always "
        "outside it."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return bool(change.root != Root.SETTING)


class Redistribute(CauseRemedy, kind=CauseKind.VALUE, part=Part.PLACEMENT, held=True):
    wording = (
        "Each placement needs its own graph. Call `{target}.redistribute(...)` with one mesh and "
        "one placement before every call."
    )
