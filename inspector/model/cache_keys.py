"""What is observed of a cache: the key of an entry, and the list that a compiler holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from inspector.model.records import Guard


@dataclass(slots=True)
class Key:
    """What an entry requires of a call, from a compiler that has keys and not guards."""

    #: The same for the entries of one function.
    cache: str = ""
    #: Each field, such as `x.shape`, and its value.
    cells: dict[str, str] = field(default_factory=dict)
    #: For the cells whose text may read alike for two values: what tells those apart.
    identities: dict[str, str] = field(default_factory=dict)
    #: Of the tensors that the caller passes.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    strides: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: True if the entry runs for every call, whatever its key says.
    is_unchecked: bool = False


@dataclass(frozen=True, slots=True)
class HeldEntry:
    """An entry in a compiler's own list."""

    #: That of its compilation, or the compiler's own if `is_recorded` is false.
    id: str
    #: False if it has no graph, or was neither built nor run while recording.
    is_recorded: bool = False
    #: Of an entry that is not recorded: its guards or its key, and its backend.
    guards: tuple[Guard, ...] = ()
    key: Key | None = None
    backend: str = ""
    has_no_graph: bool = False
    #: Torch's reason, if the entry can never be used again.
    invalidation: str = ""
    #: The isolated region of `torch.compile` that it belongs to, if any.
    region: int | None = None


@dataclass(slots=True)
class HeldCache:
    """One cache, as it was read from the compiler."""

    #: In lookup order.
    entries: list[HeldEntry] = field(default_factory=list)
    #: The ids of the recorded compilations that it has held, and holds no more.
    gone: list[str] = field(default_factory=list)
    #: How many entries the compiler says it has, which JAX does without naming them.
    size: int = 0
    limit: int = 0
    #: How many count towards the limit, for a call like the latest.
    counted: int = 0
    #: The ids of the compilations whose frame dynamo gave up on, so that it looks up no entry.
    skipped: list[str] = field(default_factory=list)
    #: True if the frame's last compile left no entry, and how it ended was not seen.
    may_be_skipped: bool = False

    def rename(self, names: dict[str, str]) -> None:
        self.gone = [names.get(each, each) for each in self.gone]
        self.skipped = [names.get(each, each) for each in self.skipped]
        self.entries = [
            replace(each, id=names.get(each.id, each.id)) if each.is_recorded else each
            for each in self.entries
        ]


def numbered(keys: Sequence[Key]) -> list[dict[str, str]]:
    """The cells of each key. Values that differ but read alike, as objects do, get numbers."""
    alike: dict[tuple[str, str], list[str]] = {}
    for key in keys:
        for name, identity in key.identities.items():
            known = alike.setdefault((name, key.cells.get(name, "")), [])
            if identity not in known:
                known.append(identity)
    rows = [dict(key.cells) for key in keys]
    for key, row in zip(keys, rows, strict=True):
        for name, identity in key.identities.items():
            if name in row and len(known := alike[name, row[name]]) > 1:
                row[name] += f" #{known.index(identity) + 1}"
    return rows
