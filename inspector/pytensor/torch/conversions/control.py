"""Branches, assertions, inner graphs and batching."""

from typing import Any

import torch
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph

from inspector.compat.pytensor import check_batch_broadcast, core_node
from inspector.compat.torch.private import check_size
from inspector.pytensor.graphs import Apply
from inspector.pytensor.torch.conversions.base import (
    ALL,
    REST,
    Functor,
    Linking,
    conversion_of,
    converts,
    equal_sizes,
    results,
)
from inspector.pytensor.torch.conversions.operators import required


@converts("IfElse", accepts=slice(1))
def if_else(op: Any, node: Apply, linking: Linking) -> Functor:
    count = op.n_outs

    def choose(condition: Any, *values: Any) -> Any:
        pairs = [(values[n], values[count + n]) for n in range(count)]
        if isinstance(condition, torch.Tensor) and all(a.shape == b.shape for a, b in pairs):
            return results([torch.where(condition.bool(), a, b) for a, b in pairs])
        # The Op promises results of its own, which the caller may write into.
        return results([each.clone() for each in (values[:count] if condition else values[count:])])

    return choose


@converts("CheckAndRaise", accepts=REST)
def check_and_raise(op: Any, node: Apply, linking: Linking) -> Functor:
    error, message = op.exc_type, op.msg

    def checked(value: Any, *conditions: Any) -> Any:
        for each in conditions:
            if isinstance(each, torch.Tensor):
                value = required(value, each.bool(), error, message)
            elif not each:
                raise error(message)
        return value

    return checked


@converts("OpFromGraph", accepts=ALL)
def op_from_graph(op: Any, node: Apply, linking: Linking) -> Functor:
    inner = linking.inner(op.fgraph, list(map(linking.is_number, node.inputs)))
    return lambda *operands: results(inner(*operands))


@converts("Blockwise")
def blockwise(op: Any, node: Apply, linking: Linking) -> Functor:
    rank, core, explain = op.batch_ndim(node), _core(op, node), check_batch_broadcast.get()
    places = [n for n, each in enumerate(core.inputs) if not isinstance(each, Constant)]
    graph = FunctionGraph([core.inputs[n] for n in places], core.outputs, clone=False)
    function, conversion = linking.inner(graph, rewrite=False), conversion_of(core.op)
    is_batched = bool(conversion and conversion.is_batched)
    varies = [is_batched or not all(node.inputs[n].type.broadcastable[:rank]) for n in places]
    for _ in range(rank if any(varies) and not is_batched else 0):
        function = torch.vmap(function, tuple(0 if each else None for each in varies))
    pairs = equal_sizes(node, rank)

    def over_batches(*operands: Any) -> Any:
        if not torch.compiler.is_compiling():
            explain(op, node, operands)
        for axis, one, other in pairs:
            check_size(operands[one].shape[axis] == operands[other].shape[axis])
        batch = torch.broadcast_shapes(*[each.shape[:rank] for each in operands])
        given = [operands[n] for n in places]
        found = function(
            *[
                each.expand([*batch, *each.shape[rank:]]) if varies[n] else each[(0,) * rank]
                for n, each in enumerate(given)
            ]
        )
        return results(found if any(varies) else [each[(None,) * rank] for each in found])

    return over_batches


def _core(op: Any, node: Apply) -> Apply:
    """A constant scalar stays a constant, since it may be an option."""
    rank, plain = op.batch_ndim(node), core_node(op, node.inputs)
    inputs = [
        inner.type.make_constant(inner.type.filter(outer.data[(0,) * rank]))
        if isinstance(outer, Constant) and all(outer.type.broadcastable) and not inner.type.ndim
        else inner.type()
        for outer, inner in zip(node.inputs, plain.inputs, strict=True)
    ]
    return plain.clone_with_new_inputs(inputs)
