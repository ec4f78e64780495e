"""The specialization cache of a `jit` function, as a table."""

from dataclasses import dataclass, field

from inspector.display import Displayable


@dataclass(frozen=True, slots=True)
class CacheRow:
    """One specialization."""

    #: Each field of the key, such as `x.shape`, and its value. Rows may differ in their fields.
    key: dict[str, str]
    #: The calls that it served after the one that built it.
    hits: int
    #: The generated loop nest; the traced graph if the backend generates no code.
    code: str = ""


@dataclass(slots=True, repr=False)
class CacheTable(Displayable):
    """The specializations that a function holds, oldest first."""

    function: str
    rows: list[CacheRow] = field(default_factory=list)

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.key))

    @property
    def differing(self) -> list[str]:
        """The fields that are not the same in all rows."""
        return [name for name in self.fields if len({row.key.get(name) for row in self.rows}) > 1]

    def __repr__(self) -> str:
        count = len(self.rows)
        lines = [f"{self.function}: {count} specialization{'' if count == 1 else 's'}"]
        shown = self.differing or self.fields
        for row in self.rows:
            key = ", ".join(f"{name}={row.key[name]}" for name in shown if name in row.key)
            lines.append(f"  {key}: {row.hits} hit{'' if row.hits == 1 else 's'}")
        return "\n".join(lines)
