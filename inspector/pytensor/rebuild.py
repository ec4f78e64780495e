"""Building the graph of a function again, in another mode and apart from the user's state."""

from collections.abc import Callable
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.replace import clone_replace
from pytensor.scalar import Composite
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType

from inspector.pytensor import history
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Apply, Graph, Variable


def _scaled(factor: Variable, array: Variable) -> Variable:
    """With a factor of 0, BLAS is given memory that may hold NaN."""
    return pt.switch(pt.eq(factor, 0), 0, factor * array)


# The Ops that the C backend's rewrites put in for BLAS, which the others do not all convert.
_PRODUCTS: dict[str, Callable[..., Variable]] = {
    "Gemv": lambda y, alpha, a, x, beta: _scaled(beta, y) + alpha * pt.dot(a, x),
    "Gemm": lambda z, alpha, a, b, beta: _scaled(beta, z) + alpha * pt.dot(a, b),
    "Ger": lambda a, alpha, x, y: a + alpha * pt.outer(x, y),
    "Dot22": pt.dot,
    "Dot22Scalar": lambda a, b, alpha: alpha * pt.dot(a, b),
}


def build(graph: Graph, mode: Any) -> Function:
    """Shared variables become plain inputs, and updates plain outputs."""
    inputs = [each.type() for each in graph.inputs]
    outputs = clone_replace(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)))
    destroyed = _destroyed(graph)
    specs = [
        pytensor.In(new, mutable=old in destroyed or isinstance(old.type, RandomType))
        for old, new in zip(graph.inputs, inputs, strict=True)
    ]
    # An OpFromGraph links its inner graph with the default mode.
    with pytensor.config.change_flags(mode=mode):
        return pytensor.function(
            specs, outputs, mode=mode, on_unused_input="ignore", accept_inplace=True
        )


def _destroyed(graph: Graph) -> set[Variable]:
    """The variables that nodes write into, themselves or through a view."""
    found: set[Variable] = set()
    for node in reversed(graph.nodes):
        found.update(node.inputs[i] for each in node.op.destroy_map.values() for i in each)
        for output, viewed in node.op.view_map.items():
            found.update(node.inputs[i] for i in viewed if node.outputs[output] in found)
    return found


def for_any_backend(fn: Function) -> Graph:
    """The graph as written. Failing that, the rewritten one with its fusions undone."""
    if past := history.of(fn.maker.fgraph):
        return past.written
    graph = Graph.of(fn.maker.fgraph)
    return Graph.between(graph.inputs, _unfused(graph, graph.inputs))


def _unfused(graph: Graph, inputs: list[Variable], of_scalars: bool = False) -> list[Variable]:
    """`of_scalars` is for the graph inside a `Composite`, which is applied to whole tensors."""
    values = dict(zip(graph.inputs, inputs, strict=True))

    def value(variable: Variable) -> Variable:
        if of_scalars and isinstance(variable, Constant):
            return pt.constant(variable.data, dtype=variable.dtype)
        return values.get(variable, variable)

    for node in graph.nodes:
        operands = list(map(value, node.inputs))
        op = Elemwise(node.op) if of_scalars else node.op
        values.update(zip(node.outputs, _applied(op, node, operands), strict=True))
    return list(map(value, graph.outputs))


def _applied(op: Any, node: Apply, operands: list[Variable]) -> list[Variable]:
    if isinstance(op, OpFromGraph):
        return _unfused(Graph.of(op.fgraph), operands)
    if product := _PRODUCTS.get(type(op).__name__.removeprefix("C")):
        return [product(*operands).astype(node.outputs[0].dtype)]
    if not isinstance(op, Elemwise):
        return list(op.make_node(*operands).outputs)
    if not isinstance(op.scalar_op, Composite):
        return list(Elemwise(op.scalar_op)(*operands, return_list=True))
    results = _unfused(Graph.of(op.scalar_op.fgraph), operands, of_scalars=True)
    # Each result of a fused node has the shape of all its operands together.
    return [
        each
        if each.broadcastable == getattr(old, "broadcastable", each.broadcastable)
        else pt.broadcast_arrays(each, *operands)[0]
        for each, old in zip(results, node.outputs, strict=True)
    ]
