"""What a node should compute, according to its own `perform`, and whether a value agrees."""

import re
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.extra_ops import CumOp

from inspector.pytensor import graphs
from inspector.pytensor.graphs import Apply, Graph, Variable
from inspector.rerun import accuracy, comparison
from inspector.rerun.tolerance import PRECISIONS, RERUNS, precision_of

# Ops that only move, select or compare values are left alone, so that ties stay ties.
_SUMS = re.compile(r"^(Add|Sub|Sum|Mean|CumOp|Composite|Scan|OpFromGraph)$|Dot|Ge[mr]|Softmax|Inc")
_SUMMING_MODULES = re.compile(r"linalg|fft|conv|blas")


class Perform:
    """Runs one Apply node on NumPy values, and leaves those values alone."""

    def __init__(self, node: Apply) -> None:
        self._node = node
        self._destroyed = {i for indices in node.op.destroy_map.values() for i in indices}
        self._storage: dict[Variable, list[Any]] = {
            variable: [None] for variable in (*node.inputs, *node.outputs)
        }
        self._thunk: Any = None
        self._computed = {variable: [True] for variable in self._storage}

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        node, storage = self._node, self._storage
        if self._thunk is None:
            self._thunk = self._link()
        if isinstance(self._thunk, Evaluate):
            return [deepcopy(value) for value in self._thunk.outputs(values)]
        try:
            for index, (variable, value) in enumerate(zip(node.inputs, values, strict=True)):
                value = _as_declared(variable, value)
                storage[variable][0] = deepcopy(value) if index in self._destroyed else value
            self._thunk()
            return [
                _as_declared(each, storage[each][0], exactly=not self._keeps_width(each))
                for each in node.outputs
            ]
        finally:
            for cell in storage.values():
                cell[0] = None

    def _keeps_width(self, output: Variable) -> bool:
        """A running total of narrow integers has 64 bits, and so has what is taken out of it."""
        if not is_array(output) or np.dtype(output.type.dtype).kind not in "biu":
            return False
        return isinstance(graphs.core_op(self._node), CumOp) or any(
            np.result_type(self._storage[each][0]) != each.type.dtype
            for each in self._node.inputs
            if is_array(each) and each.type.dtype == output.type.dtype
        )

    def _link(self) -> Any:
        op = self._node.op
        # An OpFromGraph's `perform` would compile its graph with the default linker.
        if isinstance(op, OpFromGraph):
            return Evaluate(Graph.of(op.fgraph))
        return op.make_thunk(self._node, self._storage, self._computed, [], impl="py")


class Evaluate:
    """Runs a graph node by node, each through its `perform`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._performs = [Perform(node) for node in graph.nodes]

    def values(self, inputs: Sequence[Any]) -> dict[Variable, Any]:
        """The value of every variable that could be computed."""
        return self._run(inputs, tolerant=True)

    def outputs(self, inputs: Sequence[Any]) -> list[Any]:
        values = self._run(inputs, tolerant=False)
        return [_value(each, values) for each in self._graph.outputs]

    def jittered(self, inputs: Sequence[Any], seed: int) -> dict[Variable, Any]:
        """As `values`, with each sum disturbed about as another order of rounding would."""
        return self._run(inputs, tolerant=True, jitter=np.random.default_rng(seed))

    def _run(
        self, inputs: Sequence[Any], tolerant: bool, jitter: Any = None
    ) -> dict[Variable, Any]:
        values = dict(zip(self._graph.inputs, inputs, strict=True))
        for node, perform in zip(self._graph.nodes, self._performs, strict=True):
            try:
                operands = [_value(each, values) for each in node.inputs]
                is_sum = jitter is not None and _is_inexact_sum(node, operands)
                results = _jittered(perform, operands, jitter) if is_sum else perform(operands)
            except Exception:
                if not tolerant:
                    raise
            else:
                values.update(zip(node.outputs, results, strict=True))
        return values


def _is_float(value: Any) -> bool:
    return is_comparable(value) and bool(precision_of(value.dtype))


def _is_inexact_sum(node: Apply, operands: list[Any]) -> bool:
    op = type(getattr(node.op, "core_op", graphs.core_op(node)))
    is_sum = _SUMS.search(op.__name__) or _SUMMING_MODULES.search(op.__module__)
    # Sums of whole numbers are exact, and may be on their way to becoming indices.
    return bool(is_sum) and any((v != np.round(v)).any() for v in filter(_is_float, operands))


def _jittered(perform: Perform, operands: list[Any], generator: Any) -> list[Any]:
    def moved(value: Any) -> Any:
        if not _is_float(value):
            return value
        errors = generator.normal(size=value.shape) * PRECISIONS[precision_of(value.dtype)][1]
        return np.asarray(value * (1 + errors), value.dtype)

    return list(map(moved, perform(list(map(moved, operands)))))


class Rounding:
    """How far rounding can move the values of a graph on these inputs. It is measured if asked."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self._run = cache(lambda seed: Evaluate(graph).jittered(deepcopy(inputs), seed))

    @classmethod
    def of_node(cls, node: Apply, operands: Sequence[Any]) -> "Rounding":
        return cls(Graph(node.inputs, node.outputs, [node]), operands)

    def noises(self, variable: Variable, expected: Any) -> Iterator[Any]:
        floats = list(filter(_is_float, self._run(0).values()))
        largest = max(map(comparison.largest_in, floats), default=0.0)
        made_in = comparison.coarsest(precision_of(each.dtype) for each in (expected, *floats))
        reruns = (self._run(seed).get(variable) for seed in range(RERUNS))
        yield from comparison.noise_in(reruns, expected, largest, made_in)


def _value(variable: Variable, values: dict[Variable, Any]) -> Any:
    return variable.data if isinstance(variable, Constant) else values[variable]


def is_array(variable: Variable) -> bool:
    """Whether a variable is a dense tensor or a scalar, and not a generator, slice or the like."""
    return hasattr(variable.type, "dtype") and not hasattr(variable.type, "format")


def _as_declared(variable: Variable, value: Any, exactly: bool = False) -> Any:
    if not is_array(variable):
        return value
    array = np.asarray(value, dtype=variable.type.dtype if exactly else None)
    return array if hasattr(variable.type, "broadcastable") else array[()]


def lacks_perform(error: BaseException) -> bool:
    return isinstance(error, NotImplementedError | MethodNotDefined)


def has_arbitrary_values(node: Apply) -> bool:
    return isinstance(graphs.core_op(node), AllocEmpty)


def is_comparable(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def difference(
    actual: Any,
    expected: Any,
    *,
    values: bool = True,
    via: Iterable[Variable] = (),
    noises: Iterable[Any] = (),
    quote: bool = True,
    exact: accuracy.Exact | None = None,
) -> str:
    """How a result departs from the expected array, as a clause. Empty if it does not.

    A result is only as exact as the coarsest of the variables `via` which it was computed.
    Without `quote` the clause holds no value, as it must if a recording is to keep it.
    A result that is as near to `exact` as the expected one does not depart.
    """
    if not is_comparable(expected):
        return ""
    if not isinstance(actual, np.ndarray | np.generic):
        return f"gives a Python {type(actual).__name__} instead of an array"
    if actual.shape != expected.shape:
        return f"gives shape {actual.shape} instead of {expected.shape}"
    if actual.dtype != expected.dtype:
        return f"gives {actual.dtype} instead of {expected.dtype}"
    if not values:
        return ""
    precision = precision_of(expected.dtype)
    passed = (getattr(v.type, "dtype", "") for v in via if not isinstance(v, Constant))
    precision = precision and comparison.coarsest([precision, *map(precision_of, passed)])
    found = accuracy.judge(expected, actual, precision, noises, exact).mismatch
    if found is None:
        return ""
    if not quote:
        return f"gives different values than its `perform` ({found.count} of {found.size} differ)"
    count = f" ({found.count} of {found.size} values differ)" if found.size > 1 else ""
    return f"gives {np.asarray(actual)[found.index]} instead of {expected[found.index]}{count}"
