"""The share of a call's time that each node and each source line of a compilation has."""

from collections import defaultdict

from inspector.analysis.profiles.costs import Costs
from inspector.analysis.profiles.graphs import KERNEL_STAGES
from inspector.model import Compilation, Profile


class Heat:
    def __init__(self, compilation: Compilation, profiles: list[Profile]) -> None:
        #: Seconds, by stage and node, and by file and line.
        self.nodes: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.lines: dict[tuple[str, int], float] = {}
        #: The keys of both whose seconds are estimated shares of fused kernels.
        self.estimated: set[tuple[str, object]] = set()
        self.whole = 0.0
        profile = next((each for each in profiles if compilation.id in each.compilations), None)
        if profile is None or not profile.seconds:
            return
        self.whole, stages = profile.seconds, compilation.stages
        for line in profile.lines:
            if line.location and line.seconds:
                at = line.location.file, line.location.line
                self.lines[at] = self.lines.get(at, 0.0) + line.seconds
                if line.is_estimate:
                    self.estimated.add(at)
        for kernel in profile.kernels:
            if kernel.compilation == compilation.id:
                self.nodes[kernel.stage][kernel.name] = kernel.seconds or 0.0
        # Each stage hands its time to the one that it was made from.
        for name, stage in reversed(stages.items()):
            graph = stages.get(name.replace("kernels", "inductor"))
            costs = (
                Costs(graph, defaultdict(lambda: 2)) if graph and name in KERNEL_STAGES else None
            )
            for node in stage.nodes if name in self.nodes else ():
                weights = costs.weights(node) if costs and node.kernel else {}
                for earlier, origin in node.origins:
                    share = weights.get(origin, 0.0) if weights else 1 / len(node.origins)
                    self.nodes[earlier][origin] += self.nodes[name].get(node.name, 0.0) * share
                    if share < 1 or (name, node.name) in self.estimated:
                        self.estimated.add((earlier, origin))

    def share(self, seconds: float) -> float:
        return round(seconds / (self.whole or 1), 4)


def percent(share: float) -> str:
    return "<1%" if 0 < share <= 0.005 else f"{share:.0%}"
