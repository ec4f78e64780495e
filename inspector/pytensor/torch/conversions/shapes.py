"""Ops that make tensors, measure them or lay them out anew."""

import math
from typing import Any

import torch

from inspector.compat.torch.private import check_size
from inspector.pytensor.graphs import Apply
from inspector.pytensor.torch.conversions.base import (
    ALL,
    REST,
    Functor,
    Linking,
    converts,
    dtype_of,
    number,
    results,
)
from inspector.pytensor.torch.tensors import from_number


def _made(node: Apply, linking: Linking) -> dict[str, Any]:
    return {"dtype": dtype_of(node.outputs[0]), "device": linking.device}


@converts("TypeCastingOp", "ScalarFromTensor", "TensorFromScalar")
def same(op: Any, node: Apply, linking: Linking) -> Functor:
    return lambda x: x


@converts("Shape", "Shape_i")
def shape(op: Any, node: Apply, linking: Linking) -> Functor:
    axis, device = getattr(op, "i", None), linking.device
    return lambda x: from_number(
        tuple(x.shape) if axis is None else x.shape[axis], torch.int64, device
    )


@converts("SpecifyShape", accepts=REST)
def specify_shape(op: Any, node: Apply, linking: Linking) -> Functor:
    def specified(x: Any, *sizes: Any) -> Any:
        for axis, size in enumerate(sizes):
            if size is not None and torch.compiler.is_compiling():
                check_size(x.shape[axis] == number(size))
            elif size is not None and x.shape[axis] != size:
                raise AssertionError(f"dimension {axis} is {x.shape[axis]}, and not {size}")
        return x

    return specified


@converts("DimShuffle")
def dimshuffle(op: Any, node: Apply, linking: Linking) -> Functor:
    order, dropped, added = [*op.shuffle, *op.drop], len(op.drop), list(op.augment)

    def shuffle(x: Any) -> Any:
        sizes = list(x.permute(order).shape[: len(order) - dropped])
        for axis in added:
            sizes.insert(axis, 1)
        return x.permute(order).reshape(sizes)

    return shuffle


@converts("Reshape", reads=REST)
def reshape(op: Any, node: Apply, linking: Linking) -> Functor:
    return lambda x, sizes: x.reshape(number(sizes))


@converts("MakeVector")
def make_vector(op: Any, node: Apply, linking: Linking) -> Functor:
    made = _made(node, linking)
    if not node.inputs:
        return lambda: torch.zeros(0, **made)
    return lambda *elements: torch.stack([each.to(made["dtype"]) for each in elements])


@converts("Alloc", reads=REST)
def alloc(op: Any, node: Apply, linking: Linking) -> Functor:
    full = [
        -1 - n for n, flag in enumerate(reversed(node.inputs[0].type.broadcastable)) if not flag
    ]

    def fill(value: Any, *sizes: Any) -> Any:
        filled = value.expand([number(each) for each in sizes])
        for axis in full:
            check_size(value.shape[axis] == filled.shape[axis])
        return filled.clone(memory_format=torch.contiguous_format)

    return fill


@converts("AllocEmpty", reads=ALL)
def alloc_empty(op: Any, node: Apply, linking: Linking) -> Functor:
    made = _made(node, linking)
    return lambda *sizes: torch.zeros([number(each) for each in sizes], **made)


@converts("ARange", reads=ALL)
def arange(op: Any, node: Apply, linking: Linking) -> Functor:
    made = _made(node, linking)
    is_whole = not any(each.type.dtype.startswith("float") for each in node.inputs)

    def steps(*bounds: Any) -> Any:
        start, stop, step = (number(each) for each in bounds)
        count = -((start - stop) // step) if is_whole else math.ceil((stop - start) / step)
        return torch.arange(max(count, 0), **made) * step + start

    return steps


def _diagonal(rows: Any, columns: Any, offset: Any, device: Any) -> Any:
    return torch.arange(rows, device=device)[:, None] + offset == torch.arange(
        columns, device=device
    )


@converts("Eye", reads=slice(2))
def eye(op: Any, node: Apply, linking: Linking) -> Functor:
    dtype, device = dtype_of(node.outputs[0]), linking.device
    return lambda n, m, offset: _diagonal(number(n), number(m), offset, device).to(dtype)


@converts("FillDiagonal", "FillDiagonalOffset")
def fill_diagonal(op: Any, node: Apply, linking: Linking) -> Functor:
    def fill(x: Any, value: Any, offset: Any = 0) -> Any:
        mask = _diagonal(x.shape[-2], x.shape[-1], offset, x.device)
        for _ in range(x.ndim - 2):
            mask = mask & _diagonal(x.shape[0], x.shape[0], 0, x.device).reshape(
                [x.shape[0]] * 2 + [1] * (mask.ndim - 1)
            )
        return torch.where(mask, value.to(x.dtype), x)

    return fill


@converts("ExtractDiag")
def extract_diagonal(op: Any, node: Apply, linking: Linking) -> Functor:
    where = int(op.offset), int(op.axis1), int(op.axis2)
    return lambda x: x.diagonal(*where).clone()


def _first_if_axis(node: Apply) -> list[int]:
    """Before PyTensor 3.4 the axis is an operand."""
    return [] if hasattr(node.op, "axis") else [0]


@converts("Join", reads=_first_if_axis)
def join(op: Any, node: Apply, linking: Linking) -> Functor:
    own, dtype = getattr(op, "axis", None), dtype_of(node.outputs[0])

    def joined(*operands: Any) -> Any:
        axis, *parts = operands if own is None else (own, *operands)
        return torch.cat([each.to(dtype) for each in parts], number(axis))

    return joined


@converts("Split", reads=REST)
def split(op: Any, node: Apply, linking: Linking) -> Functor:
    own = getattr(op, "axis", None)

    def parts(x: Any, *rest: Any) -> Any:
        axis, sizes = rest if own is None else (own, *rest)
        return results(x.split(list(number(sizes)), number(axis)))

    return parts


@converts("Repeat", accepts=REST)
def repeat(op: Any, node: Apply, linking: Linking) -> Functor:
    axis = op.axis

    def repeated(x: Any, counts: Any) -> Any:
        if isinstance(counts, tuple):
            # Given the total, torch leaves this to an assertion in its kernel.
            if any(count < 0 for count in counts):
                raise ValueError("repeats may not contain negative values")
            total = None if len(counts) == 1 else sum(counts)
            each = counts[0] if total is None else from_number(counts, torch.int64, x.device)
            return x.repeat_interleave(each, axis, output_size=total)
        return x.repeat_interleave(counts.long() if torch.is_tensor(counts) else counts, axis)

    return repeated


@converts("Bartlett", reads=ALL)
def bartlett(op: Any, node: Apply, linking: Linking) -> Functor:
    made = _made(node, linking)

    def window(size: Any) -> Any:
        count = max(number(size), 0)
        return 1 - (2 * torch.arange(count, **made) - (count - 1)).abs() / max(count - 1, 1)

    return window
