"""What comparing compiled code with its reference has found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from os import PathLike
from pathlib import Path

from inspector.display import Displayable
from inspector.errors import InspectorError
from inspector.model.graph import Node, Stage
from inspector.model.source import Location


class Verdict(StrEnum):
    EQUAL = "equal"
    ROUNDING = "rounding"
    WRONG = "wrong"
    NOT_COMPARED = "not_compared"


@dataclass(frozen=True, slots=True)
class Deviation:
    """How far an array is from the same in float64."""

    #: Over the finite elements, as a share of their size.
    relative: float = 0.0
    #: The elements that are NaN or infinite on one side only.
    non_finite: int = 0

    def __str__(self) -> str:
        if self.non_finite:
            return f"{self.non_finite:,} not finite"
        return f"{self.relative:.1e}".replace("e-0", "e-") if self.relative else "0"


@dataclass(frozen=True, slots=True)
class Spread:
    """The values in a tensor. This is the user's data, and is never saved."""

    low: float
    high: float
    nans: int
    infinities: int
    #: Counts in equal steps from the lowest to the highest value of both sides.
    histogram: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Accuracy:
    """One value's errors against float64: a node's, a result's or a gradient's."""

    name: str
    eager: Deviation
    compiled: Deviation
    op: str = ""
    location: Location | None = None
    #: Whether the two sides differ here by more than rounding.
    departs: bool = False
    #: The id of the compilation that has the node, in a recording.
    compilation: str = ""
    #: Eager's and the compiled one's.
    spreads: tuple[Spread, ...] = field(default=(), compare=False, metadata={"is_data": True})


@dataclass(slots=True, repr=False)
class Check(Displayable):
    """The result of `check`: whether the compiled result is right and, if not, where it differs.

    It is truthy when `ok` is true.
    """

    verdict: Verdict
    """`equal`, `rounding` (differs only by rounding), `wrong` or `not_compared`."""
    stage: str | None = None
    """The name of the first stage with a mismatch."""
    node: Node | None = None
    """The first node with a mismatch."""
    message: str = ""
    """The result in words."""
    notes: list[str] = field(default_factory=list)
    """What could not be checked, and why."""
    graph: Stage | None = None
    """The graph of the stage with the mismatch, with `node` marked."""
    compared: list[str] = field(default_factory=list)
    """The stages whose results were compared with the reference. With none, `ok` is false."""
    culprit: str = ""
    """The inductor pass or lowering at fault, if bisecting found one."""
    workaround: str = ""
    """Code that was run and gave the right result."""
    workaround_cost: float | None = None
    """The run time with the workaround, as a multiple of the time without it."""
    results: list[Accuracy] = field(default_factory=list)
    """The eager and compiled errors against float64, for each result and gradient."""
    nodes: list[Accuracy] = field(default_factory=list)
    """The same errors for each node, in execution order."""
    #: Takes the file for the real inputs, if those are wanted, and gives the script.
    _repro: Callable[[Path | None], str] | None = field(default=None, compare=False)

    @property
    def ok(self) -> bool:
        """Whether the results are equal or differ only by rounding."""
        return self.verdict in (Verdict.EQUAL, Verdict.ROUNDING)

    def repro(self, path: str | PathLike[str] | None = None, *, real_inputs: bool = False) -> str:
        """Returns a small script that reproduces the mismatch, and that was seen to fail.

        Args:
            path: A file to write the script to.
            real_inputs: Save the real inputs in a file next to the script. This needs `path`.

        Raises:
            InspectorError: If no torch graph gave a wrong result, or `real_inputs` has no `path`.
        """
        if self._repro is None:
            raise InspectorError("There is no repro: no torch graph gave a wrong result.")
        if real_inputs and path is None:
            raise InspectorError("`real_inputs` needs a path, since they go beside the script.")
        file = Path(path or "").absolute()
        text = self._repro(file.with_suffix(".inputs.pt") if real_inputs else None)
        if path is not None:
            file.write_text(text, encoding="utf-8")
        return text

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [self.message, *(f"Note: {note}" for note in self.notes)]
        advice = [f"{workaround_heading(self.workaround_cost)}:", self.workaround]
        return "\n".join(lines + advice * bool(self.workaround))


def workaround_heading(cost: float | None) -> str:
    took = "" if cost is None else f", and took {cost:.2f}× as long"
    return f"This was run and gave the right result{took}"


@dataclass(slots=True)
class Watched:
    """The comparisons of one function's real calls with eager. It holds no value of a tensor."""

    function: str
    verdict: Verdict = Verdict.NOT_COMPARED
    #: The numbers of the calls that were compared, counted from 1.
    calls: list[int] = field(default_factory=list)
    message: str = ""
    workaround: str = ""
    workaround_cost: float | None = None
    results: list[Accuracy] = field(default_factory=list)
    nodes: list[Accuracy] = field(default_factory=list)
    rank: int | None = None
