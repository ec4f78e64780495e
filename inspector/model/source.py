"""Places in source code."""

from dataclasses import dataclass, field
from pathlib import PureWindowsPath


@dataclass(frozen=True, slots=True)
class Location:
    """A line of source. `code` is its text, and `cell` the number of its notebook cell."""

    file: str
    line: int
    code: str = ""
    cell: int | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        """The file as its author knows it: `In[3]` or `model.py`."""
        # This class takes both kinds of slash, and a recording may come from another system.
        return PureWindowsPath(self.file).name if self.cell is None else f"In[{self.cell}]"

    def __str__(self) -> str:
        return f"{self.label} line {self.line}"
