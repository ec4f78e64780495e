"""The cache of one function, as a table."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from inspector.display import Displayable
from inspector.model.source import Location
from inspector.model.values import Sizes

#: A number, or an operation and its operands. The leaves are `("size", name, dim)`,
#: `("stride", name, dim)`, `("offset", name)` and `("number", name)`.
Expression = int | float | tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Condition:
    """What an entry requires of sizes, strides and symbolic integers."""

    text: str
    #: None if it is not understood.
    expression: Expression | None = None
    #: True if it is about strides or a storage offset.
    is_layout: bool = False


class Compiler(StrEnum):
    DYNAMO = "torch.compile"
    JIT = "jit"
    JAX = "jax"


class Order(StrEnum):
    """What the order of a table's rows is."""

    #: As read from the compiler's own list.
    LOOKUP = "lookup"
    #: Last used first, as the recorded calls tell. That is how the compiler orders them.
    USE = "use"
    #: Newest first, since the hits that reorder them were not seen.
    NEWEST = "newest"
    #: Oldest first. At most one entry fits a call, so order decides nothing.
    OLDEST = "oldest"


class EntryState(StrEnum):
    VALID = "valid"
    #: An object that it guards was freed. It still counts towards the limit.
    INVALIDATED = "invalidated"
    EVICTED = "evicted"


@dataclass(frozen=True, slots=True)
class CacheRow:
    """One entry."""

    #: Each field of the key, such as `x.shape`, and its value. Rows may differ in their fields.
    key: dict[str, str]
    #: The calls that it served after the one that built it. None if they were not observed.
    hits: int | None
    #: The generated loop nest; the traced graph if the backend generates no code.
    code: str = ""
    id: str = ""
    #: The id of its compilation. None if it has no graph, or never ran while recording.
    compilation: str | None = None
    #: None if the compile was not seen.
    compile_seconds: float | None = None
    state: EntryState = EntryState.VALID
    #: Torch's reason for an invalidation.
    reason: str = ""
    has_graph: bool = True
    #: By tensor. What is required beyond the fixed sizes is in `conditions`.
    shapes: dict[str, Sizes] = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()
    #: The fields of `key` that `shapes` and `conditions` say all about, and the input of each.
    judged: dict[str, str] = field(default_factory=dict)
    #: False if what it requires was not seen, or not kept in a form that can be judged.
    is_understood: bool = True


@dataclass(slots=True, repr=False)
class CacheTable(Displayable):
    """The entries that a function holds."""

    function: str
    rows: list[CacheRow] = field(default_factory=list)
    compiler: Compiler = Compiler.JIT
    order: Order = Order.OLDEST
    #: 0 if there is no limit, or it is not known.
    limit: int = 0
    #: How many more entries a call like the latest can add. None without a `limit`.
    room: int | None = None
    #: How many entries have no row. None if that cannot be told.
    unseen: int | None = 0
    #: True if the whole cache is gone, as after `torch._dynamo.reset()`.
    is_cleared: bool = False
    #: True if dynamo has given up on the frame, and uses no entry. None if it may have.
    is_skipped: bool | None = False
    #: True if the first entry runs for every call, as with `skip_specialization`.
    is_unchecked: bool = False
    #: The tensors whose shape, and the integers whose value, can be asked about.
    tensors: list[str] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)
    location: Location | None = None
    #: True for the code after a graph break.
    is_resumed: bool = False
    rank: int | None = None

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.key))

    @property
    def differing(self) -> list[str]:
        """The fields that are not the same in all rows."""
        # Dynamo guards only what a graph read, so there a missing field is no other value.
        ignored = {None} if self.compiler == Compiler.DYNAMO else set()
        keys = [row.key for row in self.rows if row.key]
        return [name for name in self.fields if len({key.get(name) for key in keys} - ignored) > 1]

    def __repr__(self) -> str:
        count = len(self.rows)
        lines = [f"{self.function}: {count} specialization{'' if count == 1 else 's'}"]
        shown = self.differing or [name for name in self.fields if name.endswith(".shape")][:4]
        if self.compiler == Compiler.JIT:
            shown = self.differing or self.fields
        for row in self.rows:
            key = ", ".join(f"{name}={row.key[name]}" for name in shown if name in row.key)
            hits = "" if row.hits is None else f": {row.hits} hit{'' if row.hits == 1 else 's'}"
            state = "" if row.state == EntryState.VALID else f" ({row.state})"
            lines.append(f"  {' '.join(filter(None, (row.id, key)))}{hits}{state}")
        return "\n".join(lines)
