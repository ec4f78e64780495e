"""A PyTensor graph as a `Stage`.

The text has one line for each node. PyTensor's own printer repeats shared subgraphs, which
takes megabytes for a graph of a thousand nodes.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant

from inspector.model import Location, Node, NodeKind, Stage
from inspector.pytensor import graphs
from inspector.pytensor.graphs import Apply, Graph, Variable


@dataclass
class ApplyNode:
    """An Apply node, the `Node` that stands for it, and the nodes of its inner graph."""

    apply: Apply
    node: Node
    #: The `Node` behind each of the Apply's inputs.
    operands: list[Node]
    inner: list["ApplyNode"] = field(default_factory=list)
    #: The Op with its options.
    call: str = ""


# A variable's node, and how the text refers to the variable.
_Scope = dict[Variable, tuple[Node, str]]


def input_labels(inputs: Sequence[Variable]) -> list[str]:
    """What the user calls each input. Those without a name go by their position."""
    return [str(each.name or f"input {index}") for index, each in enumerate(inputs)]


class GraphStage:
    """A stage, and which part of the graph each of its nodes stands for."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        labels: Sequence[str] | None = None,
        numbers: Set[Any] | None = None,
    ) -> None:
        #: The constants whose values may be shown: the scalars of the graph as it was written.
        self.numbers = graphs.written_numbers(graph) if numbers is None else numbers
        self.withheld: set[Any] = set()
        self._names = graphs.Names()
        self._nodes: list[Node] = []
        self._lines: list[str] = []
        scope: _Scope = {}
        labels = input_labels(graph.inputs) if labels is None else labels
        self.inputs = [
            self._input(variable, label, scope, "")
            for variable, label in zip(graph.inputs, labels, strict=True)
        ]
        self.converted = [self._apply(node, scope, "", None) for node in graph.nodes]
        results = [self._operand(variable, scope, "") for variable in graph.outputs]
        self.output = Node(
            self._names.take("output"),
            NodeKind.OUTPUT,
            "output",
            tuple(dict.fromkeys(node.name for node, _ in results)),
        )
        self._write(self.output, "return " + ", ".join(text for _, text in results))
        self.stage = Stage(name, "\n".join(self._lines) + "\n", self._nodes)

    def _input(self, variable: Variable, label: str, scope: _Scope, module: str) -> Node:
        shared = isinstance(variable, SharedVariable)
        node = Node(
            self._names.take(label),
            NodeKind.INPUT,
            "shared" if shared else "input",
            type=graphs.type_text(variable),
            module=module,
            location=graphs.written_at(variable),
            label=label,
            mark="parameter" if shared else "",
        )
        scope[variable] = node, node.name
        self._write(node, f"{node.name} = {node.op}()")
        return node

    def _operand(self, variable: Variable, scope: _Scope, module: str) -> tuple[Node, str]:
        if variable in scope:
            return scope[variable]
        if not isinstance(variable, Constant):
            self._input(variable, variable.name or "free", scope, module)
            return scope[variable]
        value = graphs.constant_text(variable, self.numbers)
        if getattr(variable.data, "size", 0) == 1 and value == graphs.type_text(variable):
            self.withheld.add(variable.data.item())
        node = Node(
            self._names.take(variable.name or "constant"),
            NodeKind.CONSTANT,
            "constant",
            type=graphs.type_text(variable),
            module=module,
            label=variable.name or value,
        )
        scope[variable] = node, node.name
        self._write(node, f"{node.name} = {value}")
        return scope[variable]

    def _apply(
        self, apply: Apply, scope: _Scope, module: str, around: Location | None
    ) -> ApplyNode:
        operands = [self._operand(variable, scope, module) for variable in apply.inputs]
        op, options = graphs.op_name(apply), graphs.op_options(apply)
        label = next((each.name for each in apply.outputs if each.name), "")
        label = label or graphs.model_variable(apply.outputs[0])
        inner = graphs.inner_graph(apply)
        wanted = options if inner and options.isidentifier() else graphs.snake_case(op)
        node = Node(
            self._names.take(wanted),
            NodeKind.OP,
            op,
            type=", ".join(map(graphs.type_text, apply.outputs)),
            module=module,
            location=graphs.node_written_at(apply) or around,
            label=label,
            arguments=options,
        )
        converted = ApplyNode(apply, node, [operand for operand, _ in operands])
        results = self._open(converted, inner, operands) if inner else []
        node.inputs = tuple(dict.fromkeys(each.name for each in converted.operands + results))
        for index, variable in enumerate(apply.outputs):
            scope[variable] = node, node.name + (f"[{index}]" if len(apply.outputs) > 1 else "")
        call = converted.call = f"{op}{{{options}}}" if options else op
        self._write(node, f"{node.name} = {call}({', '.join(text for _, text in operands)})")
        return converted

    def _open(
        self, converted: ApplyNode, inner: Graph, operands: list[tuple[Node, str]]
    ) -> list[Node]:
        """Draws an inner graph as a module, and returns the nodes of its results."""
        outer = converted.node
        module = f"{outer.module}.{outer.name}" if outer.module else outer.name
        self._lines.append(f"{_indent(outer.module)}# inside {outer.name}:")
        scope: _Scope = {}
        # A loop's first operand is its number of steps. Scan's others do not pair up.
        passed = operands[1:] if outer.op == "ScalarLoop" else operands
        if len(passed) == len(inner.inputs) and outer.op != "Scan":
            scope.update(zip(inner.inputs, passed, strict=True))
        else:
            for index, variable in enumerate(inner.inputs):
                self._input(variable, variable.name or f"i{index}", scope, module)
        converted.inner = [self._apply(node, scope, module, outer.location) for node in inner.nodes]
        return [self._operand(variable, scope, module)[0] for variable in inner.outputs]

    def _write(self, node: Node, code: str) -> None:
        remark = f"  # {node.type}" if node.type else ""
        self._lines.append(_indent(node.module) + " ".join(code.splitlines()) + remark)
        node.spans = ((len(self._lines), len(self._lines)),)
        self._nodes.append(node)


def _indent(module: str) -> str:
    return "    " * (module.count(".") + 1) if module else ""
