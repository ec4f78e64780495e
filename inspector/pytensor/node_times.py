"""Tells the time of a PyTensor function's nodes by Op and by source line."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from inspector.analysis.profiles.summary import NO_LINE, slowest
from inspector.model import (
    Compilation,
    Location,
    Node,
    NodeKind,
    Outside,
    Overhead,
    Profile,
    Timing,
)
from inspector.pytensor.source_map import SourceMap

Key = TypeVar("Key")

# About how many additions each costs. An Op that is not listed counts as one.
_COSTS = {
    **dict.fromkeys(("DimShuffle", "Reshape", "SpecifyShape", "Shape", "Shape_i"), 0.01),
    **dict.fromkeys(("TensorFromScalar", "ScalarFromTensor", "Identity"), 0.01),
    **dict.fromkeys(("TrueDiv", "Reciprocal", "Sqrt", "IntDiv", "Mod"), 4),
    **dict.fromkeys(("Exp", "Exp2", "Expm1", "Log", "Log2", "Log10", "Log1p", "Sigmoid"), 15),
    **dict.fromkeys(("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Pow", "Softplus"), 25),
    **dict.fromkeys(("ArcSin", "ArcCos", "ArcTan", "ArcTan2", "ArcSinh", "ArcCosh", "ArcTanh"), 25),
    **dict.fromkeys(("Erf", "Erfc", "Erfcx", "Erfinv", "Erfcinv", "Log1mexp", "I0", "I1"), 25),
    **dict.fromkeys(("Gamma", "GammaLn", "Psi", "TriGamma", "PolyGamma", "J0", "J1"), 50),
    **dict.fromkeys(("GammaInc", "GammaIncC", "BetaInc", "Hyp2F1", "Iv", "Ive", "Jv", "Kve"), 300),
    **dict.fromkeys(("GammaIncInv", "GammaIncCInv", "BetaIncInv", "Owens_t"), 300),
}


def add_measured(
    profile: Profile, source_map: SourceMap, seconds: Sequence[float], call: float
) -> None:
    """`seconds` is for each node, and `call` for a whole call that was timed beside them."""
    whole, shown = profile.seconds or 0.0, next(iter(profile.compilations), "")
    scale = whole / max(sum(seconds), call)
    spent = {source_map.applies[index,].name: each * scale for index, each in enumerate(seconds)}
    shares = _Shares(source_map)
    profile.kernels = slowest(
        Timing(name, shares.main_line(name), each, compilation=shown, stage="rewritten")
        for name, each in spent.items()
    )
    profile.lines, profile.ops = shares.by_line(spent, shown), shares.by_op(spent)
    profile.outside_seconds = whole - sum(spent.values())
    profile.outside = [Outside(Overhead.FUNCTION, profile.outside_seconds)]


def add_eager(profile: Profile, source_map: SourceMap, seconds: Sequence[float]) -> None:
    """For a compiler that hides its kernels, the nodes are timed uncompiled."""
    scale = (profile.eager_seconds or 0.0) / (sum(seconds) or 1)
    spent = {source_map.applies[index,].name: each * scale for index, each in enumerate(seconds)}
    shares, shown = _Shares(source_map), next(iter(profile.compilations), "")
    profile.lines, profile.ops = (
        [replace(each, seconds=None, eager_seconds=each.seconds) for each in timings]
        for timings in (shares.by_line(spent, shown), shares.by_op(spent))
    )


def add_from_kernels(
    profile: Profile, source_map: SourceMap, compilations: Mapping[str, Compilation]
) -> None:
    """Shares each of inductor's kernels among the nodes that it computes."""
    shares, spent = _Shares(source_map), defaultdict[str, float](float)
    for kernel in profile.kernels:
        related = compilations[kernel.compilation].related(kernel.stage, kernel.name)
        nodes = [each for each in related.get("rewritten", ()) if each.kind == NodeKind.OP]
        for node, share in _by_cost([each for each in nodes if not shares.inside[each.name]]):
            spent[node.name] += (kernel.seconds or 0.0) * share
    profile.ops = shares.by_op(spent)


def _by_cost(nodes: Sequence[Node]) -> list[tuple[Node, float]]:
    total = sum(_COSTS.get(each.op, 1) for each in nodes)
    return [(each, _COSTS.get(each.op, 1) / total) for each in nodes]


class _Shares:
    """A fused node's time goes to the operations in it by their usual costs."""

    def __init__(self, source_map: SourceMap) -> None:
        self._nodes = {each.name: each for each in source_map.stages["rewritten"].nodes}
        written = source_map.stages.get("pytensor")
        self._written = {each.name: each for each in written.nodes} if written else {}
        #: The operations of each node's inner graph.
        self.inside: dict[str, list[Node]] = defaultdict(list)
        for node in self._nodes.values():
            if node.module and node.kind == NodeKind.OP:
                self.inside[node.module.rpartition(".")[2]].append(node)

    def _leaves(self, node: Node) -> list[Node]:
        return [leaf for each in self.inside[node.name] for leaf in self._leaves(each)] or [node]

    def _lines(self, name: str) -> dict[Location | None, float]:
        lines: dict[Location | None, float] = defaultdict(float)
        for leaf, share in _by_cost(self._leaves(self._nodes[name])):
            written = [self._written[origin] for _, origin in leaf.origins]
            placed = [each for each in written if each.location]
            sources = [each for each in placed if each.op == leaf.op] or placed or [leaf]
            for source, part in _by_cost(sources):
                lines[source.location] += share * part
        return lines

    def main_line(self, name: str) -> Location | None:
        lines = self._lines(name)
        return max(lines, key=lines.__getitem__)

    def by_line(self, spent: Mapping[str, float], compilation: str) -> list[Timing]:
        parts = (
            (at, s * share) for name, s in spent.items() for at, share in self._lines(name).items()
        )
        return slowest(
            Timing(str(at) if at else NO_LINE, at, seconds, compilation=compilation)
            for at, seconds in _totals(parts).items()
        )

    def by_op(self, spent: Mapping[str, float]) -> list[Timing]:
        parts = (
            (leaf.op, seconds * share)
            for name, seconds in spent.items()
            for leaf, share in _by_cost(self._leaves(self._nodes[name]))
        )
        return slowest(Timing(op, None, seconds) for op, seconds in _totals(parts).items())


def _totals(parts: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    totals: dict[Key, float] = defaultdict(float)
    for key, seconds in parts:
        totals[key] += seconds
    return totals
