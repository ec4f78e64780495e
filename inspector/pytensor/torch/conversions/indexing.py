"""NumPy's indexing. Torch has no negative steps, and places an integer among arrays otherwise."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch

from inspector.pytensor.graphs import Apply
from inspector.pytensor.torch.conversions import bounds
from inspector.pytensor.torch.conversions.base import (
    ALL,
    REST,
    Functor,
    Linking,
    converts,
    number,
    results,
)
from inspector.pytensor.torch.conversions.operators import required
from inspector.pytensor.torch.conversions.ordered_writes import put_in_order

#: For each index, the position of its operand, or those of a slice's three parts.
Layout = list[int | tuple[int | None, ...]]
_WRITES = ("IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")
_READS = ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")


def layout_of(node: Apply) -> Layout:
    first = 2 if hasattr(node.op, "set_instead_of_inc") else 1
    # In PyTensor 2, advanced indexing has an operand for each index, slices too.
    entries, places = getattr(node.op, "idx_list", None), count(first)
    if entries is None:
        return list(range(first, len(node.inputs)))
    return [
        tuple(None if part is None else next(places) for part in (e.start, e.stop, e.step))
        if isinstance(e, slice)
        else next(places)
        for e in entries
    ]


def _bounds(node: Apply) -> Iterator[int]:
    return (n for entry in layout_of(node) if isinstance(entry, tuple) for n in entry if n)


def _integers(node: Apply) -> Iterator[int]:
    is_basic = not type(node.op).__name__.startswith("Advanced")
    return (entry for entry in layout_of(node) if isinstance(entry, int) and is_basic)


def indices_of(layout: Layout, operands: Sequence[Any]) -> list[Any]:
    return [
        slice(*[None if n is None else number(operands[n]) for n in entry])
        if isinstance(entry, tuple)
        else operands[entry]
        for entry in layout
    ]


def _index_reader(node: Apply) -> Functor:
    """What gives the indices from a node's operands, once they are known to be in range."""
    layout = layout_of(node)
    least = [bounds.least_size(node.inputs[n]) if isinstance(n, int) else None for n in layout]

    def read(operands: Any) -> list[Any]:
        return bounds.within(operands[0].shape, indices_of(layout, operands), least)

    return read


def _forwards(indices: list[Any]) -> tuple[list[Any], list[int]]:
    """Indices with positive steps, and the axes to flip first."""
    forwards, flipped, axis = [], [], 0
    for each in indices:
        if isinstance(each, slice) and each.step is not None and each.step < 0:
            start, stop = (None if end is None else -1 - end for end in (each.start, each.stop))
            each = slice(start, stop, -each.step)
            flipped.append(axis)
        forwards.append(each)
        is_mask = isinstance(each, torch.Tensor) and each.dtype == torch.bool
        axis += each.ndim if is_mask else int(each is not None)
    return forwards, flipped


def _take(x: Any, indices: list[Any], is_basic: bool) -> Any:
    indices, flipped = _forwards(indices)
    x = x.flip(flipped) if flipped else x
    tensors = [each for each in indices if isinstance(each, torch.Tensor)]
    if not is_basic and any(each.ndim for each in tensors):
        return x[tuple([_as_array_index(each) for each in indices])]
    # Torch reads a tensor with no dimensions as a Python number, which would break the graph.
    axis = 0
    for index, each in enumerate(indices):
        axis += each is not None
        if isinstance(each, torch.Tensor):
            x, indices[index] = x[(slice(None),) * (axis - 1) + (_as_array_index(each),)], 0
    return x[tuple(indices)]


def _as_array_index(index: Any) -> Any:
    if not isinstance(index, torch.Tensor) or index.dtype == torch.bool:
        return index
    return index.long() if index.ndim else index.long().unsqueeze(0)


@converts(*_READS, reads=_bounds, accepts=_integers)
def subtensor(op: Any, node: Apply, linking: Linking) -> Functor:
    read, is_basic = _index_reader(node), type(op).__name__ == "Subtensor"
    return lambda *operands: _take(operands[0], read(operands), is_basic)


@converts(*_WRITES, reads=_bounds, accepts=_integers)
def inc_subtensor(op: Any, node: Apply, linking: Linking) -> Functor:
    read, is_basic = _index_reader(node), type(op).__name__ == "IncSubtensor"
    sets, is_one_value = op.set_instead_of_inc, all(node.inputs[1].type.broadcastable)
    adds_each = not (sets or is_basic or getattr(op, "ignore_duplicates", False))
    may_race = not (adds_each or is_one_value) and bounds.may_repeat(node.inputs[2:])

    def write(*operands: Any) -> Any:
        x, y, indices = operands[0], operands[1], read(operands)
        if is_basic and not any(isinstance(each, torch.Tensor) for each in indices):
            indices, flipped = _forwards(indices)
            out, where = x.flip(flipped) if flipped else x.clone(), tuple(indices)
            out[where] = (y if sets else out[where] + y).to(x.dtype)
            return out.flip(flipped) if flipped else out
        # Indexing the elements' own numbers tells where any kind of index writes.
        places = _take(torch.arange(x.numel(), device=x.device).view(x.shape), indices, is_basic)
        flat, chosen = x.reshape(-1), (places.reshape(-1),)
        values = y.expand(places.shape).reshape(-1)
        values = values if sets or adds_each else flat[chosen] + values
        if may_race:
            return put_in_order(flat, *chosen, values.to(x.dtype)).view(x.shape)
        return flat.index_put(chosen, values.to(x.dtype), accumulate=adds_each).view(x.shape)

    return write


@converts("MakeSlice", reads=ALL)
def make_slice(op: Any, node: Apply, linking: Linking) -> Functor:
    return lambda *parts: slice(*[number(each) for each in parts])


def _strides(sizes: Sequence[int], order: str) -> list[int]:
    return [math.prod(sizes[n + 1 :] if order == "C" else sizes[:n]) for n in range(len(sizes))]


@converts("UnravelIndex", reads=REST)
def unravel_index(op: Any, node: Apply, linking: Linking) -> Functor:
    order = op.order

    def unravel(flat: Any, shape: Any) -> Any:
        sizes, flat = number(shape), flat.long()
        fits = ((flat >= 0) & (flat < math.prod(sizes))).all()
        flat = required(flat, fits, ValueError, "an index is out of bounds")
        return results([flat // step % sizes[n] for n, step in enumerate(_strides(sizes, order))])

    return unravel


@converts("RavelMultiIndex", reads=slice(-1, None))
def ravel_multi_index(op: Any, node: Apply, linking: Linking) -> Functor:
    mode, order = op.mode, op.order

    def ravel(*operands: Any) -> Any:
        sizes, flat = number(operands[-1]), 0
        for n, step in enumerate(_strides(sizes, order)):
            index = operands[n].long()
            inside = index % sizes[n] if mode == "wrap" else index.clamp(0, sizes[n] - 1)
            if mode == "raise":
                inside = required(
                    inside, (inside == index).all(), ValueError, "invalid coordinates"
                )
            flat = flat + inside * step
        return flat

    return ravel
