"""Remedies for another type, another object, or a container with other contents."""

from inspector.analysis.remedies.base import CauseRemedy, Change
from inspector.causes.tensors import CONJUGATE
from inspector.model import CauseKind, Described, Part, Role

TYPE, CONTAINER = CauseKind.TYPE, CauseKind.CONTAINER
_NOT_SUBCLASSES = set(map(Described, ("int", "float", "bool", "list", "tuple", "ndarray")))


class DefineClassOnce(CauseRemedy, kind=TYPE, part=Part.DEFINITION):
    wording = "Define the class of `{target}` once, in a cell of its own that you do not re-run."


class DefineOnce(CauseRemedy, kind=CauseKind.IDENTITY, part=Part.DEFINITION):
    wording = "Define `{target}` once, in a cell of its own that you do not re-run."


class SettleLayers(CauseRemedy, kind=(TYPE, CONTAINER), role=Role.MODULE):
    wording = "Settle `{target}` before the first call: each set of layers needs its own graph."


class NeutralValue(CauseRemedy, kind=TYPE):
    wording = "In place of None, pass a neutral value for `{target}`, such as a mask of ones."

    @staticmethod
    def applies(change: Change) -> bool:
        return bool({change.old, change.new} & {None, Described("None")})


class ResolveConjugate(CauseRemedy, kind=TYPE):
    wording = "Pass `{target}.resolve_conj()`."

    @staticmethod
    def applies(change: Change) -> bool:
        return CONJUGATE in (change.old, change.new)


class OneTensorClass(CauseRemedy, kind=TYPE):
    wording = "Pass one type for `{target}`, for instance `{target}.as_subclass(torch.Tensor)`."

    @staticmethod
    def applies(change: Change) -> bool:
        types = {change.old, change.new}
        return Described("Tensor") in types and not types & _NOT_SUBCLASSES


class OneType(CauseRemedy, kind=TYPE):
    wording = "Convert `{target}` to one type before the call."


class ReuseObject(CauseRemedy, kind=CauseKind.IDENTITY):
    wording = "Reuse one object for `{target}`, or compile one function for each."


class HooksFirst(CauseRemedy, kind=CONTAINER, role=Role.HOOKS):
    wording = "Register the hooks before the first call."


class AttributesFirst(CauseRemedy, kind=CONTAINER, part=Part.ATTRIBUTE):
    wording = "Give `{target}` all its attributes before the first call."


class FixedLength(CauseRemedy, kind=CONTAINER, part=Part.LENGTH):
    wording = (
        "Keep the length of `{target}` fixed. If it holds tensors, stack them outside the "
        "compiled function and mark dimension 0 dynamic."
    )


class FixedKeys(CauseRemedy, kind=CONTAINER):
    wording = "Give `{target}` the same keys, in the same order, on every call."


class ReadRawGuard(CauseRemedy, kind=CauseKind.OTHER):
    wording = "The raw guard names what to keep the same between calls."
