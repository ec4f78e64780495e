"""Which values of a graph are Python numbers, and the Ops on those.

Sizes and what follows from them stay out of tensors. Dynamo then treats them as symbols, where
reading a tensor would break the graph, stall a GPU, and fail on `meta`. A vector is a tuple.
"""

import math
import operator
from collections.abc import Callable, Container, Iterable
from functools import reduce
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant

from inspector.pytensor import graphs
from inspector.pytensor.graphs import Apply, Graph, Variable
from inspector.pytensor.torch.conversions import indexing
from inspector.pytensor.torch.conversions.base import Functor, conversion_of, positions

_LONGEST = 32


def _chained(function: Functor) -> Functor:
    return lambda *given: reduce(function, given)


_SCALAR: dict[str, Functor] = {
    **{name: getattr(operator, name.lower()) for name in ("EQ", "LT", "LE", "GT", "GE", "Sub")},
    **dict.fromkeys(("Maximum", "ScalarMaximum"), _chained(max)),
    **dict.fromkeys(("Minimum", "ScalarMinimum"), _chained(min)),
    **dict.fromkeys(("Cast", "Identity"), lambda x: x),
    "Add": _chained(operator.add),
    "Mul": _chained(operator.mul),
    "IntDiv": lambda x, y: x // y if y != 0 else 0,
    "Mod": lambda x, y: x % y if y != 0 else 0,
    "Neg": operator.neg,
    "Abs": abs,
    "Sqr": lambda x: x * x,
    "Sign": lambda x: 1 if x > 0 else -1 if x < 0 else 0,
    "NEQ": operator.ne,
    "Switch": lambda test, x, y: x if test else y,
    "Second": lambda x, y: y,
    "Clip": lambda x, low, high: low if x < low else min(x, high),
}
_LOGICAL: dict[str, Functor] = {
    "AND": lambda *given: all(given),
    "OR": lambda *given: any(given),
    "Invert": operator.not_,
}
_REDUCTIONS: dict[str, Functor] = {"Sum": sum, "Prod": math.prod, "All": all, "Any": any}
_REDUCTIONS |= {"Max": max, "Min": min}
_SAME = ("ScalarFromTensor", "TensorFromScalar", "DeepCopyOp", "ViewOp")


def can_be_number(variable: Variable) -> bool:
    is_whole = str(getattr(variable.type, "dtype", "")).startswith(("int", "uint", "bool"))
    is_long = isinstance(variable, Constant) and getattr(variable.data, "size", 1) > _LONGEST
    return is_whole and variable.type.ndim <= 1 and not is_long


def value_of(constant: Variable) -> Any:
    value = constant.data.tolist() if hasattr(constant.data, "tolist") else constant.data
    return tuple(value) if isinstance(value, list) else value


def measures(node: Apply) -> bool:
    return type(node.op).__name__ in ("Shape", "Shape_i")


def on_numbers(node: Apply) -> Functor | None:
    """What computes a node from numbers, or from the tensor that it measures."""
    op, name = node.op, graphs.op_name(node)
    if not conversion_of(op) and name not in _SAME:
        return None
    if len(node.outputs) != 1 or not can_be_number(result := node.outputs[0]):
        return None
    is_vector, is_bool = result.type.ndim == 1, result.type.dtype == "bool"
    if measures(node):
        axis = getattr(op, "i", None)
        return lambda x: tuple(x.shape) if axis is None else x.shape[axis]
    if function := (_SCALAR | _LOGICAL if is_bool else _SCALAR).get(name):
        return _elementwise(function, is_vector, result.type.dtype)
    if name in _REDUCTIONS and node.inputs[0].type.ndim == 1 and not is_vector:
        return _REDUCTIONS[name]
    if name == "Subtensor" and not is_vector:
        return lambda x, index: x[index]
    if name == "Subtensor":
        layout = indexing.layout_of(node)
        return lambda *given: (
            given[0][indexing.indices_of(layout, given)[0]] if layout else given[0]
        )
    if name == "DimShuffle":
        was_vector = node.inputs[0].type.ndim == 1
        return lambda x: x if was_vector == is_vector else (x,) if is_vector else x[0]
    if name == "Join":
        first = int(not hasattr(op, "axis"))
        return lambda *given: reduce(operator.add, given[first:])
    if "CheckAndRaise" in graphs.op_classes(node):
        return _checking(op.exc_type, op.msg)
    return (
        (lambda *given: given) if name == "MakeVector" else (lambda x: x) if name in _SAME else None
    )


def _elementwise(function: Functor, is_vector: bool, dtype: str) -> Functor:
    # Python's integers never wrap, and the narrow ones of NumPy soon do.
    wraps = dtype not in ("bool", "int32", "int64")
    low, span = (int(np.iinfo(dtype).min), 256 ** np.dtype(dtype).itemsize) if wraps else (0, 0)

    def one(*given: Any) -> Any:
        value = function(*given)
        if dtype == "bool":
            return bool(value)
        value = (1 if value else 0) if isinstance(value, bool) else value
        return (value - low) % span + low if wraps and not low <= value < low + span else value

    def each(*given: Any) -> Any:
        lengths = [len(vector) for vector in given if len(vector) != 1] or [1]
        if any(length != lengths[0] for length in lengths):
            raise ValueError("the lengths of the operands differ")
        return tuple([one(*[v[n % len(v)] for v in given]) for n in range(lengths[0])])

    return each if is_vector else one


def _checking(error: type[Exception], message: str) -> Functor:
    def checked(value: Any, *conditions: Any) -> Any:
        if not all(conditions):
            raise error(message)
        return value

    return checked


def held_as_numbers(
    graph: Graph, given: Iterable[Variable], apart: Container[Apply] = ()
) -> set[Variable]:
    """Those that follow from sizes, constants and the `given` inputs.

    The results of the graph, and of nodes that run `apart` from torch, are tensors.
    """
    numbers, results = set(given), set(graph.outputs)
    for node in graph.nodes:
        numbers.update(v for v in node.inputs if isinstance(v, Constant) and can_be_number(v))
        has_numbers = measures(node) or numbers.issuperset(node.inputs)
        if (
            has_numbers
            and node not in apart
            and node.outputs[0] not in results
            and on_numbers(node)
        ):
            numbers.add(node.outputs[0])
    return numbers


def inputs_read_as_numbers(graph: Graph) -> list[Variable]:
    """Any other integer stays a tensor, so that a new value needs no new graph."""
    scalars = [each for each in graph.inputs if can_be_number(each) and not each.type.ndim]
    possible, read = held_as_numbers(graph, scalars), set[Variable]()
    for node in reversed(graph.nodes):
        if read.intersection(node.outputs):
            read.update(() if measures(node) else node.inputs)
        else:
            read.update(possible.intersection(node.inputs[n] for n in _read_by(node)))
    return [each for each in scalars if each in read and each not in graph.outputs]


def _read_by(node: Apply) -> set[int]:
    if isinstance(node.op, OpFromGraph):
        inner = Graph.of(node.op.fgraph)
        return set(map(inner.inputs.index, inputs_read_as_numbers(inner)))
    conversion = conversion_of(node.op)
    return positions(conversion.reads, node) if conversion else set()


def adapted(functor: Functor, changes: dict[int, Callable[[Any], Any]]) -> Functor:
    """Puts some operands into the form that the functor takes."""

    def with_operands(*operands: Any) -> Any:
        return functor(*[changes[n](v) if n in changes else v for n, v in enumerate(operands)])

    return with_operands if changes else functor
