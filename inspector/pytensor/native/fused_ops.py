"""Times the costly Ops inside fused nodes, each alone on the values that it meets in a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.scalar.basic import Composite, ScalarOp
from pytensor.tensor import as_tensor_variable, vector
from pytensor.tensor.elemwise import Elemwise

from inspector.pytensor import graphs
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Apply, Graph, Variable
from inspector.pytensor.native.timing import undisturbed_seconds
from inspector.pytensor.native_stages import backend_of
from inspector.pytensor.node_times import Inside
from inspector.pytensor.reference import Evaluate, Perform
from inspector.pytensor.source_map import Path

_MODES = {"numba": "NUMBA", "c": "CVM"}
#: Each Op that is timed costs a compile, so a node must take this share of the nodes' time.
_LEAST_SHARE = 0.1
_SAMPLE = 4096
# One instruction each. Alone they would wait for memory, as they do not in a fused loop.
_PLAIN = frozenset(
    [
        *("Add", "Sub", "Mul", "Neg", "Sqr", "Abs", "Sign", "TrueDiv", "Reciprocal", "Clip"),
        *("Maximum", "Minimum", "ScalarMaximum", "ScalarMinimum", "Ceil", "Floor", "Trunc"),
        *("EQ", "NEQ", "LT", "LE", "GT", "GE", "AND", "OR", "XOR", "Invert", "IsNan", "IsInf"),
        *("Switch", "Cast", "Second", "Identity"),
    ]
)


@dataclass(frozen=True)
class _Sample:
    shape: tuple[int, ...]
    values: Any


def measure(fn: Function, inputs: Sequence[Any], seconds: Sequence[float]) -> Inside:
    """`seconds` is for each node. A node whose Ops cannot be run apart is left out."""
    graph, found, least = Graph.of(fn.maker.fgraph), Inside(), _LEAST_SHARE * sum(seconds)
    slow = [i for i, node in enumerate(graph.nodes) if seconds[i] >= least and _is_fused(node)]
    if not slow or backend_of(fn) not in _MODES:
        return found
    with np.errstate(all="ignore"):
        needed = Graph(graph.inputs, [], graph.nodes[: slow[-1]])
        values, meter = Evaluate(needed).values(inputs), _Meter(_MODES[backend_of(fn)])
        for index in slow:
            try:
                own = meter.of_node(graph.nodes[index], values, (index,))
            except Exception:  # An Op may have no `perform`, or no code of its own.
                continue
            found.seconds |= own.seconds
            found.elements |= own.elements
    return found


def _is_fused(node: Apply) -> bool:
    return isinstance(graphs.core_op(node), Composite | OpFromGraph)


class _Meter:
    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._loops: dict[object, Function] = {}

    def of_node(self, node: Apply, values: dict[Variable, Any], path: Path) -> Inside:
        found, op = Inside(), graphs.core_op(node)
        operands = [v.data if isinstance(v, Constant) else values[v] for v in node.inputs]
        if isinstance(op, OpFromGraph):
            inner = Graph.of(op.fgraph)
            known = Evaluate(inner).values(operands)
            for index, each in enumerate(inner.nodes):
                own = self.of_node(each, known, (*path, index))
                found.seconds |= own.seconds
                found.elements |= own.elements
        elif isinstance(op, ScalarOp):
            self._scalar(op, node.inputs, _sampled(operands), path, found)
        else:
            results = [values[each] for each in node.outputs if each in values]
            arrays = (each for each in (*operands, *results) if isinstance(each, np.ndarray))
            found.elements[path] = max((each.size for each in arrays), default=1)
        return found

    def _scalar(
        self, op: Any, inputs: list[Variable], operands: list[_Sample], path: Path, found: Inside
    ) -> list[_Sample]:
        if isinstance(op, Composite):
            inner = Graph.of(op.fgraph)
            known = dict(zip(inner.inputs, operands, strict=True))

            def sample(variable: Variable) -> _Sample:
                return known.get(variable) or _Sample((), np.full(_SAMPLE, variable.data))

            for index, node in enumerate(inner.nodes):
                given = list(map(sample, node.inputs))
                results = self._scalar(node.op, node.inputs, given, (*path, index), found)
                known.update(zip(node.outputs, results, strict=True))
            return list(map(sample, inner.outputs))
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        vectors = [vector(dtype=each.type.dtype) for each in inputs]
        arrays = [each.values.astype(v.dtype) for each, v in zip(operands, vectors, strict=True)]
        found.elements[path] = prod(shape)
        if type(op).__name__ in _PLAIN:
            values = Perform(Elemwise(op).make_node(*vectors))(arrays)
        else:
            loop = self._loop(op, inputs, vectors)
            values, empty = loop(*arrays), [each[:0] for each in arrays]
            whole, fixed = undisturbed_seconds(partial(loop, *arrays), partial(loop, *empty))
            found.seconds[path] = max(whole - fixed, 0.0) * prod(shape) / _SAMPLE
        return [_Sample(shape, np.resize(each, _SAMPLE)) for each in values]

    def _loop(self, op: Any, inputs: list[Variable], vectors: list[Variable]) -> Function:
        """The Op alone. A constant stays one, since a compiler makes use of it."""
        key = op, *(each.signature() if _is_number(each) else each.type for each in inputs)
        if key not in self._loops:
            operands = [
                as_tensor_variable(each.data) if _is_number(each) else own
                for each, own in zip(inputs, vectors, strict=True)
            ]
            outputs = Elemwise(op).make_node(*operands).outputs
            self._loops[key] = pytensor.function(
                vectors, outputs, mode=self._mode, on_unused_input="ignore", trust_input=True
            )
        return self._loops[key]


def _is_number(variable: Variable) -> bool:
    return isinstance(variable, Constant) and not np.ndim(variable.data)


def _sampled(operands: list[Any]) -> list[_Sample]:
    """The operands' values at the same places, which are spread over the whole loop."""
    arrays = np.broadcast_arrays(*operands)
    places = np.linspace(0, arrays[0].size - 1, _SAMPLE).astype(int)
    return [
        _Sample(np.shape(operand), array.flat[places])
        for operand, array in zip(operands, arrays, strict=True)
    ]
