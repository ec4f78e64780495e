"""Two runs compared: their versions and settings, and each function's graphs and costs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

from inspector.analysis.diff import Change, NodeChange, graph_changes
from inspector.analysis.findings.changes import FRESH
from inspector.analysis.profiles import profiles
from inspector.analysis.remedies.base import listed
from inspector.analysis.units import amount, counted, duration, precise
from inspector.model import Break, Cause, Compilation, Journal, Node, NodeKind, Outcome, Profile
from inspector.model.comparison import Comparison, Difference
from inspector.model.compilation import MATMUL_PRECISION
from inspector.model.values import show_setting
from inspector.torch_trace.parsers.guards import parse_state

_ORDER = ("version", "config", "functions", "graphs", "breaks", "recompiles", "kernels", "memory")
_FIRST_STAGES = ("rewritten", "traced", "exported", "dynamo")
_MOST_LISTED, _MOST_GRAPHS = 4, 3
#: Times and sizes that are nearer than this share count as equal.
_TIME_NOISE, _MEMORY_NOISE = 0.25, 0.05
#: `fresh` turns these off. The time of a compile says whether the disk cache served it.
_CACHE_SWITCHES = ("inductor.fx_graph_cache", "inductor.fx_graph_remote_cache")
#: The names under which guards hold a part of the matmul precision.
_FOLLOW_PRECISION = ("TF32 matmul", "cuda_matmul_precision")


@dataclass
class _Function:
    """What one run did for one compiled callable."""

    graphs: list[Compilation] = field(default_factory=list)
    built: list[Compilation] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    profile: Profile | None = None
    #: Whether it met graphs of an earlier run, or sizes that torch remembers from one.
    is_warm: bool = False

    @property
    def home(self) -> tuple[str, int] | None:
        at = next((each.location for each in self.graphs if each.location), None)
        return (PureWindowsPath(at.file).name, at.line) if at else None


def compare(first: Journal, second: Journal) -> Comparison:
    old, new = _functions(first), _functions(second)
    graphs = tuple(sum(len(each.built) for each in run.values()) for run in (old, new))
    totals = (graphs[0], graphs[1]), (len(first.breaks), len(second.breaks))
    pairs = _paired(old, new)
    if not pairs and (old or new):
        has = [_some(f"`{name}`" for name in run) or "none" for run in (old, new)]
        text = "They have no compiled function in common: "
        text += f"the first has {has[0]}, and the second {has[1]}."
        return Comparison([Difference("functions", text)], *totals)
    found = [*_versions(first, second), *_settings([(old[a], new[b]) for a, b in pairs.items()])]
    for run, matched, which in ((old, pairs, "first"), (new, pairs.values(), "second")):
        for name in (name for name in run if name not in matched):
            found.append(Difference("functions", f"Only the {which} run has `{name}`.", name))
    sees_hits = "log" not in (first.origin, second.origin)
    times: list[Difference] = []
    warm: list[Difference] = []
    spare_graphs = spare_breaks = 0
    for was, name in pairs.items():
        before, after = old[was], new[name]
        told = [*_graphs(before, after), *_breaks(before, after), *_memory(before, after)]
        told += [*_recompiles(before, after, sees_hits), *_outcomes(before, after, sees_hits)]
        if before.is_warm or after.is_warm:
            warm.append(Difference("warm", _began_warm(name, before, after), name))
            spare_graphs += _from_warm_up(before, after, len(after.built) - len(before.built))
            spare_breaks += _from_warm_up(before, after, len(after.breaks) - len(before.breaks))
        found += (Difference(kind, f"`{name}` {words}.", name) for kind, words in told)
        timed = [*_compile_time(before, after, has_changed=bool(told)), *_call_time(before, after)]
        times += (Difference("time", f"`{name}` {words}.", name) for words in timed)
    # A short report shows the first of each kind, so the functions that grew most come first.
    growth = {name: _size(new[name]) - _size(old[was]) for was, name in pairs.items()}
    found.sort(key=lambda each: (_ORDER.index(each.kind), -growth.get(each.function, 0)))
    return Comparison(found, *totals, times, warm, (spare_graphs, spare_breaks))


def _size(function: _Function) -> int:
    return len(function.built) + len(function.breaks)


def _began_warm(name: str, before: _Function, after: _Function) -> str:
    runs = "the first run" if before.is_warm else "the second run"
    runs = "both runs" if before.is_warm and after.is_warm else runs
    return (
        f"`{name}` started with warm caches in {runs}, so not all of its compiles can be "
        f"compared. {FRESH}"
    )


def _from_warm_up(before: _Function, after: _Function, growth: int) -> int:
    """The growth of a count, if the run that has less was warm. Otherwise it is real, and 0."""
    return growth if (before if growth > 0 else after).is_warm else 0


def _functions(journal: Journal) -> dict[str, _Function]:
    """The graphs after a break go with the callable that they are part of."""
    found: dict[str, _Function] = defaultdict(_Function)
    owners: dict[Compilation, str] = {}
    for run in journal.calls.runs:
        found[run.call.function].outcomes[run.call.outcome] += run.count
        found[run.call.function].causes += run.call.causes
        for each in run.call.compilations:
            owners.setdefault(each, run.call.function)
    for each in journal.compilations:
        function, is_earlier = found[owners.get(each, each.function)], journal.is_earlier(each)
        function.is_warm |= is_earlier
        if not is_earlier:
            function.built.append(each)
        if not is_earlier or each in owners:  # An earlier graph may only have been missed.
            function.graphs.append(each)
    for name, function in found.items():
        function.is_warm |= any(spared.function == name for spared in journal.spared)
    for site in journal.breaks:
        found[site.function].breaks.append(site)
    for profile in profiles(journal):
        found[profile.function].profile = profile
    return dict(found)


def _paired(old: dict[str, _Function], new: dict[str, _Function]) -> dict[str, str]:
    """By name; failing that, by place, since a log may not know a method's class."""
    pairs = {name: name for name in old if name in new}
    homes = {each.home: name for name, each in new.items() if name not in pairs and each.home}
    for name, each in old.items():
        other = homes.get(each.home) if name not in pairs and each.home else None
        if other and other.rpartition(".")[2] == name.rpartition(".")[2]:
            pairs[name] = homes.pop(each.home or ("", 0))
    return pairs


def _versions(first: Journal, second: Journal) -> Iterator[Difference]:
    for key, name in (
        ("torch", "Torch"),
        ("pytensor", "PyTensor"),
        ("world_size", "The world size"),
    ):
        before, after = (each.environment.get(key) for each in (first, second))
        if before and after and before != after:
            yield Difference("version", f"{name} went from {before} to {after}.")


def _settings(pairs: list[tuple[_Function, _Function]]) -> Iterator[Difference]:
    """A setting that is known for only one of the runs is passed over."""
    sentences: dict[str, None] = {}
    for before, after in pairs:
        old, new = _values_by_setting(before), _values_by_setting(after)
        changed = [name for name in old if name in new and old[name].keys() != new[name].keys()]
        for name in changed:
            if name not in _FOLLOW_PRECISION or MATMUL_PRECISION not in changed:
                was, now = (_some(f"`{value}`" for value in run[name]) for run in (old, new))
                subject = name if name.startswith("cuDNN") else name[0].upper() + name[1:]
                sentences[f"{subject} went from {was} to {now}."] = None
    return (Difference("config", sentence) for sentence in sentences)


def _values_by_setting(function: _Function) -> dict[str, dict[str, None]]:
    """The values that each setting had for the function's graphs, in order."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for graph in function.graphs:
        known = {"the backend": graph.backend, "the device": graph.device} | graph.settings
        for guard in graph.guards:
            if guard.name == "settings":
                state = parse_state(guard.raw)
                known |= {name: show_setting(value) for (_, name), value in state.items()}
        known |= {f"`{k}`": v for k, v in graph.config.items() if k not in _CACHE_SWITCHES}
        for name, value in known.items():
            if value:
                found[name][value] = None
    return found


def _counterparts(before: _Function, after: _Function) -> list[tuple[Compilation, Compilation]]:
    if not (before.is_warm or after.is_warm):
        # Once the counts differ, a graph's counterpart may be anywhere, so only the first has one.
        is_aligned = len(before.graphs) == len(after.graphs)
        return list(zip(before.graphs, after.graphs, strict=False))[: None if is_aligned else 1]
    # A warm run may go straight to the symbolic graph, which is no counterpart of a static one.
    old, new = (_by_role(each.graphs) for each in (before, after))
    return [(old[role], new[role]) for role in old if role in new]


def _by_role(graphs: list[Compilation]) -> dict[object, Compilation]:
    """The first graph of each frame with each set of symbolic sizes."""
    found: dict[object, Compilation] = {}
    for graph in graphs:
        line = graph.location.line if graph.location else 0
        found.setdefault((line, frozenset(graph.symbols.values())), graph)
    return found


def _graphs(before: _Function, after: _Function) -> Iterator[tuple[str, str]]:
    growth = len(after.built) - len(before.built)
    if growth != _from_warm_up(before, after, growth):
        now = counted(len(after.built), "graph")
        yield "graphs", f"compiles {now} instead of {len(before.built)}"
    pairs = _counterparts(before, after)
    told = [
        (kind, f"{words} in graph {new.id}" if len(after.graphs) > 1 else words)
        for old, new in pairs
        for kind, words in (*_nodes(old, new), *_kernels(old, new))
    ]
    for kind in ("graphs", "kernels"):
        alike = [each for each in told if each[0] == kind]
        yield from alike[: 2 * _MOST_GRAPHS]
        if rest := alike[2 * _MOST_GRAPHS :]:
            yield kind, f"has {counted(len(rest), 'more difference')} in its {kind}"


def _nodes(old: Compilation, new: Compilation) -> Iterator[tuple[str, str]]:
    if bool(old.error) != bool(new.error):
        yield "graphs", "fails to compile" if new.error else "no longer fails to compile"
    name = next((n for n in _FIRST_STAGES if n in old.stages and n in new.stages), None)
    if name is None:
        return
    rows = graph_changes(old.stages[name], new.stages[name])
    retyped = [
        f"`{now.label or now.name}` as `{now.type}` instead of `{was.type}`"
        for was, now in ((row.before, row.after) for row in rows if row.change == Change.RETYPED)
        if was and now and now.kind == NodeKind.INPUT
    ]
    if retyped:
        yield "graphs", f"takes {_some(retyped)}"
    verbs = {Change.ADDED: "gains", Change.REMOVED: "loses"}
    verbs |= {} if retyped else {Change.CHANGED: "has other arguments for"}
    clauses = [f"{verb} {ops}" for change, verb in verbs.items() if (ops := _ops(rows, change))]
    if clauses:
        yield "graphs", listed(clauses)


def _ops(rows: list[NodeChange], change: Change) -> str:
    nodes = (row.after or row.before for row in rows if row.change == change)
    places = Counter(
        f"`{node.op}`" + (f" ({node.location})" if node.location else "")
        for node in nodes
        if node and node.kind == NodeKind.OP
    )
    return _some(f"{count} × " * (count > 1) + place for place, count in places.items())


def _kernels(old: Compilation, new: Compilation) -> Iterator[tuple[str, str]]:
    for name, noun in (("kernels", "kernel"), ("backward_kernels", "backward kernel")):
        if name in old.stages and name in new.stages:
            before, after = (Counter(map(_work, _launches(each, name))) for each in (old, new))
            if before.total() != after.total():
                yield (
                    "kernels",
                    f"launches {counted(after.total(), noun)} instead of {before.total()}",
                )
            elif before != after:
                now, was = (_some(each) for each in (after - before, before - after))
                yield "kernels", f"launches {now} instead of {was}"


def _launches(compilation: Compilation, stage: str) -> list[Node]:
    return [each for each in compilation.stages[stage].nodes if each.kind == NodeKind.OP]


def _work(kernel: Node) -> str:
    """Its name, without the number that depends on the kernels before it."""
    return f"`{kernel.op.rstrip('0123456789').rstrip('_')}`"


def _breaks(before: _Function, after: _Function) -> Iterator[tuple[str, str]]:
    for ours, theirs, verb in ((after, before, "has a new"), (before, after, "no longer has the")):
        unmatched = list(theirs.breaks)
        for site in ours.breaks:
            if same := next((each for each in unmatched if _is_same(site, each)), None):
                unmatched.remove(same)
            elif not theirs.is_warm:  # Only tracing shows a break.
                at = site.location
                code = f" (`{at.code}`)" if at and at.code else ""
                yield "breaks", f"{verb} graph break" + (f" at {at}{code}" if at else "")


def _is_same(one: Break, other: Break) -> bool:
    """By the text of the line, since an edit above it changes the number."""
    a, b = one.origin, other.origin
    if a is None or b is None:
        return one.kind == other.kind
    return a.code == b.code if a.code and b.code else a.line == b.line


def _recompiles(before: _Function, after: _Function, sees_hits: bool) -> Iterator[tuple[str, str]]:
    # In a warm run, a first compile can count as a recompile, and a recompile as a hit.
    if before.is_warm or after.is_warm:
        growth = len(after.built) - len(before.built)
        if growth == _from_warm_up(before, after, growth):
            return
    was, now = before.outcomes[Outcome.RECOMPILE], after.outcomes[Outcome.RECOMPILE]
    known = {(each.kind, each.name) for each in before.causes}
    fresh = _some(str(each) for each in after.causes if (each.kind, each.name) not in known)
    if was != now:
        why = f", because {fresh}" if fresh and now > was else ""
        yield "recompiles", f"recompiles {counted(now, 'time')} instead of {was}{why}"
    elif fresh and sees_hits:
        yield "recompiles", f"recompiles for another reason: {fresh}"


def _outcomes(before: _Function, after: _Function, sees_hits: bool) -> Iterator[tuple[str, str]]:
    for outcome, verb in ((Outcome.EAGER, "runs eagerly"), (Outcome.ERROR, "raises")):
        was, now = before.outcomes[outcome], after.outcomes[outcome]
        if sees_hits and bool(was) != bool(now):
            yield "recompiles", f"{verb} in {counted(now, 'call')} instead of {was}"


def _memory(before: _Function, after: _Function) -> Iterator[tuple[str, str]]:
    was, now = (each.profile.peak_bytes if each.profile else None for each in (before, after))
    if was and now and _are_apart(was, now, _MEMORY_NOISE):
        yield "memory", f"has a peak memory of {amount(now)} instead of {amount(was)}"


def _compile_time(before: _Function, after: _Function, has_changed: bool) -> Iterator[str]:
    was, now = (sum(graph.seconds for graph in each.built) for each in (before, after))
    slower, faster = (before, after) if was > now else (after, before)
    is_warm_up = faster.is_warm or (slower.is_warm and not has_changed)
    if is_warm_up or not _are_apart(was, now, _TIME_NOISE) or abs(now - was) <= 0.1:
        return
    words = f"compiles in {duration(now)} instead of {duration(was)}"
    hits = [sum(graph.disk_cache == "hit" for graph in each.built) for each in (before, after)]
    if hits[0] != hits[1]:
        words += f", with {counted(hits[1], 'hit')} of the disk cache instead of {hits[0]}"
    starts = [any(graph.starts_up for graph in each.built) for each in (slower, faster)]
    if starts != [True, False]:
        yield words
    elif has_changed or hits[0] != hits[1]:
        yield f"{words}; the longer time includes torch's start-up"


def _call_time(before: _Function, after: _Function) -> Iterator[str]:
    was_call, now_call = (
        each.profile.seconds if each.profile else None for each in (before, after)
    )
    if was_call and now_call and _are_apart(was_call, now_call, _TIME_NOISE):
        yield f"takes {precise(now_call)} per call instead of {precise(was_call)}"


def _are_apart(one: float, other: float, noise: float) -> bool:
    return max(one, other) > min(one, other) * (1 + noise)


def _some(items: Iterable[str]) -> str:
    every = list(dict.fromkeys(items))
    rest = len(every) - _MOST_LISTED
    return listed(every[:_MOST_LISTED] + [f"{rest} more"] * (rest > 0))
