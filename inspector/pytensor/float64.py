"""The values of a graph of narrow floats, worked out in float64."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant

from inspector.pytensor.graphs import Apply, Graph, Variable
from inspector.pytensor.reference import Perform, is_array, is_comparable
from inspector.rerun import comparison
from inspector.rerun.accuracy import Exact
from inspector.rerun.tolerance import precision_of

_WIDE = {"float16": "float64", "float32": "float64", "complex64": "complex128"}


class Float64:
    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self._graph, self._inputs = graph, inputs
        variables = [*graph.inputs, *(each for node in graph.nodes for each in node.outputs)]
        dtypes = (each.type.dtype for each in variables if is_array(each))
        self._made_in = comparison.coarsest(map(precision_of, dtypes))
        #: The Ops that take no float64, and ran as they are.
        self.narrow: dict[str, None] = {}

    def of(self, variable: Variable) -> Exact | None:
        """None for a graph that is in float64 already, and for a value that cannot be had."""
        if self._made_in in ("", "float64") or not is_comparable(self._values.get(variable)):
            return None
        return Exact(self._values[variable], self._made_in, self._largest)

    @cached_property
    def _largest(self) -> float:
        floats = (v for v in self._values.values() if is_comparable(v) and v.dtype.kind in "fc")
        return max(map(comparison.largest_in, floats), default=0.0)

    @cached_property
    def _values(self) -> dict[Variable, Any]:
        values = dict(zip(self._graph.inputs, deepcopy(self._inputs), strict=True))
        for node in self._graph.nodes:
            with suppress(Exception):  # Nothing that depends on it then has a value either.
                operands = [v.data if isinstance(v, Constant) else values[v] for v in node.inputs]
                values.update(zip(node.outputs, self._perform(node, operands), strict=True))
        return values

    def _perform(self, node: Apply, operands: list[Any]) -> list[Any]:
        stand_ins = list(map(_widened, node.inputs))
        with suppress(Exception):
            # An Op with an inner graph may convert its inputs, which makes the node a larger one.
            if (wide := node.op.make_node(*stand_ins)).inputs == stand_ins:
                return Perform(wide)(list(map(_cast, stand_ins, operands)))
        self.narrow[str(node.op)] = None
        return Perform(node)(list(map(_cast, node.inputs, operands)))


def _widened(variable: Variable) -> Variable:
    dtype = _WIDE.get(variable.type.dtype) if is_array(variable) else None
    if dtype is None:
        return variable if isinstance(variable, Constant) else variable.type()
    return variable.type.clone(dtype=dtype)()


def _cast(variable: Variable, value: Any) -> Any:
    return np.asarray(value, variable.type.dtype) if is_array(variable) else value
