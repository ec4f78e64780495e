"""Remedies for another type, another object, or a container with other contents."""

from inspector.analysis.remedies.base import CauseRemedy, Change
from inspector.causes.tensors import CONJUGATE
from inspector.model import CauseKind, Described, Part, Role, Value

TYPE, CONTAINER = CauseKind.TYPE, CauseKind.CONTAINER
_NOT_SUBCLASSES = set(map(Described, ("int", "float", "bool", "list", "tuple", "ndarray", "None")))
_NOT_SUBCLASSES |= set(map(Described, ("DTensor", "NestedTensor", "FakeTensor")))


class DefineClassOnce(CauseRemedy, kind=TYPE, part=Part.DEFINITION):
    wording = "Define the class of `{target}` once, in a cell of its own that you do not re-run."


class DefineOnce(CauseRemedy, kind=CauseKind.IDENTITY, part=Part.DEFINITION):
    wording = "Define `{target}` once, in a cell of its own that you do not re-run."


class SettleLayers(CauseRemedy, kind=(TYPE, CONTAINER), role=Role.MODULE):
    wording = (
        "Settle `{target}` on its final layers before the first call: each set of layers needs "
        "its own graph."
    )


def _other_than_none(change: Change) -> Value:
    """The other type, if one of the two is None's."""
    others = {change.old, change.new} - {None, Described("None")}
    return others.pop() if len(others) == 1 else None


class ShareOneClass(CauseRemedy, kind=TYPE, part=Part.OWN_CLASS):
    wording = (
        "A parametrization gives each module a class of its own, so no two share a graph. Compile "
        "the modules together as one; or, for inference, first call "
        "`torch.nn.utils.parametrize.remove_parametrizations` on each."
    )


class KeepGradients(CauseRemedy, kind=TYPE):
    accepts = True
    wording = (
        "Each set of parameters with gradients needs its own graph. "
        "`zero_grad(set_to_none=False)` keeps one set, but momentum and weight decay then also "
        "move the parameters that had no gradient."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return change.target.leaf == "grad" and _other_than_none(change) is not None


class NeutralMask(CauseRemedy, kind=TYPE, held=True):
    wording = (
        "Instead of None, pass a neutral `{target}`: a mask of ones if it selects the positions "
        "to keep, or of zeros if it is added or selects the positions to hide."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        is_tensor = _other_than_none(change) == Described("Tensor")
        return is_tensor and "mask" in change.target.code.lower()


class SetBeforeFirstCall(CauseRemedy, kind=TYPE, old=(None, Described("None")), held=True):
    wording = "`{target}` was set only after the first call began. Set it before that call."

    @staticmethod
    def applies(change: Change) -> bool:
        return change.target.name == "self" and len(change.history) == 1


class AcceptNone(CauseRemedy, kind=TYPE, held=True):
    accepts = True
    wording = (
        "The code with and without `{target}` makes two graphs, and both stay cached. If some "
        "neutral value gives the same result as None, always pass that."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return _other_than_none(change) is not None


class ResolveConjugate(CauseRemedy, kind=TYPE, held=True):
    wording = "Pass `{target}.resolve_conj()`."
    snippet = "{target}.resolve_conj()"

    @staticmethod
    def applies(change: Change) -> bool:
        return CONJUGATE in (change.old, change.new)


class OneTensorClass(CauseRemedy, kind=TYPE, held=True):
    wording = (
        "Each class of tensor needs its own graph. If the subclass holds its data as a plain "
        "tensor does, and its behaviour is not needed, pass `{target}.as_subclass(torch.Tensor)`."
    )
    snippet = "{target}.as_subclass(torch.Tensor)"

    @staticmethod
    def applies(change: Change) -> bool:
        types = {change.old, change.new}
        return Described("Tensor") in types and not types & _NOT_SUBCLASSES


class OneType(CauseRemedy, kind=TYPE, held=True):
    wording = "Convert `{target}` to one type before the call."


class ReuseObject(CauseRemedy, kind=CauseKind.IDENTITY, held=True):
    wording = "Reuse one object for `{target}`, or compile one function for each."


class HooksFirst(CauseRemedy, kind=CONTAINER, role=Role.HOOKS):
    wording = "Register the hooks before the first call."


class AttributesFirst(CauseRemedy, kind=CONTAINER, part=Part.ATTRIBUTE, held=True):
    wording = "Give `{target}` all its attributes before the first call."


class FixedLength(CauseRemedy, kind=CONTAINER, part=Part.LENGTH, held=True):
    wording = (
        "Keep the length of `{target}` fixed. If it holds tensors, stack them outside the "
        "compiled function and mark dimension 0 dynamic."
    )


class FixedKeys(CauseRemedy, kind=CONTAINER, held=True):
    wording = "Give `{target}` the same keys, in the same order, on every call."


class ReadRawGuard(CauseRemedy, kind=CauseKind.OTHER):
    advises = False
    wording = (
        "This guard could not be interpreted, so it is shown as torch wrote it, and no fix is "
        "known."
    )
