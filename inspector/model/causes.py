"""Why a call missed the cache."""

from dataclasses import dataclass
from enum import StrEnum

from inspector.model.source import Location


class CauseKind(StrEnum):
    SHAPE = "shape"
    RANK = "rank"
    STRIDE = "stride"
    DTYPE = "dtype"
    DEVICE = "device"
    REQUIRES_GRAD = "requires_grad"
    TYPE = "type"
    VALUE = "value"
    CONTAINER = "container"
    IDENTITY = "identity"
    ALIASING = "aliasing"
    GRAD_MODE = "grad_mode"
    AUTOCAST = "autocast"
    INFERENCE_MODE = "inference_mode"
    FUNCTION_MODE = "function_mode"
    GLOBAL_STATE = "global_state"
    BACKEND = "backend"
    OTHER = "other"
    UNKNOWN = "unknown"


_SETTINGS = {
    CauseKind.GRAD_MODE,
    CauseKind.AUTOCAST,
    CauseKind.FUNCTION_MODE,
    CauseKind.GLOBAL_STATE,
    CauseKind.BACKEND,
}


@dataclass(frozen=True, slots=True)
class Cause:
    """One independent change against the nearest earlier cache entry."""

    kind: CauseKind
    name: str
    before: str
    after: str
    location: Location | None = None
    guard: str = ""
    #: Which property of `name` changed, as a noun: `dimension 1`, `dtype`, `length`.
    aspect: str = ""
    #: The indices of the sizes that changed.
    dims: tuple[int, ...] = ()
    #: The circumstance that decides the fix, such as `branch`, `zero_one` or `parameter`.
    detail: str = ""
    #: Other names that changed in the same way and are folded into this cause.
    also: tuple[str, ...] = ()

    @property
    def subject(self) -> str:
        """What changed, with the user's names in backticks."""
        is_setting = self.kind in _SETTINGS or self.detail == "setting"
        subject = self.name if is_setting else f"`{self.name}`"
        if self.also:
            subject += f" (and {len(self.also)} more like it)"
        if not self.aspect:
            return subject
        article = "" if self.aspect[-1].isdigit() else "the "
        return f"{article}{self.aspect} of {subject}"

    @property
    def sentence(self) -> str:
        """The change as a clause, with the user's names in backticks."""
        if self.kind == CauseKind.UNKNOWN:
            return f"a hit of `{self.name}` is not certain: {self.after}"
        if self.kind == CauseKind.OTHER:
            return f"a guard failed: {self.guard or self.name}"
        return f"{self.subject} went from {self.before} to {self.after}"

    def __str__(self) -> str:
        return self.sentence.replace("`", "")
