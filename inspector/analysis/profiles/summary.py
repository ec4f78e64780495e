"""Works out a function's profile from the samples of its graphs and the times of its calls."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean, median

from inspector.analysis.profiles.costs import Costs
from inspector.analysis.profiles.graphs import TimedGraph
from inspector.model import (
    Allocation,
    Compilation,
    Location,
    Node,
    NodeKind,
    Outside,
    Overhead,
    Profile,
    Timing,
)
from inspector.model.calls import Run
from inspector.model.profiles import GraphSamples, Limits, MemorySamples

NO_LINE = "no source line"
_MEMORY_POINTS = 120


class Summary:
    def __init__(
        self,
        runs: dict[int, tuple[Run, float]],
        graphs: list[TimedGraph],
        limits: Callable[[str], Limits | None],
    ) -> None:
        """`runs` holds the calls that compiled nothing, each with its typical seconds."""
        self._limits, calls = limits, sum(run.count for run, _ in runs.values())
        self._runs = [(run.call, run.count / calls, seconds) for run, seconds in runs.values()]
        #: The share of the calls that ran each compilation.
        self._used: Counter[Compilation] = Counter()
        for call, share, _ in self._runs:
            self._used.update(dict.fromkeys(call.compilations, share))
        self._graphs = [each for each in graphs if each.compilation in self._used]
        self._lines: dict[object, Timing] = {}
        self._modules: dict[str, Timing] = {}

    def profile(self, memory: list[MemorySamples]) -> Profile:
        first, timed = self._runs[0][0], [each for each in self._graphs if each.by_line]
        profile = Profile(first.function, rank=first.rank, compilations=[c.id for c in self._used])
        profile.compile_seconds = sum(each.seconds for each in self._used)
        profile.backward = any(each.is_backward for each in timed)
        has_kernels = {each.compilation for each in timed if _launched(each)}
        in_graphs = sum(self._per_call(g) * sum(g.by_line.values()) for g in timed)
        after = sum(self._per_call(g) * sum(g.by_line.values()) for g in timed if _is_after(g))
        on_host = sum(share * seconds for _, share, seconds in self._runs) + after
        is_queued = any(call.is_launch_time for call, _, _ in self._runs)
        if is_queued:
            # The host runs ahead of the device, so the slower of the two sets the pace.
            on_device = in_graphs + self._waiting(lambda each: each.gaps)
            profile.seconds, scale = max(on_device, on_host - after) if in_graphs else None, 1.0
        else:
            # What was seen outside the graphs must not vanish in the noise of a long call.
            seen = self._waiting(lambda each: each.leads) + self._waiting(lambda each: each.gaps)
            room = on_host - seen if seen < on_host else on_host
            profile.seconds, scale = on_host, min(room / (in_graphs or 1e-12), 1.0)
        profile.note = self._note(has_kernels, is_queued)
        if has_kernels and profile.seconds:
            kernels = [k for graph in timed for k in self._kernels(graph, scale)]
            profile.kernels, profile.lines = slowest(kernels), slowest(self._lines.values())
            profile.modules = slowest(self._modules.values())
            in_kernels = sum(each.seconds or 0 for each in kernels)
            rest = max(profile.seconds - in_graphs * scale, 0.0)
            profile.outside = self._outside(in_graphs * scale - in_kernels, rest, has_kernels)
            profile.outside_seconds = sum(each.seconds for each in profile.outside)
        self._add_memory(profile, memory)
        return profile

    def _per_call(self, graph: TimedGraph) -> float:
        """How often it runs in an average call. A backward graph goes by its forward's calls."""
        own = (g.samples.calls for g in self._graphs if g.compilation is graph.compilation)
        return self._used[graph.compilation] * graph.samples.runs / max([1, *own])

    def _waiting(self, before: Callable[[GraphSamples], Iterable[float]]) -> float:
        inside = (each for each in self._graphs if not _is_after(each))
        return sum(self._per_call(each) * _typical(before(each.samples)) for each in inside)

    def _note(self, has_kernels: set[Compilation], is_queued: bool) -> str:
        notes = []
        untimed = [each for each in self._used if each not in has_kernels]
        if any(each.is_native for each in untimed):
            notes.append("Its nodes were not timed. `inspector.profile` times them.")
        if backends := {each.backend for each in untimed if not each.is_native}:
            notes += [
                "Its kernels are launched from C++, or by a CUDA graph, and so were not timed."
                if backend == "inductor"
                else (
                    f"The backend `{backend}` has no kernels to time: only inductor's kernels can "
                    "be timed."
                )
                for backend in sorted(backends)
            ]
        if not self._used:
            notes.append("It ran no compiled graph, so there are no kernels.")
        if any(_varies(each.samples.seconds) for each in self._graphs):
            notes.append(
                "Its time varies widely, with sizes or with load, so the shares are rough."
            )
        if is_queued:
            notes.append("Kernel times were measured on the device.")
        return " ".join(notes)

    def _outside(self, wrapper: float, rest: float, timed: set[Compilation]) -> list[Outside]:
        others = (s * seconds for c, s, seconds in self._runs if timed.isdisjoint(c.compilations))
        untimed = min(sum(others), rest)
        between = min(self._waiting(lambda each: each.gaps), rest - untimed)
        if any(each.ends_at or each.split_at for each in self._used):
            # Code that a break leaves eager may also follow the last graph, or precede the first.
            starts_compiled = any(not (each.split_at or each.continues) for each in self._used)
            guards = self._waiting(lambda each: each.leads) * starts_compiled
            between = max(rest - untimed - guards, between)
        parts = {
            Overhead.GUARDS: rest - untimed - between,
            Overhead.WRAPPER: wrapper,
            Overhead.BETWEEN: between,
            Overhead.UNTIMED: untimed,
        }
        return [Outside(kind, seconds) for kind, seconds in parts.items() if seconds > 0]

    def _kernels(self, graph: TimedGraph, scale: float) -> Iterable[Timing]:
        costs, times, shown = graph.costs, self._per_call(graph), graph.compilation.id
        for line, launch in graph.launches.items():
            if not (once := graph.by_line.get(line, 0.0) * scale):
                continue
            moved, flops = costs.bytes(launch), costs.flops(launch)
            kernel = Timing(
                launch.name,
                launch.location,
                once * times,
                bytes=moved and round(moved * times),
                flops=flops and round(flops * times),
                compilation=shown,
                stage=graph.stage.name,
            )
            shares = [(costs.nodes[n], share) for n, share in costs.weights(launch).items()]
            shares = [(_placed(node, launch), share) for node, share in shares] or [(launch, 1.0)]
            self._charge(shares, kernel)
            heaviest = max(shares, key=lambda pair: pair[1])[0]
            kernel = replace(kernel, location=heaviest.location, layer=heaviest.layer)
            yield _against(kernel, self._limits(graph.samples.device), moved, flops, once)

    def _charge(self, shares: list[tuple[Node, float]], kernel: Timing) -> None:
        """Gives each line and each module its nodes' shares of a kernel."""
        lines = {row_of(node) for node, _ in shares}
        modules = {node.module for node, _ in shares}
        for node, share in shares:
            at, shown = node.location, kernel.compilation
            line = self._lines.get(row_of(node)) or new_line(at, node.layer, shown)
            self._lines[row_of(node)] = _plus(line, kernel, share, len(lines) > 1)
            if name := node.module:
                module = self._modules.get(name) or Timing(name, at, compilation=shown)
                self._modules[name] = _plus(module, kernel, share, len(modules) > 1)

    def _add_memory(self, profile: Profile, memory: list[MemorySamples]) -> None:
        own = {each.samples: each for each in self._graphs}
        seen = [each for each in memory if not each.graphs.isdisjoint(own)]
        if worst := max(seen, key=lambda each: max(each.totals), default=None):
            if any(map(_launched, self._graphs)):
                profile.peak_bytes, profile.memory = max(worst.totals), thinned(worst.totals)
            held = (
                (own[g].launches.get(line), size) for g, line, size in worst.at_peak if g in own
            )
            profile.at_peak = _by_line(held)
        sizes = {name: size for each in own for name, size in each.sizes.items()}
        most_used = {each.id.rpartition("/")[0]: each for each, _ in self._used.most_common()[::-1]}
        profile.saved_for_backward = _by_line(
            p for c in most_used.values() for p in _saved(c, sizes)
        )


def row_of(placed: Node | Timing) -> object:
    """What tells one of a profile's lines from the others."""
    at = placed.location
    return placed.layer or (at and (at.file, at.line))


def new_line(at: Location | None, layer: str, compilation: str) -> Timing:
    return Timing(layer or (str(at) if at else NO_LINE), at, compilation=compilation, layer=layer)


def _placed(node: Node, launch: Node) -> Node:
    return node if node.location else replace(node, location=launch.location, layer=launch.layer)


def slowest(timings: Iterable[Timing]) -> list[Timing]:
    return sorted(timings, key=lambda each: (-(each.seconds or 0), -(each.eager_seconds or 0)))


def thinned(totals: list[int]) -> list[int]:
    """Few enough points to draw. Each is the highest of those that it stands for."""
    step = -(-len(totals) // _MEMORY_POINTS)
    return [max(totals[start : start + step]) for start in range(0, len(totals), step)]


def _launched(graph: TimedGraph) -> bool:
    return not graph.by_line.keys().isdisjoint(graph.launches)


def _is_after(graph: TimedGraph) -> bool:
    """Whether it runs once the call has returned, as a backward graph mostly does."""
    return graph.samples.inside * 2 < graph.samples.runs


def _varies(seconds: Iterable[float]) -> bool:
    times = sorted(seconds)
    return len(times) >= 8 and times[-1 - len(times) // 4] > 3 * times[len(times) // 4]


def _typical(waits: Iterable[float]) -> float:
    # The first one holds a compile. A zero is a run that had the other kind of wait.
    later = list(waits)[1:] or [0.0]
    return fmean(map(bool, later)) * median([each for each in later if each] or [0.0])


def with_more(total: Timing, seconds: float, is_estimate: bool) -> Timing:
    """Adds seconds, and keeps count of how many of them are estimated."""
    whole = (total.seconds or 0.0) + seconds
    estimated = (total.seconds or 0.0) * total.estimated + (seconds if is_estimate else 0.0)
    return replace(total, seconds=whole, estimated=min(estimated / whole, 1.0) if whole else 0.0)


def _plus(total: Timing, kernel: Timing, share: float, is_estimate: bool) -> Timing:
    def added(own: int | None, more: int | None) -> int | None:
        return own if more is None else (own or 0) + round(more * share)

    return replace(
        with_more(total, (kernel.seconds or 0.0) * share, is_estimate),
        bytes=added(total.bytes, kernel.bytes),
        flops=added(total.flops, kernel.flops),
    )


def _against(
    kernel: Timing, limits: Limits | None, moved: int | None, flops: int | None, seconds: float
) -> Timing:
    if limits is None or not moved:
        return kernel
    rates = limits.bytes_by_size
    rate = rates[min((size for size in rates if size >= moved), default=max(rates))]
    least, limit = max((moved / rate, "memory"), ((flops or 0) / limits.flops, "compute"))
    return replace(kernel, of_limit=min(least / seconds, 1.0), limit=limit)


def _saved(compilation: Compilation, sizes: dict[str, int]) -> Iterable[tuple[Node, int]]:
    """The values that the forward graph makes and the backward graph reads."""
    stages = compilation.stages
    if not {"aten", "backward"} <= stages.keys():
        return []
    costs = Costs(stages["aten"], sizes)
    read = (
        name for n in stages["backward"].nodes if n.kind == NodeKind.INPUT for _, name in n.origins
    )
    bases = {base.name: base for name in read for base in [costs.base(costs.nodes[name])]}
    return [(n, costs.size(n) or 0) for n in bases.values() if n.kind == NodeKind.OP]


def _by_line(buffers: Iterable[tuple[Node | None, int]]) -> list[Allocation]:
    rows: dict[object, Allocation] = {}
    for node, size in buffers:
        if size:
            row = row_of(node) if node else None
            at, layer = (node.location, node.layer) if node else (None, "")
            known = rows.get(row) or Allocation(at, 0, 0, layer)
            rows[row] = replace(known, bytes=known.bytes + size, count=known.count + 1)
    return sorted(rows.values(), key=lambda each: -each.bytes)
