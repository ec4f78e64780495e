"""Tells which Op inside a fused node was which node, by the expression that each computes."""

from collections.abc import Hashable, Mapping, Set
from typing import Any

from pytensor.graph.basic import Constant

from inspector.pytensor import graphs
from inspector.pytensor.graphs import Apply, Variable

_DEEPEST, _WIDEST = 4, 4

#: For each input of an inner graph, the variable outside that it stands for.
Scope = Mapping[Variable, tuple[Variable, "Scope"]]


def is_fused(node: Apply) -> bool:
    return graphs.op_name(node) in ("Composite", "FusedElemwise")


def inside(node: Apply, scope: Scope) -> Scope:
    inner = graphs.inner_graph(node)
    pairs = zip(inner.inputs if inner else (), node.inputs, strict=False)
    return {parameter: (operand, scope) for parameter, operand in pairs}


def expressions(node: Apply, scope: Scope, numbers: Set[Any]) -> list[Hashable]:
    """The top of what it computes, from the deepest down to its Op alone. Fusing changes none."""
    return [_expression(node, scope, numbers, depth) for depth in range(_DEEPEST, -1, -1)]


def _expression(node: Apply, scope: Scope, numbers: Set[Any], depth: int) -> Hashable:
    read = node.inputs[:_WIDEST] if depth else ()
    return graphs.op_name(node), *(_operand(each, scope, numbers, depth - 1) for each in read)


def _operand(variable: Variable, scope: Scope, numbers: Set[Any], depth: int) -> Hashable:
    if variable in scope:
        return _operand(*scope[variable], numbers, depth)
    if isinstance(variable, Constant):
        return graphs.constant_text(variable, numbers)
    if (node := variable.owner) is None:
        return id(variable)
    if is_fused(node) and (inner := graphs.inner_graph(node)):
        return _operand(inner.outputs[variable.index], inside(node, scope), numbers, depth)
    return _expression(node, scope, numbers, depth)
