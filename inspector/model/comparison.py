"""How two runs differ."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Difference:
    #: `functions`, `version`, `config`, `graphs`, `breaks`, `recompiles`, `kernels`, `time`,
    #: `memory` or `warm`.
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
    #: The functions that began a run with what an earlier one had compiled.
    warm: list[Difference] = field(default_factory=list)
    #: How many more graphs and breaks the second run has only because of that.
    from_warm_up: tuple[int, int] = (0, 0)

    @property
    def is_worse(self) -> bool:
        """Whether the second run compiles or breaks more."""
        counts = zip((self.graphs, self.breaks), self.from_warm_up, strict=True)
        return any(after - excused > before for (before, after), excused in counts)

    def __repr__(self) -> str:
        totals = ", ".join(
            f"{name} {before}" + f" → {after}" * (before != after)
            for name, (before, after) in (("graphs", self.graphs), ("breaks", self.breaks))
        )
        aside = ", warm-up aside" if self.warm else ", times aside" if self.times else ""
        verdict = "differ" if self.differences else f"are alike{aside}"
        lines = sorted([*self.differences, *self.times], key=lambda each: each.kind == "memory")
        lines += self.warm
        return "\n".join([f"The runs {verdict} ({totals}).", *(f"  {each}" for each in lines)])
