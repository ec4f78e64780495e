"""What a node should compute, according to its own `perform`, and whether a value agrees."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.extra_ops import CumOp

from inspector.pytensor import graphs
from inspector.pytensor.graphs import Apply, Graph, Variable

# By bytes of a real number. A float64 that went through float32 is off by about 3e-8.
_RELATIVE = {2: 1e-2, 4: 1e-4, 8: 1e-9}
_ABSOLUTE = {2: 1e-3, 4: 1e-5, 8: 1e-11}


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

    def _run(self, inputs: Sequence[Any], tolerant: bool) -> dict[Variable, Any]:
        values = dict(zip(self._graph.inputs, inputs, strict=True))
        for node, perform in zip(self._graph.nodes, self._performs, strict=True):
            try:
                results = perform([_value(each, values) for each in node.inputs])
            except Exception:
                if not tolerant:
                    raise
            else:
                values.update(zip(node.outputs, results, strict=True))
        return values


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
    slack: float = 1,
    via: Iterable[Variable] = (),
    quote: bool = True,
    within: float = 0,
) -> str:
    """How a result departs from the expected array, as a clause. Empty if it does not.

    A result is only as exact as the coarsest of the variables `via` which it was computed.
    Without `quote` the clause holds no value, as it must if a recording is to keep it.
    A relative error of up to `within` is accepted in any case.
    """
    if not is_comparable(expected):
        return ""
    if not isinstance(actual, np.ndarray | np.generic):
        return f"gives a Python {type(actual).__name__} instead of an array"
    if actual.shape != expected.shape:
        return f"gives shape {actual.shape} instead of {expected.shape}"
    if actual.dtype != expected.dtype:
        return f"gives {actual.dtype} instead of {expected.dtype}"
    if not values or not expected.size:
        return ""
    actual, expected = np.atleast_1d(actual, expected)
    if expected.dtype.kind in "fc":
        width = min([expected.real.dtype.itemsize, 8, *map(_width, via)])
        # Sums that cancel are only as exact as their largest terms.
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        rtol, atol = _RELATIVE[width] * slack, _ABSOLUTE[width] * slack * scale
        with np.errstate(all="ignore"):
            agree = np.isclose(actual, expected, rtol=max(rtol, within), atol=atol, equal_nan=True)
    else:
        agree = actual == expected
    if agree.all():
        return ""
    if not quote:
        return f"gives other values than its `perform` ({(~agree).sum()} of {agree.size} differ)"
    first = tuple(np.argwhere(~agree)[0])
    count = f" ({(~agree).sum()} of {agree.size} values differ)" if agree.size > 1 else ""
    return f"gives {actual[first]} instead of {expected[first]}{count}"


def _width(variable: Variable) -> int:
    if isinstance(variable, Constant):
        return 8
    return {"float16": 2, "float32": 4, "complex64": 4}.get(getattr(variable.type, "dtype", ""), 8)
