"""Convolution in NumPy's sense: with a flipped kernel, and either operand the larger."""

from typing import Any

import torch

from inspector.pytensor.graphs import Apply
from inspector.pytensor.torch.conversions.base import Functor, Linking, converts, dtype_of, number


@converts("Convolve1d", "Convolve2d", reads=slice(2, None), is_batched=True)
def convolve(op: Any, node: Apply, linking: Linking) -> Functor:
    rank, dtype = node.outputs[0].type.ndim, dtype_of(node.outputs[0])
    axes = list(range(-rank, 0))

    def convolved(data: Any, kernel: Any, is_full: Any) -> Any:
        data, kernel = data.to(dtype), kernel.to(dtype)
        if number(is_full):
            margins = [kernel.shape[axis] - 1 for axis in reversed(axes) for _ in range(2)]
            data = torch.nn.functional.pad(data, margins)
        elif any(data.shape[axis] < kernel.shape[axis] for axis in axes):
            data, kernel = kernel, data
        # Windows are views, and this works for every dtype and for a kernel in each batch.
        first = data.ndim - rank
        for n, axis in enumerate(axes):
            data = data.unfold(first + n, kernel.shape[axis], 1)
        kernel = kernel.flip(axes).reshape(
            [*kernel.shape[:first], *[1] * rank, *kernel.shape[first:]]
        )
        return (data * kernel).sum(axes).to(dtype)

    return convolved
