"""Remedies for a tensor that changed in something other than its sizes."""

from inspector.analysis.remedies.base import CauseRemedy, Change
from inspector.model import CauseKind, Part, Role, Root, Value


class OneRank(CauseRemedy, kind=CauseKind.RANK):
    wording = "Reshape `{target}` to one rank before the call, and reshape the result back."


class CloneToOffsetZero(CauseRemedy, kind=CauseKind.STRIDE, part=Part.OFFSET):
    wording = "Pass `{target}.clone()`, which starts where its memory does."


class ContiguousArray(CauseRemedy, kind=CauseKind.STRIDE, generated=True):
    wording = "Pass `np.ascontiguousarray({target})`."


class Contiguous(CauseRemedy, kind=CauseKind.STRIDE):
    wording = "Pass `{target}.contiguous()`."


class ConvertModule(CauseRemedy, kind=CauseKind.DTYPE, role=Role.PARAMETER):
    new: Value
    wording = "Convert the module to {new} before its first call."


class OneArrayDtype(CauseRemedy, kind=CauseKind.DTYPE, role=Role.ARRAY):
    old: Value
    wording = "Give `{target}` one dtype before the call: `{target}.astype('{old}')`."


class OneDtype(CauseRemedy, kind=CauseKind.DTYPE):
    old: Value
    wording = "Give `{target}` one dtype before the call: `{target}.to(torch.{old})`."


class OneDevice(CauseRemedy, kind=CauseKind.DEVICE):
    old: Value
    wording = "Move `{target}` to one device before the call: `{target}.to('{old}')`."


class AcceptFreezing(CauseRemedy, kind=CauseKind.REQUIRES_GRAD, role=Role.PARAMETER):
    accepts = True
    wording = "This recompile is needed: freezing a parameter changes the backward graph."


class Detach(CauseRemedy, kind=CauseKind.REQUIRES_GRAD):
    wording = "If you need no gradient for it, always pass `{target}.detach()`."


class DistinctTensor(CauseRemedy, kind=CauseKind.ALIASING):
    wording = "Always pass a distinct tensor object, such as `{target}.view_as({target})`."


class OneSideOfInferenceMode(CauseRemedy, kind=CauseKind.INFERENCE_MODE):
    wording = "Create or clone `{target}` on the same side of `torch.inference_mode()` every time."

    @staticmethod
    def applies(change: Change) -> bool:
        return bool(change.root != Root.SETTING)
