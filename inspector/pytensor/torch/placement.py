"""Which values of a graph go to the device.

Sizes, axes and slice bounds stay on the CPU: torch reads them as Python numbers, which `meta`
cannot give and a GPU gives only by stalling. Everything else goes.
"""

from collections.abc import Callable
from typing import Any

import torch
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant

from inspector.pytensor import graphs
from inspector.pytensor.graphs import Apply, Graph, Variable

_ALL, _REST = slice(None), slice(1, None)
# The operands that an Op reads as Python numbers, provided that they are integer scalars.
_NUMBERS = {
    **dict.fromkeys(("AllocEmpty", "ARange", "Eye", "Join"), _ALL),
    **dict.fromkeys(("Alloc", "SpecifyShape", "Subtensor", "AdvancedSubtensor"), _REST),
    **dict.fromkeys(("SortOp", "ArgSortOp", "Repeat", "CheckAndRaise", "Reshape", "Split"), _REST),
    **dict.fromkeys(("IncSubtensor", "AdvancedIncSubtensor"), slice(2, None)),
    "IfElse": slice(1),
}
_READS_VECTORS = {"Reshape", "Split"}
_TAKES_INTS = {"Alloc", "AllocEmpty", "ARange", "SortOp", "ArgSortOp", "Subtensor", "IncSubtensor"}
_MEASURES = {"Shape", "Shape_i"}
_CREATES = {"Alloc", "AllocEmpty", "ARange", "Eye"}


def _is_integer(variable: Variable) -> bool:
    return str(getattr(variable.type, "dtype", "")).startswith(("int", "uint", "bool"))


def _numbers(node: Apply) -> set[int]:
    """The positions of the operands that are read as numbers."""
    if isinstance(node.op, OpFromGraph):
        inner = Graph.of(node.op.fgraph)
        kept = on_host(inner)
        return {index for index, each in enumerate(inner.inputs) if each in kept}
    classes = graphs.op_classes(node)
    span = next((_NUMBERS[name] for name in classes & _NUMBERS.keys()), slice(0))
    rank = 1 if classes & _READS_VECTORS else 0
    return {
        index
        for index, each in list(enumerate(node.inputs))[span]
        if _is_integer(each) and each.type.ndim <= rank
    }


def on_host(graph: Graph) -> set[Variable]:
    """The variables that stay on the CPU: numbers that need no data from the device."""
    able = {each for each in graph.inputs if _is_integer(each) and each.type.ndim == 0}
    for node in graph.nodes:
        able.update(each for each in node.inputs if isinstance(each, Constant))
        classes = graphs.op_classes(node)
        if classes & _MEASURES or (able.issuperset(node.inputs) and not classes & _CREATES):
            able.update(node.outputs)
    host: set[Variable] = set()
    for node in reversed(graph.nodes):
        if graphs.op_classes(node) & _MEASURES:
            host.update(node.outputs)
        elif host.intersection(node.outputs):
            host.update(node.outputs, node.inputs)
        else:
            host.update(able.intersection(node.inputs[index] for index in _numbers(node)))
    return host


def with_numbers(functor: Callable[..., Any], node: Apply) -> Callable[..., Any]:
    """Hands a functor its constant sizes, axes and bounds as Python numbers.

    As tensors they would break the graph under inductor.
    """
    positions = _numbers(node) if graphs.op_classes(node) & _TAKES_INTS else ()
    known = {i: int(node.inputs[i].data) for i in positions if isinstance(node.inputs[i], Constant)}
    if not known:
        return functor
    numbers = tuple(known.get(index) for index in range(len(node.inputs)))

    def numbered(*operands: Any) -> Any:
        return functor(*[operands[i] if each is None else each for i, each in enumerate(numbers)])

    return numbered


def place(functor: Callable[..., Any], node: Apply, host: set[Variable], device: Any) -> Any:
    """Makes a node's functor take its data from the device, and create its tensors there."""
    if host.intersection(node.outputs):
        return functor
    if "MakeVector" in graphs.op_classes(node) and node.inputs:
        return _stacking_on(device, getattr(torch, node.op.dtype))
    numbers = _numbers(node)
    moved = tuple(each in host and index not in numbers for index, each in enumerate(node.inputs))
    creates = (
        graphs.op_classes(node) & (_CREATES | {"MakeVector", "TensorFromScalar"})
        or graphs.op_name(node) == "ScalarLoop"
        # The conversion of an Op from outside PyTensor may create anything.
        or not type(graphs.core_op(node)).__module__.startswith("pytensor.")
    )
    placed = _creating_on(device, functor) if creates else functor
    return _moving_to(device, moved, placed) if any(moved) else placed


def _creating_on(device: Any, functor: Callable[..., Any]) -> Callable[..., Any]:
    name = str(device)

    def creating(*operands: Any) -> Any:
        with torch.device(name):
            return functor(*operands)

    return creating


def _stacking_on(device: Any, dtype: Any) -> Callable[..., Any]:
    """The stock conversion reads each element as a Python number."""

    def stacking(*elements: Any) -> Any:
        return torch.stack([each.to(device, dtype) for each in elements])

    return stacking


def _moving_to(device: Any, moved: tuple[bool, ...], functor: Callable[..., Any]) -> Any:
    def moving(*operands: Any) -> Any:
        return functor(
            *[
                torch.as_tensor(operands[index]).to(device) if move else operands[index]
                for index, move in enumerate(moved)
            ]
        )

    return moving
