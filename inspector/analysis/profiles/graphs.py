"""The samples of one wrapper, matched to the stage that shows it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from inspector.analysis.profiles.costs import Costs
from inspector.model import Compilation, Node, Stage
from inspector.model.profiles import GraphSamples

KERNEL_STAGES = ("kernels", "backward_kernels")


@dataclass(eq=False)
class TimedGraph:
    samples: GraphSamples
    compilation: Compilation
    stage: Stage
    #: The lines of the stage that stand above the wrapper, as DDP's earlier buckets do.
    offset: int

    @property
    def is_backward(self) -> bool:
        return self.stage.name != "kernels"

    @cached_property
    def costs(self) -> Costs:
        name = self.stage.name.replace("kernels", "inductor")
        return Costs(self.compilation.stages.get(name, Stage(name, "", [])), self.samples.sizes)

    @cached_property
    def launches(self) -> dict[int, Node]:
        """By line of the wrapper."""
        lines = range(1, self.samples.source.count("\n") + 2)
        placed = ((n.spans[-1][0] - self.offset, n) for n in self.stage.nodes if n.kernel)
        return {line: node for line, node in placed if line in lines}

    @cached_property
    def by_line(self) -> dict[int, float]:
        """The seconds of one run. Traced runs give the shares, and the others the total."""
        traces, plain = list(self.samples.traces), list(self.samples.seconds)
        if plain:
            # On a busy machine a kernel stalls in some runs, whose shares do not fit the total.
            usual = median(plain)
            traces.sort(key=lambda each: abs(sum(each.values()) - usual))
            del traces[max(len(traces) // 3, 3) :]
        lines = {line for each in traces for line in each}
        typical = {line: median(each.get(line, 0.0) for each in traces) for line in lines}
        scale = median(plain) / (sum(typical.values()) or 1) if plain else 1.0
        return {line: seconds * scale for line, seconds in typical.items()}


def matched(graphs: Iterable[GraphSamples], compilations: list[Compilation]) -> list[TimedGraph]:
    """Equal wrappers, as of equal blocks, take their places in order."""
    stages = [
        (c, c.stages[name]) for c in compilations for name in KERNEL_STAGES if name in c.stages
    ]
    found, taken = [], set[tuple[int, int]]()
    for samples in graphs:
        places = [
            (compilation, stage, offset)
            for compilation, stage in stages
            for offset in _offsets(samples.source, stage.text)
        ]
        free = [each for each in places if (id(each[1]), each[2]) not in taken]
        for compilation, stage, offset in (free or places)[:1]:
            taken.add((id(stage), offset))
            found.append(TimedGraph(samples, compilation, stage, offset))
    return found


def _offsets(source: str, text: str) -> Iterable[int]:
    source = source.rstrip("\n")
    at = text.find(source)
    if at < 0 and _outline(source) == _outline(text):
        yield 0
    while at >= 0:
        yield text.count("\n", 0, at)
        at = text.find(source, at + 1)


def _outline(text: str) -> list[str]:
    """Equal even where a stage has had a long string cut."""
    return [line.partition("'")[0] for line in text.rstrip("\n").split("\n")]
