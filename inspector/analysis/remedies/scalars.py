"""Remedies for a Python number, string or flag that changed."""

from typing import Any

from inspector.analysis.remedies.base import CauseRemedy, Change
from inspector.analysis.remedies.sizes import compile_dynamic
from inspector.causes.misses import is_training_flag
from inspector.model import Caller, CauseKind, Location, Part, Role, Root, Use, Value
from inspector.model.paths import Item

VALUE = CauseKind.VALUE
_PASSED = (Root.ARGUMENT, Root.UNNAMED, Root.LOCAL)
# A tensor can stand in for a number only in the user's own code, where nothing needs a constant.
_FOR_ARITHMETIC: dict[str, Any] = {
    "held": True,
    "editable": True,
    "use": Use.OTHER,
    "part": Part.OTHER,
}


class AcceptTrainAndEval(CauseRemedy, kind=VALUE):
    accepts = True
    wording = (
        "This recompile is needed: training and evaluation are different graphs. Both stay cached."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return is_training_flag(change.history[0])


class KeepMetadata(CauseRemedy, kind=VALUE, part=Part.METADATA):
    accepts = True
    wording = (
        "This recompile is needed: `{target}` is metadata, and each value needs its own graph."
    )


class IndexWithVector(CauseRemedy, kind=VALUE, role=Role.TENSOR, editable=True):
    location: Location | None
    wording = (
        "`{target}` is a tensor already, but the code{location} reads it as a Python number. To "
        "index with it, keep it a tensor there: `{target}.view(1)`."
    )
    snippet = "{target}.view(1)"


class AcceptEachValue(CauseRemedy, kind=VALUE, held=True):
    accepts = True
    wording = (
        "This recompile is needed for each value of `{target}`. If it takes many values, use it "
        "outside the compiled function."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return type(change.new) not in (int, float) and change.part != Part.PLACEMENT


class MoveBranchOut(CauseRemedy, kind=VALUE, use=Use.BRANCH, editable=True):
    wording = "The code branches on `{target}`. Move the branch out of the compiled function."


class KeepToFewValues(CauseRemedy, kind=VALUE, held=True):
    location: Location | None
    wording = (
        "The code{location} needs `{target}` as a constant, so a tensor would not help. Limit it "
        "to a few values, because each needs its own graph."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return bool(change.use == Use.CONSTANT or change.role == Role.OPTION)


class MakeSizeSymbolic(CauseRemedy, kind=VALUE, use=Use.SIZE, dynamic=(None, False)):
    wording = (
        "`{target}` sets a size. Compile with `dynamic=True`, which makes it symbolic from the "
        "first call."
    )


class KeepTensorAcrossBreak(
    CauseRemedy, kind=VALUE, root=(Root.INTERMEDIATE, Root.LOCAL), editable=True
):
    wording = "Keep `{target}` a tensor: as a Python number it is a constant of the next graph."


class TensorLearningRate(CauseRemedy, kind=VALUE):
    old: Value
    wording = "Pass the learning rate to the optimizer as a tensor: `lr=torch.tensor({old})`."
    snippet = "lr=torch.tensor({old})"

    @staticmethod
    def applies(change: Change) -> bool:
        return change.target.leaf == "param_groups" and change.target.steps[-1:] == (Item("'lr'"),)


class KeepInBuffer(CauseRemedy, kind=VALUE, role=Role.ATTRIBUTE, **_FOR_ARITHMETIC):
    old: Value
    wording = (
        "Keep it in a tensor buffer: replace its first assignment with "
        "`{self.target.parent.code}.register_buffer('{self.target.leaf}', torch.tensor({old}))`, "
        "and update it with `=`: after `+=`, torch's backward pass can read the wrong value."
    )
    snippet = "{self.target.parent.code}.register_buffer('{self.target.leaf}', torch.tensor({old}))"


class PassAsTensor(CauseRemedy, kind=VALUE, root=Root.ARGUMENT, role=Role.OTHER, **_FOR_ARITHMETIC):
    wording = "Pass `{target}` as a 0-d tensor: `torch.tensor({target})`."
    snippet = "torch.tensor({target})"

    @staticmethod
    def applies(change: Change) -> bool:
        return not change.target.steps


class KeepAsTensor(CauseRemedy, kind=VALUE, role=Role.OTHER, **_FOR_ARITHMETIC):
    wording = "Keep `{target}` as a 0-d tensor: `torch.tensor({target})`."
    snippet = "torch.tensor({target})"


class PassSymbolicInteger(CauseRemedy, kind=VALUE, use=Use.OTHER, role=Role.OTHER, dynamic=None):
    """For an integer that a library passes or reads, where a tensor cannot stand in."""

    caller: Caller
    wording = "{self.advice}, which makes `{target}` symbolic from the first call."

    @property
    def advice(self) -> str:
        return compile_dynamic(self.caller)

    @staticmethod
    def applies(change: Change) -> bool:
        return change.root in _PASSED and type(change.new) is int and len(change.history) == 1


class AllowSymbolicInteger(CauseRemedy, kind=VALUE, use=Use.OTHER, role=Role.OTHER, dynamic=False):
    """The same under `dynamic=False`, where torch never tries a symbol."""

    wording = (
        "`dynamic=False` compiles a new graph for every value of `{target}`. Remove that option."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return change.root in _PASSED and type(change.new) is int
