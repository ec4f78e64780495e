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
    """The result of `schema`: an operator's schema and the schema of its functional form."""

    name: str
    """The operator's name."""
    kind: SchemaKind
    """`functional` (writes nothing), `inplace` (like `add_`), `out` or `mutable` (any other)."""
    original: str
    """The operator's schema."""
    functional: str
    """The functional schema, which drops `out` arguments and returns everything written."""
    mutates: tuple[str, ...] = ()
    """The arguments that the operator writes."""
    aliases: tuple[str, ...] = ()
    """The arguments that a result aliases."""
    twin: str | None = None
    """The name of the registered functional operator that matches, if there is one."""
    overloads: tuple["OpSchema", ...] = ()
    """For a packet, every overload. The other fields then describe its default one."""

    def __repr__(self) -> str:
        return "\n".join(
            f"{each.kind}: {each.original}"
            + (f"\n  functional: {each.functional}" if each.mutates else "")
            + (f"\n  twin: {each.twin}" if each.twin else "")
            for each in self.overloads or (self,)
        )
