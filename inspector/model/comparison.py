"""How two runs differ."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Difference:
    #: `functions`, `version`, `config`, `graphs`, `breaks`, `recompiles`, `kernels`, `time` or
    #: `memory`.
    kind: str
    sentence: str
    function: str = ""

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True, repr=False)
class Comparison:
    """The second run against the first."""

    #: Empty if the runs are alike, times aside.
    differences: list[Difference]
    #: The graphs that each run compiled, and its graph breaks.
    graphs: tuple[int, int]
    breaks: tuple[int, int]
    #: The times that are far apart. No two runs take just as long.
    times: list[Difference] = field(default_factory=list)

    @property
    def is_worse(self) -> bool:
        """Whether the second run compiles or breaks more."""
        return self.graphs[1] > self.graphs[0] or self.breaks[1] > self.breaks[0]

    def __repr__(self) -> str:
        totals = ", ".join(
            f"{name} {before}" + f" → {after}" * (before != after)
            for name, (before, after) in (("graphs", self.graphs), ("breaks", self.breaks))
        )
        verdict = "differ" if self.differences else "are alike" + ", times aside" * bool(self.times)
        lines = sorted([*self.differences, *self.times], key=lambda each: each.kind == "memory")
        return "\n".join([f"The runs {verdict} ({totals}).", *(f"  {each}" for each in lines)])
