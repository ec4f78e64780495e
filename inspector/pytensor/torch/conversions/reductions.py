"""Ops that work along axes: reductions, running totals, softmax, sorting and searching."""

from typing import Any

import numpy as np
import torch

from inspector.pytensor.graphs import Apply
from inspector.pytensor.torch.conversions import bounds
from inspector.pytensor.torch.conversions.base import (
    REST,
    Functor,
    Linking,
    NoConversion,
    axes_of,
    converts,
    dtype_of,
    flattened,
    number,
    results,
)
from inspector.pytensor.torch.conversions.elementwise import for_ordering, working_dtype
from inspector.pytensor.torch.conversions.operators import required

# By the scalar Op. Each takes the last axis.
_REDUCTIONS: dict[str, Functor] = {
    "Mul": lambda x: x.prod(-1),
    "MulWithoutZeros": lambda x: torch.where(x == 0, 1, x).prod(-1) * (x != 0).any(-1),
    **dict.fromkeys(("Maximum", "ScalarMaximum"), lambda x: x.amax(-1)),
    **dict.fromkeys(("Minimum", "ScalarMinimum"), lambda x: x.amin(-1)),
}
_LOGICAL: dict[str, Functor] = {"AND": lambda x: x.all(-1), "OR": lambda x: x.any(-1)}


@converts("CAReduce")
def reduction(op: Any, node: Apply, linking: Linking) -> Functor:
    name, axes, result = type(op.scalar_op).__name__, axes_of(op, node), dtype_of(node.outputs[0])
    dtype = working_dtype(getattr(op, "acc_dtype", None) or node.outputs[0].type.dtype)
    if linking.device.type == "mps" and dtype == torch.float64:
        dtype = result
    if name == "Add" and axes:
        return lambda x: x.sum(axes, dtype=dtype).to(result)
    known = _REDUCTIONS | {"Add": lambda x: x.sum(-1)} | (_LOGICAL if result == torch.bool else {})
    if (function := known.get(name)) is None:
        raise NoConversion
    return lambda x: function(flattened(for_ordering(x, dtype), axes)).to(result)


@converts("Argmax")
def argmax(op: Any, node: Apply, linking: Linking) -> Functor:
    axes = axes_of(op, node)
    return lambda x: flattened(_ordered(x), axes).argmax(-1)


def _ordered(x: Any) -> Any:
    return x.to(torch.uint8) if x.dtype == torch.bool else x


@converts("CumOp")
def running(op: Any, node: Apply, linking: Linking) -> Functor:
    function = torch.cumsum if op.mode == "add" else torch.cumprod
    # The Op declares its operand's dtype, but `perform` and Numba total narrow integers in 64 bits.
    name = np.empty(0, node.outputs[0].type.dtype).cumsum().dtype.name
    axis, dtype, result = op.axis, working_dtype(name), getattr(torch, name)

    def total(x: Any) -> Any:
        return function((x.flatten() if axis is None else x).to(dtype), axis or 0).to(result)

    return total


@converts("Softmax", "LogSoftmax")
def softmax(op: Any, node: Apply, linking: Linking) -> Functor:
    function = torch.log_softmax if type(op).__name__ == "LogSoftmax" else torch.softmax
    axes, dtype = list(axes_of(op, node)), dtype_of(node.outputs[0])
    ends = list(range(-len(axes), 0))

    def normalize(x: Any) -> Any:
        shape = x.movedim(axes, ends).shape
        return function(flattened(x.to(dtype), axes), -1).reshape(shape).movedim(ends, axes)

    return normalize


@converts("SortOp", "ArgSortOp", reads=REST)
def sort(op: Any, node: Apply, linking: Linking) -> Functor:
    part, own = int(type(op).__name__ == "ArgSortOp"), getattr(op, "axis", None)

    # Before PyTensor 3.4 the axis is an operand.
    def sort(x: Any, axis: Any = own) -> Any:
        # CUDA sorts by the bits, and so puts a NaN that has its sign bit set first.
        keys = torch.where(x.isnan(), torch.nan, x) if x.is_floating_point() else x
        return torch.sort(keys, dim=number(axis), stable=True)[part]

    return sort


@converts("SearchsortedOp")
def searchsorted(op: Any, node: Apply, linking: Linking) -> Functor:
    dtype = working_dtype(np.result_type(*(each.type.dtype for each in node.inputs[:2])).name)
    right, is_checked = op.side == "right", bounds.is_accelerator(linking.device)

    def search(table: Any, values: Any, order: Any = None) -> Any:
        if order is not None and is_checked:
            fits = ((order.long() >= 0) & (order.long() < table.shape[0])).all()
            order = required(order, fits, ValueError, "Sorter index out of range.")
        table = table if order is None else table[order.long()]
        table, wanted = (
            _ordered(for_ordering(each, dtype)).contiguous() for each in (table, values)
        )
        # NumPy sorts NaN last, and torch's search does not expect one.
        known = (~table.isnan()).sum()
        table = (
            torch.where(table.isnan(), float("inf"), table) if dtype.is_floating_point else table
        )
        found = torch.searchsorted(table, wanted.reshape(-1), right=right).reshape(wanted.shape)
        return torch.where(wanted.isnan(), table.shape[0] if right else known, found.minimum(known))

    return search


@converts("Nonzero")
def nonzero(op: Any, node: Apply, linking: Linking) -> Functor:
    return lambda x: results(torch.nonzero(x, as_tuple=True))
