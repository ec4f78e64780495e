"""What each of PyTensor's rewrites changes in a graph, as steps that can be applied again."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from pytensor.graph.basic import Constant

from inspector.model import Location, NodeKind, Rewrite, RewriteKind
from inspector.model.statements import HOLE, PRIME, Statement, fused_note, statements
from inspector.pytensor import graphs
from inspector.pytensor.graph_to_stage import GraphStage
from inspector.pytensor.graphs import Apply, Variable


@dataclass
class _Change:
    """One input of one node was replaced."""

    reader: Apply
    old: Variable
    new: Variable
    rewrite: Rewrite
    #: By name. None is a statement that has gone.
    statements: dict[str, Statement | None]


class Differences:
    def __init__(self, written: GraphStage, inputs: list[Variable], numbers: Set[Any]) -> None:
        self._written, self._numbers = written, numbers
        self._names = graphs.Names()
        for node in written.stage.nodes:
            self._names.take(node.name)
        self._named: dict[Any, str] = {each.apply: each.node.name for each in written.converted}
        self._named |= {v: node.name for v, node in zip(inputs, written.inputs, strict=True)}
        self._changes: list[_Change] = []
        self._steps: list[Rewrite] = []
        #: Whether each node is in the graph, for those that came or went since the last change.
        self._present: dict[Apply, bool] = {}

    def moved(self, node: Apply, is_present: bool) -> None:
        self._present[node] = is_present

    def changed(
        self,
        fgraph: Any,
        change: tuple[Apply, Variable, Variable],
        rewrite: Rewrite,
        locate: Callable[[Apply], Location | None],
    ) -> None:
        reader, found = change[0], dict[str, Statement | None]()
        for node, is_present in self._present.items():
            found[self._name(node)] = self._statement(node, locate(node)) if is_present else None
        if reader in fgraph.apply_nodes:
            found[self._name(reader)] = self._statement(reader, locate(reader))
        else:
            code, inputs = self._operands(fgraph.outputs)
            name = self._written.output.name
            found[name] = Statement(name, NodeKind.OUTPUT, "output", f"return {code}", inputs)
        self._changes.append(_Change(*change, rewrite, found))
        self._present = {}

    def reverted(self, reader: Apply, old: Variable, new: Variable) -> None:
        """PyTensor takes back the newest change first."""
        if self._changes:
            last = self._changes[-1]
            if last.reader is reader and last.old is new and last.new is old:
                self._changes.pop()
        self._present = {}

    def close(self, fgraph: Any) -> None:
        """Turns the changes into steps, and lets go of the nodes that were thrown away."""
        graph = statements(self._written.stage)
        for step in self._steps:
            step.update(graph)
        for _, group in groupby(self._changes, key=lambda each: id(each.rewrite)):
            changes = list(group)
            touched = {name: s for each in changes for name, s in each.statements.items()}
            before = {name: graph[name] for name in touched if name in graph}
            after = {name: each for name, each in touched.items() if each}
            step = changes[0].rewrite.between(before, after)
            step.update(graph)
            self._steps += [step] * step.has_difference
        self._changes = []
        alive = fgraph.apply_nodes | set(fgraph.inputs)
        self._named = {key: name for key, name in self._named.items() if key in alive}

    def steps(self, rewritten: GraphStage) -> list[Rewrite]:
        """With a last one, which gives each node its name in the stage `rewritten`."""
        names = {name: name + PRIME for name in self._named.values()}
        kept = (each for each in rewritten.converted if each.apply in self._named)
        names |= {self._named[each.apply]: each.node.name for each in kept}
        ends = ([*each.inputs, each.output] for each in (self._written, rewritten))
        names |= {old.name: new.name for old, new in zip(*ends, strict=True)}
        return [*self._steps, Rewrite("naming", kind=RewriteKind.NAMING, renamed=names)]

    def _name(self, node: Apply) -> str:
        if node not in self._named:
            self._named[node] = self._names.take(graphs.snake_case(graphs.op_name(node)))
        return self._named[node]

    def _operands(self, variables: Iterable[Variable]) -> tuple[str, tuple[str, ...]]:
        texts, inputs = [], []
        for each in variables:
            if isinstance(each, Constant):
                texts.append(str(each.name or graphs.constant_text(each, self._numbers)))
            elif (node := each.owner) is None:
                texts.append(HOLE)
                inputs.append(self._named.get(each, ""))
            else:
                texts.append(HOLE + f"[{each.index}]" * (len(node.outputs) > 1))
                inputs.append(self._name(node))
        return ", ".join(texts), tuple(inputs)

    def _statement(self, node: Apply, location: Location | None) -> Statement:
        op, options = graphs.op_name(node), graphs.op_options(node)
        operands, inputs = self._operands(node.inputs)
        call = f"{op}{{{options}}}" if options else op
        found = Statement(self._name(node), NodeKind.OP, op, f"{call}({operands})", inputs)
        inner = graphs.inner_graph(node) if op == "Composite" else None
        notes = [
            *["in place"] * bool(node.op.destroy_map),
            *map(graphs.op_name, inner.nodes if inner else ()),
        ]
        types = ", ".join(map(graphs.type_text, node.outputs))
        return replace(found, type=types, note=fused_note(notes), location=location)
