"""The steps that lead from one stage to the next: those that were seen, and those that follow.

AOTAutograd traces all calls in one go, and inductor schedules all kernels at once. Their steps
are worked out from the links between the two stages, a call or a kernel at a time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from inspector.model.graph import NodeKind, Stage
from inspector.model.records import Mutation
from inspector.model.rewrites import Rewrite, RewriteKind, placements
from inspector.model.statements import PRIME, Graph, Statement, renaming, short_op, statements

#: For each stage that steps lead to, the stage that they start from.
STARTS = {
    "rewritten": "pytensor",
    "aten": "dynamo",
    "inductor": "aten",
    "kernels": "inductor",
    "backward_inductor": "backward",
    "backward_kernels": "backward_inductor",
}
#: By node, the names of the user's tensors that it writes.
_Targets = dict[str, tuple[str, ...]]


def routes(stages: Mapping[str, Stage]) -> dict[str, str]:
    """The part of `STARTS` that both graphs are there for."""
    known = {name for name, stage in stages.items() if stage.nodes}
    first = next((name for name in ("traced", "exported") if name in known), "dynamo")
    return {
        end: start for end, start in (STARTS | {"aten": first}).items() if {start, end} <= known
    }


def steps_to(
    end: Stage, stages: Mapping[str, Stage], seen: Iterable[Rewrite], writes: Sequence[Mutation]
) -> list[Rewrite]:
    graph, target = statements(stages[routes(stages)[end.name]]), statements(end)
    origins = {node.name: [name for _, name in node.origins] for node in end.nodes}
    if end.name.endswith("kernels"):
        return list(_kernels(graph, target, origins, end.name, _in_place(stages, writes)))
    steps: list[Rewrite] = []
    heirs: dict[str, str] = {}
    for step in (each for each in seen if each.stage == end.name):
        if step.kind == RewriteKind.AUTOGRAD:
            joint = {each.name: each for each in step.added}
            traced = {name: heirs.get(each.origin, each.origin) for name, each in joint.items()}
            steps += _calls(graph, joint, traced, writes, RewriteKind.AUTOGRAD)
            graph = joint
        else:
            steps.append(step)
            graph = step.apply(graph)
            heirs |= {name: step.added[-1].name for name in step.removed if step.added}
    is_joint = any(each.kind == RewriteKind.AUTOGRAD for each in steps)
    if end.name == "aten" and not is_joint:
        traced = {name: heirs.get(of[0], of[0]) for name, of in origins.items() if of}
        return [*steps, *_calls(graph, target, traced, writes, RewriteKind.UNSEEN)]
    kind = RewriteKind.PARTITION if is_joint else RewriteKind.UNSEEN
    rest = Rewrite(str(kind), kind=kind, stage=end.name).between(graph, target)
    if end.name != "rewritten":
        rest = replace(rest, placed=placements(graph, target))
    elif not any(each.has_difference for each in steps):
        return steps  # An earlier release kept no differences.
    return [*steps, rest.summed_up(graph)] if rest.changes else steps


@dataclass
class _Replacement:
    step: Rewrite
    old: list[str]
    new: list[str]


def _calls(
    graph: Graph,
    target: Graph,
    origins: Mapping[str, str],
    writes: Sequence[Mutation],
    rest: RewriteKind,
) -> Iterator[Rewrite]:
    """A step for each call. `rest` is the kind of the step that adds what comes of none."""
    products: dict[str, list[str]] = defaultdict(list)
    for name, origin in origins.items():
        products[origin] += [name] * (target[name].kind == NodeKind.OP)
    written = _targets(writes)
    replacements = []
    for name, call in graph.items():
        if call.kind == NodeKind.OP:
            # Taking one result out of several is no operation of its own.
            count = sum(target[each].op != "getitem" for each in products[name])
            kind = RewriteKind.DECOMPOSITION if count > 1 else RewriteKind.TRANSLATION
            kind = kind if products[name] else RewriteKind.ELIMINATION
            kind = RewriteKind.FUNCTIONALIZATION if name in written else kind
            step = Rewrite(short_op(call.op), kind=kind, stage="aten")
            step = replace(step, written=written.get(name, ()))
            replacements.append(_Replacement(step, [name], products[name]))
    return _replaced(graph, target, origins, replacements, Rewrite("", kind=rest, stage="aten"))


def _targets(writes: Iterable[Mutation]) -> _Targets:
    found: _Targets = {}
    for each in writes:
        found[each.node] = tuple(dict.fromkeys([*found.get(each.node, ()), each.target]))
    return found


def _in_place(stages: Mapping[str, Stage], writes: Sequence[Mutation]) -> _Targets:
    """By node of `inductor`, the user's tensors that its call writes with no copy left."""
    targets = _targets(each for each in writes if each.copied is False)
    for name in ("aten", "inductor"):
        nodes = stages[name].nodes if name in stages else []
        targets = {n.name: targets[of] for n in nodes for _, of in n.origins if of in targets}
    return targets


def _writes_input(writer: Statement, graph: Graph, kernel: list[str]) -> bool:
    op, operands = short_op(writer.op), [graph[name] for name in writer.inputs if name in graph]
    if not writer.op.startswith(("aten.", "prims.")):
        return "." in writer.op and any(each.kind == NodeKind.INPUT for each in operands)
    # A copy of what another kernel has stored is a copy still.
    is_direct = op != "copy_" or all(each.name in kernel for each in operands[1:])
    return op.endswith("_") and is_direct and any(e.kind == NodeKind.INPUT for e in operands[:1])


def _kernels(
    graph: Graph,
    target: Graph,
    origins: Mapping[str, list[str]],
    stage: str,
    in_place: _Targets,
) -> Iterator[Rewrite]:
    replacements = []
    for name, kernel in target.items():
        if kernel.kind == NodeKind.OP:
            members = [each for each in origins[name] if each in graph]
            writers = (each for each in members if _writes_input(graph[each], graph, members))
            # Of the tensors that one call writes, an operation writes only those that it takes.
            taken = ((each, graph.get(name)) for each in writers for name in graph[each].inputs)
            found = (n.label for each, n in taken if n and n.label in in_place.get(each, ()))
            written = tuple(dict.fromkeys(found)) if stage == "kernels" else ()
            kind = RewriteKind.IN_PLACE if written else RewriteKind.KERNEL
            step = Rewrite(kernel.op, kind=kind, stage=stage, written=written)
            replacements.append(_Replacement(step, members, [name]))
    first = {name: of[0] for name, of in origins.items() if of}
    rest = Rewrite("", kind=RewriteKind.NAMING, stage=stage)
    return _replaced(graph, target, first, replacements, rest)


def _replaced(
    start: Graph,
    target: Graph,
    origins: Mapping[str, str],
    replacements: list[_Replacement],
    rest: Rewrite,
) -> Iterator[Rewrite]:
    """Turns one graph into another a part at a time, through graphs that hold nodes of both."""
    names = {name: name + PRIME for name in start if name in target}
    for name, origin in origins.items():
        if origin in start and start[origin].kind == target[name].kind == NodeKind.INPUT:
            names[origin] = name
    opening = replace(rest, kind=RewriteKind.NAMING, renamed=names)
    yield opening
    graph, own = opening.apply(start), renaming(names)
    readers, places = readers_of(graph), {name: index for index, name in enumerate(graph)}
    # A cheap node may be computed again in several kernels, and goes with the last.
    last = {own(name): index for index, each in enumerate(replacements) for name in each.old}
    waiting = {name for each in replacements for name in each.new}
    for index, each in enumerate(replacements):
        added = _with_helpers(each.new, target, graph, waiting)
        removed = {own(name): graph[own(name)] for name in each.old if last[own(name)] == index}
        pending = [name for old in removed.values() for name in old.inputs]
        while pending:
            # A view is part of no kernel, and goes with its last reader.
            name = pending.pop()
            is_loose = not (name in last or name in target or name in removed)
            if name in graph and is_loose and readers[name] & graph.keys() <= removed.keys():
                removed[name] = graph[name]
                pending += graph[name].inputs
        removed = {name: removed[name] for name in sorted(removed, key=places.__getitem__)}
        after = dict(added)
        for name, old in removed.items():
            heir = _heir(old, list(added.values()), removed)
            for reader in (readers[name] & graph.keys()) - removed.keys():
                was = after.get(reader, graph[reader])
                after[reader] = was.renamed(renaming({name: heir}))
                readers[heir].add(reader)
        before = {name: graph[name] for name in after if name in graph} | removed
        step = each.step.between(before, after).summed_up(graph)
        step.update(graph)
        yield step
    step = replace(rest, name=str(rest.kind)).between(graph, target)
    if not any(each.kind == NodeKind.OP for each in step.added) and rest.kind == RewriteKind.UNSEEN:
        step = replace(step, kind=RewriteKind.NAMING)
    yield replace(step, placed=placements(step.apply(graph), target)).summed_up(graph)


def readers_of(graph: Graph) -> defaultdict[str, set[str]]:
    readers = defaultdict(set)
    for each in graph.values():
        for name in each.inputs:
            readers[name].add(each.name)
    return readers


def _with_helpers(names: list[str], target: Graph, graph: Graph, waiting: set[str]) -> Graph:
    """These statements, and what they read that comes of no other step, such as a size."""
    found, pending = set(names), list(names)
    while pending:
        for name in target[pending.pop()].inputs:
            if name in target and not (name in found or name in graph or name in waiting):
                found.add(name)
                pending.append(name)
    order = names if len(found) == len(names) else [name for name in target if name in found]
    return {name: target[name] for name in order}


def _heir(old: Statement, new: list[Statement], removed: Graph) -> str:
    """What the readers of a statement read once it is gone."""
    results = [each for each in new if each.kind == NodeKind.OP and short_op(each.op) != "copy_"]
    alike = [each for each in results if each.type == old.type]
    passed = [name for name in old.inputs if name not in removed]
    return (alike or results)[-1].name if results else next(iter(passed), "")
