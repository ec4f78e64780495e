"""What `schema` returns."""

from dataclasses import dataclass
from enum import StrEnum

from inspector.display import Displayable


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
