"""All that PyTensor's side of a function adds to a compilation, as plain data."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from inspector.compat.pytensor import numba_composite
from inspector.model import Compilation, Node, NodeKind, Rewrite, Stage
from inspector.model.compilation import Detail
from inspector.observe import excerpts, hub, sources
from inspector.pytensor import composites, generated, history
from inspector.pytensor.graph_to_stage import ApplyNode, GraphStage
from inspector.pytensor.graphs import Graph, Names

#: The index of an Apply node in its graph's order, then its index in each inner graph.
Path = tuple[int, ...]
Frame = tuple[str, int]

_UNSEEN = (
    "The graph as written and its rewrites were not seen. To keep them, build the function "
    "with `mode=inspector.mode()`, or inside the recording."
)


@dataclass(frozen=True, slots=True)
class Mark:
    """`failed` or `fallback`, and why."""

    kind: str
    note: str


@dataclass
class SourceMap:
    """The stages `pytensor`, `rewritten` and `funcified`, and how generated code maps to them."""

    stages: dict[str, Stage] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    #: The nodes of `rewritten`.
    applies: dict[Path, Node] = field(default_factory=dict)
    #: The nodes of `funcified`: by line of generated code, by variable name, and by parameter.
    lines: dict[Frame, Node] = field(default_factory=dict)
    variables: dict[str, Node] = field(default_factory=dict)
    inputs: list[Node] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    #: The constants of one element that are not shown. JAX turns them into literals.
    withheld: set[Any] = field(default_factory=set)

    def at(self, stack: Iterable[Frame]) -> list[Node]:
        """The nodes of `funcified` that a stack passes through, outermost first."""
        found = (self.lines.get((file, line)) for file, line in stack)
        return list({node.name: node for node in found if node}.values())

    def path(self, funcified: Node) -> Path:
        name = funcified.origins[0][1]
        return next(path for path, node in self.applies.items() if node.name == name)

    def add_to(self, compilation: Compilation, marks: Mapping[Path, Mark]) -> None:
        nodes = (node for stage in self.stages.values() for node in stage.nodes)
        files = {node.location.file for node in nodes if node.location}
        compilation.sources.update(sources.read(files))
        for file in self.files & compilation.sources.keys():
            compilation.sources[file] = list(map(_without_comment, compilation.sources[file]))
        compilation._add_step(self._fill)
        self.mark(compilation, marks)

    def mark(self, compilation: Compilation, marks: Mapping[Path, Mark]) -> None:
        if marks:
            now = dict(marks)
            hub.defer(compilation, "Marking nodes", lambda detail: self._mark(detail.stages, now))

    def marked(self, marks: Mapping[Path, Mark]) -> dict[str, Stage]:
        """Copies of the stages with these nodes marked, to be shown on their own."""
        detail = Detail()
        self._fill(detail)
        self._mark(detail.stages, marks)
        for stage in detail.stages.values():
            stage.sources = excerpts.of_stage(stage)
        return detail.stages

    def _fill(self, detail: Detail) -> None:
        for name, stage in self.stages.items():
            detail.stages[name] = replace(stage, nodes=[replace(node) for node in stage.nodes])
        detail.rewrites = list(self.rewrites)

    def _mark(self, stages: dict[str, Stage], marks: Mapping[Path, Mark]) -> None:
        wanted: dict[tuple[str, str], Mark] = {}
        for path, mark in marks.items():
            for depth in range(1, len(path) + 1):
                node = self.applies[path[:depth]]
                wanted["rewritten", node.name] = mark
                written = [self.stages[stage].node(name) for stage, name in node.origins]
                for source in [each for each in written if each.op == node.op] or written:
                    wanted["pytensor", source.name] = mark
        for name in self.stages.keys() & stages.keys():
            for node in stages[name].nodes:
                key = node.origins[0] if name in ("funcified", "c") else (name, node.name)
                if key in wanted:
                    node.mark, node.note = wanted[key].kind, wanted[key].note


def map_source(
    fgraph: Any,
    function: Any = None,
    labels: Sequence[str] | None = None,
    inner: bool = True,
    more: Callable[[SourceMap, list[ApplyNode]], None] | None = None,
) -> SourceMap:
    """Reads a rewritten graph, and the function generated from it if there is one.

    With `inner`, the functions generated from inner graphs are read too. Without it, only those
    that Numba has for a `Composite` are. `more` is shown the graph's nodes before they are let go.
    """
    past = history.of(fgraph)
    graph_stage = GraphStage("rewritten", Graph.of(fgraph), labels, past.numbers if past else None)
    source_map = SourceMap(withheld=graph_stage.withheld)
    if past:
        past.link(graph_stage)
        source_map.stages["pytensor"] = past.graph_stage.stage
        source_map.rewrites = past.differences.steps(graph_stage)
    else:
        graph_stage.stage.note = _UNSEEN
    source_map.stages["rewritten"] = graph_stage.stage
    _number(graph_stage.converted, (), source_map.applies)
    if function is not None:
        source_map.stages["funcified"] = _Funcified(source_map, graph_stage, inner).read(function)
    if more is not None:
        more(source_map, graph_stage.converted)
    return source_map


def _without_comment(line: str) -> str:
    """PyTensor's comments in generated code print the values of constants."""
    return re.sub(r"^(\s*#).*", r"\1", line)


def _number(converted: list[ApplyNode], above: Path, applies: dict[Path, Node]) -> None:
    for index, each in enumerate(converted):
        applies[(*above, index)] = each.node
        _number(each.inner, (*above, index), applies)


class _Funcified:
    """Mirrors each node of `rewritten` that generated code has a name for."""

    def __init__(self, source_map: SourceMap, graph_stage: GraphStage, inner: bool) -> None:
        self.source_map, self.reads_inner = source_map, inner
        self.graph_stage = graph_stage
        self.names = Names()
        self.text: list[str] = []
        self.mirrors: dict[str, Node] = {}

    def read(self, function: Any) -> Stage:
        listing = generated.Listing.of(function)
        for node, parameter in zip(self.graph_stage.inputs, listing.parameters, strict=True):
            mirror = self.source_map.variables[parameter] = self._mirror(node, parameter, 1, 1)
            self.source_map.inputs.append(mirror)
        self._function(function, listing, self.graph_stage.converted, outermost=True)
        last = listing.source.count("\n") + 1
        self._mirror(self.graph_stage.output, "output", last, last)
        names = {name: mirror.name for name, mirror in self.mirrors.items()}
        nodes = [
            self.mirrors[each.name] for each in self.graph_stage.stage.nodes if each.name in names
        ]
        for node in nodes:
            node.inputs = tuple(names[name] for name in node.inputs if name in names)
        return Stage("funcified", "\n".join(self.text).rstrip() + "\n", nodes)

    def _function(
        self, function: Any, listing: generated.Listing, converted: list[ApplyNode], outermost: bool
    ) -> None:
        offset = len(self.text)
        self.text += [*map(_without_comment, listing.source.split("\n")), "", ""]
        self.source_map.files.add(listing.file)
        previous = 1
        for statement, each in zip(listing.statements, converted, strict=True):
            line = offset + statement.line
            named = [*zip(statement.arguments, each.operands, strict=True)]
            for name, operand in named:
                if operand.kind == NodeKind.CONSTANT and operand.name not in self.mirrors:
                    self.source_map.variables[name] = self._mirror(operand, name, line, line)
                    self.mirrors[operand.name].spans = ()
            mirror = self._mirror(each.node, statement.targets[0], offset + previous + 1, line)
            previous = statement.line
            if self.text[line - 2].endswith("#"):
                self.text[line - 2] += f" {each.call}"
            self.source_map.lines[listing.file, statement.line] = mirror
            if outermost:
                self.source_map.variables.update(dict.fromkeys(statement.targets, mirror))
            callee = function.__globals__.get(statement.callee)
            for inner, holder in self._inner_functions(callee, each):
                inner_listing = generated.Listing.of(inner)
                arities = [len(one.arguments) for one in inner_listing.statements]
                if arities == [len(one.operands) for one in holder.inner]:
                    self._function(inner, inner_listing, holder.inner, outermost=False)
                    break

    def _inner_functions(self, callee: object, each: ApplyNode) -> Iterator[tuple[Any, ApplyNode]]:
        """The functions that may have been generated from an inner graph, and the graph's node."""
        if each.inner and self.reads_inner:
            yield from ((inner, each) for inner in generated.inside(callee))
        elif composite := composites.only_one(each):
            found = filter(generated.is_generated, [numba_composite(callee)])
            yield from ((inner, composite) for inner in found)

    def _mirror(self, node: Node, name: str, first: int, last: int) -> Node:
        self.mirrors[node.name] = replace(
            node,
            name=self.names.take(name),
            spans=((first, last),),
            origins=(("rewritten", node.name),),
        )
        return self.mirrors[node.name]


def told(node: Node) -> str:
    """A node in a sentence: `IfElse` at In[3] line 4."""
    return f"`{node.op}` at {node.location}" if node.location else f"`{node.op}`"
