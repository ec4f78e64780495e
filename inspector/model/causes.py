"""Why a call missed the cache."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from inspector.model.paths import Path, Role, Root
from inspector.model.source import Location
from inspector.model.values import Described, Value, show, show_setting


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


class Part(StrEnum):
    """What about a value changed, where the kind of cause leaves that open."""

    LENGTH = "length"
    KEYS = "keys"
    #: Whether a container holds one key, and whether an object has one attribute.
    MEMBER = "member"
    ATTRIBUTE = "attribute"
    OFFSET = "offset"
    #: What `mark_dynamic` and its like have said of a tensor.
    MARKS = "marks"
    #: The function or the class was defined again.
    DEFINITION = "redefined"
    #: Torch made a class for this one module, as it does for each that is parametrized.
    OWN_CLASS = "own_class"
    #: One of the two layouts is channels-last, of rank 4 or of rank 5.
    CHANNELS_LAST = "channels_last"
    CHANNELS_LAST_3D = "channels_last_3d"
    #: Both layouts count as contiguous, since they differ only where a size is 1.
    UNIT_STRIDES = "unit_strides"
    #: How a DTensor is spread over its mesh.
    PLACEMENT = "placement"
    #: What a tensor subclass or an opaque object keeps besides its data.
    METADATA = "metadata"
    #: How far an iterator has got.
    POSITION = "position"
    #: Whether tensors share memory.
    OVERLAP = "overlap"
    OTHER = "other"


class Use(StrEnum):
    """Why a graph holds only for the old size or number."""

    #: Sizes 0 and 1 are never symbolic.
    ZERO_OR_ONE = "zero_one"
    BRANCH = "branch"
    #: The code needs it as a constant, as `range` does.
    CONSTANT = "pinned"
    #: The code takes any size, but the backend compiled for one alone.
    BACKEND = "backend"
    #: A number that sets a size.
    SIZE = "size"
    #: Sizes that happened to be equal were given one symbol.
    EQUAL_BY_CHANCE = "duck"
    #: The graph assumes a relation between several sizes, or some other condition on this one.
    RELATION = "tied"
    CONDITION = "condition"
    #: The compiler has no symbolic sizes.
    SPECIALIZED = "jit"
    OTHER = "other"


_NOUNS: dict[object, str] = {
    CauseKind.SHAPE: "shape",
    CauseKind.RANK: "rank",
    CauseKind.STRIDE: "strides",
    CauseKind.DTYPE: "dtype",
    CauseKind.DEVICE: "device",
    CauseKind.REQUIRES_GRAD: "requires_grad flag",
    CauseKind.TYPE: "type",
    Part.LENGTH: "length",
    Part.KEYS: "keys",
    Part.OFFSET: "storage offset",
    Part.MARKS: "marks",
    Part.PLACEMENT: "placement",
    Part.METADATA: "metadata",
    Part.POSITION: "position",
}


@dataclass(frozen=True, slots=True)
class Dimension:
    path: Path
    index: int


@dataclass(frozen=True, slots=True)
class Cause:
    """One reason for a cache miss: something that changed since the closest cache entry.

    `str(cause)` is one sentence, such as `dimension 0 of signal went from 4 to 6`.
    """

    kind: CauseKind
    """What sort of thing changed, such as `shape`, `dtype` or `value`. Equal to its string."""
    name: str
    """The variable or setting that changed, for display. Code reads `path`, `old` and `new`."""
    before: str
    """The old value, as text."""
    after: str
    """The new value, as text."""
    location: Location | None = None
    """The line that reads the value."""
    guard: str = ""
    """The guard that failed, as torch wrote it."""
    aspect: str = ""
    """Which property changed, as a noun: `dimension 1`, `dtype`, `length`."""
    dims: tuple[int, ...] = ()
    """The indices of the sizes that changed."""
    also: tuple[str, ...] = ()
    """Other names that changed in the same way and are folded into this cause."""
    path: Path = field(default=Path(Root.OTHER, ""), compare=False)
    old: Value = field(default=None, compare=False)
    new: Value = field(default=None, compare=False)
    part: Part = Part.OTHER
    use: Use = Use.OTHER
    #: The dimensions of other tensors that changed along with this size, and failed no guard.
    tied: tuple[Dimension, ...] = field(default=(), compare=False)
    #: The paths behind `also`.
    others: tuple[Path, ...] = field(default=(), compare=False)
    #: If `location` is in a library, the user's own compiled line that leads there.
    via: Location | None = field(default=None, compare=False)
    #: The library whose private state this is.
    keeper: str = field(default="", compare=False)

    @classmethod
    def of(cls, kind: CauseKind, path: Path, old: Value, new: Value, **facts: Any) -> "Cause":
        """`facts` are further fields. `aspect` follows from the others, unless it is given."""
        dims = facts.get("dims", ())
        noun = _NOUNS.get(facts.get("part")) or _NOUNS.get(kind, "")
        facts.setdefault("aspect", f"dimension {dims[0]}" if len(dims) == 1 else noun)
        before, after = (_shown(kind, path, value) for value in (old, new))
        return cls(kind, str(path), before, after, path=path, old=old, new=new, **facts)

    @classmethod
    def other(cls, name: str, guard: str = "") -> "Cause":
        """A guard failed, and is not understood."""
        told = Described("true"), Described("false")
        return cls.of(CauseKind.OTHER, Path(Root.OTHER, name), *told, guard=guard)

    @classmethod
    def unknown(cls, function: str, why: str) -> "Cause":
        return cls.of(CauseKind.UNKNOWN, Path(Root.OTHER, function), Described(""), Described(why))

    def about(self, path: Path, **facts: Any) -> "Cause":
        """The same change, to the value at another path."""
        return replace(self, path=path, name=str(path), **facts)

    def along_with(self, others: Iterable[Path]) -> "Cause":
        """The same change, to these other values too."""
        paths = tuple(others)
        return replace(self, also=tuple(map(str, paths)), others=paths)

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.path, *self.others

    def as_local(self) -> "Cause":
        """For a variable of an inner frame. Its `self` is still an object of the user's."""
        is_variable = self.path.root in (Root.ARGUMENT, Root.UNNAMED) and self.path.name != "self"
        local = Path.of(str(self.path), Root.LOCAL, self.path.role)
        return replace(self, path=local) if is_variable else self

    @property
    def change(self) -> tuple[object, ...]:
        """Equal for causes that tell of one change, whichever line met it."""
        guard = self.guard if self.kind == CauseKind.OTHER else ""
        return self.kind, self.name, self.aspect, self.before, self.after, self.also, guard

    @property
    def detail(self) -> str:
        """The circumstance in one word, as the saved file and the JSON report have it."""
        path, is_value = self.path, self.kind == CauseKind.VALUE
        if self.use != Use.OTHER:
            return self.use.value
        if self.part in (Part.MEMBER, Part.ATTRIBUTE, Part.MARKS, Part.DEFINITION):
            return self.part.value
        if path.role in (Role.PARAMETER, Role.MODULE, Role.OPTION, Role.ATTRIBUTE):
            return path.role.value
        if is_value and path.root == Root.INTERMEDIATE:
            return "after_break"
        if is_value and path.root == Root.ARGUMENT and not path.steps:
            return "argument"
        return "setting" * (path.root == Root.SETTING and self.kind == CauseKind.INFERENCE_MODE)

    def subject(self, article: str = "the ") -> str:
        """What changed, with the user's names in backticks."""
        subject = self.name if self.path.root == Root.SETTING else f"`{self.name}`"
        if self.also:
            subject += f" (and {len(self.also)} more like it)"
        if not self.aspect:
            return subject
        return f"{'' if self.aspect[-1].isdigit() else article}{self.aspect} of {subject}"

    @property
    def sentence(self) -> str:
        """The change as a clause, with the user's names in backticks."""
        if self.kind == CauseKind.UNKNOWN:
            return f"a cache hit for `{self.name}` is not certain: {self.after}"
        if self.kind == CauseKind.OTHER:
            return f"a guard failed: {self.guard or self.name}"
        return f"{self.subject()} went from {self.before} to {self.after}"

    def __str__(self) -> str:
        return self.sentence.replace("`", "")


def _shown(kind: CauseKind, path: Path, value: Value) -> str:
    if kind == CauseKind.RANK and isinstance(value, tuple):
        return f"{len(value)} (shape {show(value)})"
    return show_setting(value) if path.root == Root.SETTING else show(value)
