"""Remedies for a change in the state around a call."""

from inspector.analysis.remedies.base import CauseRemedy
from inspector.model import CauseKind


class AcceptGradMode(CauseRemedy, kind=CauseKind.GRAD_MODE):
    accepts = True
    wording = (
        "This recompile is needed: graphs with and without gradients differ. Both stay cached."
    )


class AcceptInferenceMode(CauseRemedy, kind=CauseKind.INFERENCE_MODE):
    accepts = True
    wording = "This recompile is needed, unless the warm-up call can also run in inference mode."


class OneAutocastBlock(CauseRemedy, kind=CauseKind.AUTOCAST):
    wording = "Make every call, including the warm-up, inside the same `torch.autocast` block."


class OneModeStack(CauseRemedy, kind=CauseKind.FUNCTION_MODE):
    wording = "Make every call, including the first, inside the same `__torch_function__` modes."


class SetOnce(CauseRemedy, kind=CauseKind.GLOBAL_STATE):
    wording = "Set {target} once, before the first call."


class CompileOnce(CauseRemedy, kind=CauseKind.BACKEND):
    wording = "Call `torch.compile` once, with one backend and one set of options."
