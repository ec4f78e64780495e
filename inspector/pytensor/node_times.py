"""Tells the time of a PyTensor function's nodes by Op and by source line."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from operator import or_
from typing import TypeVar

from inspector.analysis.profiles.summary import NO_LINE, slowest, with_more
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
from inspector.pytensor.source_map import Path, SourceMap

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
#: Ops that cost more than this are seldom rewritten, so they tell one node's past from another's.
_COSTLY = 4
#: What a fused node's other Ops get at least, where those that were timed alone fill its time.
_LEAST_REST = 0.02


@dataclass
class Inside:
    """What was found of the Ops in fused nodes."""

    #: The seconds that each costly one takes in a call.
    seconds: dict[Path, float] = field(default_factory=dict)
    #: How many elements each one works on.
    elements: dict[Path, int] = field(default_factory=dict)


def add_measured(
    profile: Profile, source_map: SourceMap, seconds: Sequence[float], call: float, inside: Inside
) -> None:
    """`seconds` is for each node, and `call` for a whole call that was timed beside them."""
    whole, shown = profile.seconds or 0.0, next(iter(profile.compilations), "")
    scale = whole / max(sum(seconds), call)
    spent = {source_map.applies[index,].name: each * scale for index, each in enumerate(seconds)}
    shares = _Shares(source_map, inside, seconds)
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
    profile.ops = [replace(each, estimated=1.0) for each in shares.by_op(spent)]


def _by_cost(nodes: Sequence[Node]) -> list[tuple[Node, float]]:
    total = sum(_COSTS.get(each.op, 1) for each in nodes)
    return [(each, _COSTS.get(each.op, 1) / total) for each in nodes]


class _Shares:
    """A fused node's time goes to the operations in it: as timed alone, or by their usual costs."""

    def __init__(
        self, source_map: SourceMap, found: Inside | None = None, seconds: Sequence[float] = ()
    ) -> None:
        """`seconds` is for each node, as it was timed beside what was `found` inside them."""
        self._nodes = {each.name: each for each in source_map.stages["rewritten"].nodes}
        written = source_map.stages.get("pytensor")
        self._written = {each.name: each for each in written.nodes} if written else {}
        #: The operations of each node's inner graph.
        self.inside: dict[str, list[Node]] = defaultdict(list)
        for node in self._nodes.values():
            if node.module and node.kind == NodeKind.OP:
                self.inside[node.module.rpartition(".")[2]].append(node)
        found, applies = found or Inside(), source_map.applies
        self._elements = {applies[path].name: count for path, count in found.elements.items()}
        #: By node, the share of the fused node around it that it took when it was timed alone.
        self._timed = {
            applies[path].name: each / (seconds[path[0]] or 1)
            for path, each in found.seconds.items()
        }
        bits: dict[str, int] = {}
        self._pasts, self._written_pasts = _pasts(self._nodes, bits), _pasts(self._written, bits)
        self._lines = cache(self._find_lines)

    def _leaves(self, node: Node) -> list[Node]:
        return [leaf for each in self.inside[node.name] for leaf in self._leaves(each)] or [node]

    def _units(self, node: Node) -> list[Node]:
        """The leaves, but an inner graph that was only looked at from outside counts as one."""
        inner = [] if node.name in self._elements else self.inside[node.name]
        return [unit for each in inner for unit in self._units(each)] or [node]

    def _parts(self, name: str) -> list[tuple[Node, float]]:
        """Each operation in a node, with its share of the node's time."""
        units = self._units(self._nodes[name])
        timed = {each.name: self._timed[each.name] for each in units if each.name in self._timed}
        guessed = {
            each.name: self._elements.get(each.name, 1)
            * sum(_COSTS.get(leaf.op, 1) for leaf in self._leaves(each))
            for each in units
            if each.name not in timed
        }
        rest = max(1 - sum(timed.values()), _LEAST_REST) / (sum(guessed.values()) or 1)
        weights = timed | {unit: cost * rest for unit, cost in guessed.items()}
        total = sum(weights.values())
        return [
            (leaf, share * (weights[unit.name] / total if total else 1 / len(units)))
            for unit in units
            for leaf, share in _by_cost(self._leaves(unit))
        ]

    def _sources(self, leaf: Node) -> list[Node]:
        """An Op in a fused node has all that went into the node as its origins.

        Of those with its own Op, it is taken to be the one that was computed from the same things.
        """
        written = [self._written[origin] for _, origin in leaf.origins]
        placed = [each for each in written if each.location]
        alike = [each for each in placed if each.op == leaf.op]
        if not leaf.module:
            return alike or placed or [leaf]
        past = self._pasts[leaf.name]
        apart = {n.name: (self._written_pasts[n.name] ^ past).bit_count() for n in alike or placed}
        least = min(apart.values(), default=0)
        return [self._written[name] for name in apart if apart[name] == least] or [leaf]

    def _find_lines(self, name: str) -> dict[Location | None, float]:
        lines: dict[Location | None, float] = defaultdict(float)
        for leaf, share in self._parts(name):
            for source, part in _by_cost(self._sources(leaf)):
                lines[source.location] += share * part
        return lines

    def _ops(self, name: str) -> dict[str, float]:
        ops: dict[str, float] = defaultdict(float)
        for leaf, share in self._parts(name):
            ops[leaf.op] += share
        return ops

    def main_line(self, name: str) -> Location | None:
        lines = self._lines(name)
        return max(lines, key=lines.__getitem__)

    def by_line(self, spent: Mapping[str, float], compilation: str) -> list[Timing]:
        return slowest(
            replace(each, name=str(at) if at else NO_LINE, location=at, compilation=compilation)
            for at, each in _shared(spent, self._lines).items()
        )

    def by_op(self, spent: Mapping[str, float]) -> list[Timing]:
        return slowest(replace(each, name=op) for op, each in _shared(spent, self._ops).items())


def _pasts(nodes: Mapping[str, Node], bits: dict[str, int]) -> dict[str, int]:
    """By node, the inputs, constants and costly Ops behind it, as one of `bits` for each."""
    pasts: dict[str, int] = {}
    for node in nodes.values():
        is_telling = node.kind != NodeKind.OP or _COSTS.get(node.op, 1) > _COSTLY
        mark = node.op if node.kind == NodeKind.OP else node.label
        own = bits.setdefault(mark, 1 << len(bits)) if is_telling else 0
        pasts[node.name] = reduce(or_, (pasts.get(name, 0) for name in node.inputs), own)
    return pasts


def _shared(
    spent: Mapping[str, float], shares_of: Callable[[str], Mapping[Key, float]]
) -> dict[Key, Timing]:
    """The time of each line or Op, as a timing that is still to be named."""
    totals: dict[Key, Timing] = {}
    for name, seconds in spent.items():
        shares = shares_of(name)
        for key, share in shares.items():
            known = totals.get(key, Timing(""))
            totals[key] = with_more(known, seconds * share, is_estimate=len(shares) > 1)
    return totals
