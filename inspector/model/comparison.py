"""How two runs differ."""

from dataclasses import dataclass, field

from inspector.text import Trimmer

_MOST_OF_A_KIND = 6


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
    """The result of `compare`: how the second run differs from the first.

    Each item of its lists has a `kind` and prints as a sentence.
    """

    differences: list[Difference]
    """What differs, apart from times. Empty if the runs match."""
    graphs: tuple[int, int]
    """The number of graphs that the first and the second run compiled."""
    breaks: tuple[int, int]
    """The number of graph breaks in the first and the second run."""
    times: list[Difference] = field(default_factory=list)
    """The times that differ by a wide margin."""
    warm: list[Difference] = field(default_factory=list)
    """The functions that began a run with warm caches."""
    from_warm_up: tuple[int, int] = (0, 0)
    """The extra graphs and graph breaks of the second run that are only due to warm caches."""

    @property
    def is_worse(self) -> bool:
        """Whether the second run has more graphs or more graph breaks, warm caches aside."""
        counts = zip((self.graphs, self.breaks), self.from_warm_up, strict=True)
        return any(after - excused > before for (before, after), excused in counts)

    def _report(self, trimmer: Trimmer) -> str:
        totals = ", ".join(
            f"{name} {before:,}" + (f" → {after:,}" if before != after else "")
            for name, (before, after) in (("graphs", self.graphs), ("graph breaks", self.breaks))
        )
        aside = ", apart from warm-up" if self.warm else ""
        aside = aside or (", apart from times" if self.times else "")
        verdict = "differ" if self.differences else f"are alike{aside}"
        lines = [f"The runs {verdict} ({totals})."]
        if self.is_worse:
            lines.append("The second run is worse: it has more graphs or more graph breaks.")
        by_kind: dict[str, list[str]] = {}
        measured = sorted([*self.differences, *self.times], key=lambda each: each.kind == "memory")
        for difference in [*measured, *self.warm]:
            by_kind.setdefault(difference.kind, []).append(difference.sentence)
        for kind, sentences in by_kind.items():
            shown = trimmer.first(sentences, _MOST_OF_A_KIND, f"differences of the kind `{kind}`")
            lines += (f"  {trimmer.line(sentence)}" for sentence in shown)
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self._report(Trimmer())
