"""Remedies for a Python number, string or flag that changed."""

from inspector.analysis.remedies.base import CauseRemedy, Change
from inspector.causes.misses import is_training_flag
from inspector.model import CauseKind, Location, Role, Root, Use, Value
from inspector.model.paths import Item

VALUE = CauseKind.VALUE


class AcceptTrainAndEval(CauseRemedy, kind=VALUE):
    accepts = True
    wording = (
        "This recompile is needed: training and evaluation are different graphs. Each is kept."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return is_training_flag(change.history[0])


class AcceptEachValue(CauseRemedy, kind=VALUE):
    accepts = True
    wording = (
        "This recompile is needed for each value of `{target}`. If it takes many, keep it outside."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return type(change.new) not in (int, float)


class MoveBranchOut(CauseRemedy, kind=VALUE, use=Use.BRANCH):
    wording = "The code branches on `{target}`. Move the branch out of the compiled function."


class KeepToFewValues(CauseRemedy, kind=VALUE):
    location: Location | None
    wording = (
        "The code{location} needs `{target}` as a constant, so a tensor would not help. Keep it to "
        "a few values: each needs its own graph."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return bool(change.use == Use.CONSTANT or change.role == Role.OPTION)


class MakeSizeSymbolic(CauseRemedy, kind=VALUE, use=Use.SIZE):
    wording = (
        "`{target}` sets a size. Compile with `dynamic=True`, which makes it a symbol at once."
    )


class KeepTensorAcrossBreak(CauseRemedy, kind=VALUE, root=Root.INTERMEDIATE):
    wording = "Keep `{target}` a tensor: as a Python number it is a constant of the next graph."


class TensorLearningRate(CauseRemedy, kind=VALUE):
    old: Value
    wording = "Give the optimizer its rate as a tensor: `lr=torch.tensor({old})`."

    @staticmethod
    def applies(change: Change) -> bool:
        return change.target.leaf == "param_groups" and change.target.steps[-1:] == (Item("'lr'"),)


class KeepInBuffer(CauseRemedy, kind=VALUE, role=Role.ATTRIBUTE):
    old: Value
    wording = (
        "Keep it in a tensor buffer: `{self.target.parent.code}.register_buffer("
        "'{self.target.leaf}', torch.tensor({old}))`, and update it in place."
    )


class PassAsTensor(CauseRemedy, kind=VALUE, root=Root.ARGUMENT):
    wording = "Pass `{target}` as a 0-d tensor: `torch.tensor({target})`."

    @staticmethod
    def applies(change: Change) -> bool:
        return not change.target.steps


class KeepAsTensor(CauseRemedy, kind=VALUE):
    wording = "Keep `{target}` as a 0-d tensor: `torch.tensor({target})`."
