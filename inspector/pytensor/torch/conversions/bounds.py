"""Keeps an index that is out of range from a kernel, and knows when indices may repeat.

Torch checks an index by an assertion in the kernel. One that fails leaves an accelerator unusable,
and on the CPU it ends the process if the kernel runs on several threads.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pytensor.graph.basic import Constant

from inspector.compat.torch.private import check_size
from inspector.devices import HOST
from inspector.pytensor.graphs import Variable
from inspector.pytensor.torch.conversions.operators import required

_MESSAGE = "an index is out of bounds"
_MISMATCH = "shape mismatch: a mask and an index array could not be broadcast together"


def is_accelerator(device: Any) -> bool:
    return device.type not in HOST


def _is_integer(index: Variable) -> bool:
    return str(getattr(index.type, "dtype", "")).startswith(("int", "uint"))


def least_size(index: Variable) -> int | None:
    """The length of the shortest axis that a constant index fits. None for any other."""
    if not (isinstance(index, Constant) and _is_integer(index)):
        return None
    values = np.asarray(index.data)
    return max(int(values.max()) + 1, -int(values.min())) if values.size else 0


def within(shape: Any, indices: list[Any], least_sizes: Sequence[int | None]) -> list[Any]:
    """The indices, if all are in range. Only those that are not constants wait for the device."""
    checked, axis = [], 0
    paired = _paired_length(indices) if torch.compiler.is_compiling() else 1
    for n, index in enumerate(indices):
        is_tensor = isinstance(index, torch.Tensor)
        is_mask = is_tensor and index.dtype == torch.bool
        if is_tensor and not is_mask:
            index = _on_axis(index.long(), shape[axis], least_sizes[n])
        if is_mask and paired != 1 and _fills(index, shape[axis : axis + index.ndim]):
            checked += _positions(index, paired)
        else:
            checked.append(index)
        axis += index.ndim if is_mask else int(index is not None)
    return checked


def _paired_length(indices: list[Any]) -> Any:
    """The last size of the integer arrays together, with which a mask's count must broadcast."""
    for index in indices:
        is_array = isinstance(index, torch.Tensor) and index.dtype != torch.bool and index.ndim
        if is_array and index.shape[-1] != 1:
            return index.shape[-1]
    return 1


def _fills(mask: Any, sizes: Any) -> bool:
    return bool(mask.ndim and mask.numel() and mask.shape == sizes)


def _positions(mask: Any, length: Any) -> list[Any]:
    """The mask as arrays of that length. Dynamo fails where a count must equal a known size."""
    counts = mask.reshape(-1).cumsum(0)
    count = counts[-1]
    ranks = torch.arange(length, device=mask.device) * (count != 1) + 1
    fits = (count == length) | (count == 1)
    flat = required(torch.searchsorted(counts, ranks), fits, IndexError, _MISMATCH)
    arrays = []
    for size in reversed(mask.shape):
        arrays.append(flat % size)
        flat = flat // size
    return arrays[::-1]


def _on_axis(index: Any, size: Any, least: int | None) -> Any:
    if least is None:
        if torch.compiler.is_compiling() or index.is_meta:
            fits = ((index >= -size) & (index < size)).all()
            return required(index, fits, IndexError, _MESSAGE)
        # Under `vmap`, Python can read only the whole batch.
        values = torch.func.debug_unwrap(index)
        for outside in values[(values < -size) | (values >= size)][:1].tolist():
            raise IndexError(f"index {outside} is out of bounds for an axis of size {size}")
        return index
    if torch.compiler.is_compiling():
        check_size(size >= least)
    elif size < least:
        raise IndexError(_MESSAGE)
    return index


def may_repeat(indices: Sequence[Variable]) -> bool:
    """Whether they may name one element twice. Slices, integers and masks never do."""
    arrays = [each for each in indices if _is_integer(each) and each.type.ndim]
    if not arrays:
        return False
    if not all(isinstance(each, Constant) for each in arrays):
        return True
    # With both signs, two numbers may name one element.
    if any((each.data < 0).any() and (each.data >= 0).any() for each in arrays):
        return True
    rows = np.stack([each.ravel() for each in np.broadcast_arrays(*[a.data for a in arrays])], 1)
    # They are broadcast with the positions that a mask chooses, which are not known yet.
    has_mask = any(getattr(each.type, "dtype", "") == "bool" for each in indices)
    return has_mask or len(np.unique(rows, axis=0)) < len(rows)
