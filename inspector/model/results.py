"""What `check` and `schema` return."""

from dataclasses import dataclass, field
from enum import StrEnum

from inspector.display import Displayable
from inspector.model.graph import Node, Stage


@dataclass(slots=True, repr=False)
class Check(Displayable):
    """Where a compiled result first departs from its reference, if it does."""

    ok: bool
    stage: str | None = None
    node: Node | None = None
    message: str = ""
    notes: list[str] = field(default_factory=list)
    #: The stage that departs, with `node` marked.
    graph: Stage | None = None
    #: The stages whose results were compared with the reference. With none, `ok` is false.
    compared: list[str] = field(default_factory=list)
    #: The pass or the lowering of inductor at fault, if bisecting found one.
    culprit: str = ""

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join([self.message, *(f"Note: {note}" for note in self.notes)])


class SchemaKind(StrEnum):
    FUNCTIONAL = "functional"
    INPLACE = "inplace"
    OUT = "out"
    MUTABLE = "mutable"


@dataclass(frozen=True, slots=True, repr=False)
class OpSchema(Displayable):
    """An operator's schema beside the schema of its functional form."""

    name: str
    kind: SchemaKind
    original: str
    functional: str
    mutates: tuple[str, ...] = ()
    #: The arguments that a result aliases.
    aliases: tuple[str, ...] = ()
    #: The name of the registered functional operator that matches, if there is one.
    twin: str | None = None
    #: For a packet, every overload. The other fields then describe its default one.
    overloads: tuple["OpSchema", ...] = ()

    def __repr__(self) -> str:
        return "\n".join(
            f"{each.kind}: {each.original}"
            + (f"\n  functional: {each.functional}" if each.mutates else "")
            + (f"\n  twin: {each.twin}" if each.twin else "")
            for each in self.overloads or (self,)
        )
