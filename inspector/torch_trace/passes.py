"""What inductor's passes changed, as text while it compiles and as steps once someone looks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from inspector.model import NodeKind, Rewrite, RewriteKind, Stage
from inspector.model.statements import Graph, Statement, statements
from inspector.model.steps import routes
from inspector.torch_trace.parsers.graphs import parse_graph


@dataclass
class Pass:
    """A step that lacks the statements that it adds, which are still text."""

    step: Rewrite
    added: list[str] = field(default_factory=list)
    #: By the prefix of the names in its graph: a function that holds those statements.
    printed: dict[str, str] = field(default_factory=dict)
    #: In a joint graph: the node of `dynamo` behind each node, and the nodes of the gradients.
    origins: dict[str, str] = field(default_factory=dict)
    gradients: frozenset[str] = frozenset()


def rewrites(
    passes: Mapping[str, list[Pass]],
    stages: Mapping[str, Stage],
    readable: Callable[[str], str],
    bucket: int,
) -> Iterator[Rewrite]:
    """`readable` takes the user's data out of a text. `bucket` is 0, or one of DDP's."""
    suffix = f"@{bucket}" * bool(bucket)
    for end, start in routes(stages).items():
        if not passes.get(end) or (suffix and end == "aten"):
            continue
        graph, target = statements(stages[start]), statements(stages[end])
        for each in passes[end]:
            step = replace(each.step, stage=end, added=tuple(_added(each, readable)))
            step = step.with_names(lambda name: readable(name) + suffix)
            if step.kind == RewriteKind.AUTOGRAD:
                step = replace(step, added=tuple(_traced(step.added, each, graph, target)))
                graph = {}
            else:
                step = _located(step.summed_up(graph), graph, target)
            step.update(graph)
            yield step


def _added(change: Pass, readable: Callable[[str], str]) -> Iterator[Statement]:
    found = {}
    for prefix, text in change.printed.items():
        for each in statements(parse_graph("", readable(text))).values():
            found[prefix + each.name] = each.renamed(prefix.__add__)
    return (found[name] for name in map(readable, change.added) if name in found)


def _located(step: Rewrite, graph: Graph, target: Graph) -> Rewrite:
    """A new node is on the line of what it replaces, unless the next stage knows better."""
    added = []
    for each in step.added:
        known = graph.get(each.name) or target.get(each.name)
        location = (known and known.location) or step.location
        location = location if each.kind == NodeKind.OP else None
        added.append(replace(each, location=location, type=each.type or (known or each).type))
    return replace(step, added=tuple(added))


def _traced(
    joint: Iterable[Statement], change: Pass, dynamo: Graph, aten: Graph
) -> Iterator[Statement]:
    """Ties the statements of a joint graph to the user's calls, lines and names."""
    inputs = [name for name, each in dynamo.items() if each.kind == NodeKind.INPUT]
    primals = [name for name, each in aten.items() if each.kind == NodeKind.INPUT]
    paired = dict(zip(primals, inputs, strict=True)) if len(primals) == len(inputs) else {}
    origins = change.origins | paired
    for each in joint:
        if each.op == "aten.copy_.default" and len(each.inputs) == 2:
            # The copy that closes a mutation comes of no call, but of the value that it stores.
            origins[each.name] = origins.get(each.inputs[1], "")
        origin = origins.get(each.name, "")
        call = dynamo.get(origin) or replace(each, location=None)
        origin = "" if each.name in change.gradients else origin
        yield replace(each, origin=origin, location=call.location, label=call.label)
