"""Places in source code."""

from dataclasses import dataclass, field
from pathlib import PureWindowsPath


@dataclass(frozen=True, slots=True)
class Location:
    """A line of source code. It prints as `model.py line 12` or `In[3] line 2`."""

    file: str
    """The path of the file."""
    line: int
    """The line number, from 1. In a `%%inspect` cell, line 1 is the magic."""
    code: str = ""
    """The text of the line."""
    cell: int | None = field(default=None, compare=False)
    """The execution count of its notebook cell, if it is in one."""

    @property
    def label(self) -> str:
        """The file as its author knows it: `In[3]` or `model.py`."""
        # This class takes both kinds of slash, and a recording may come from another system.
        return PureWindowsPath(self.file).name if self.cell is None else f"In[{self.cell}]"

    def __str__(self) -> str:
        return f"{self.label} line {self.line}"
