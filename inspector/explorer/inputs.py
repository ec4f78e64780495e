"""The example arguments, and copies of them in other sizes and dtypes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from inspector.errors import InspectorError
from inspector.observe.values import dtype_name
from inspector.tracing.arguments import Arguments

_NUMPY_DTYPES = ("float64", "float32", "float16", "int64", "int32", "bool")
_TORCH_DTYPES = (*_NUMPY_DTYPES[:3], "bfloat16", *_NUMPY_DTYPES[3:])
# Inputs are made whenever a control changes, so a slip of the finger must not fill the memory.
_MOST_ELEMENTS = 1 << 28

#: The sizes and the name of the dtype.
Form = tuple[tuple[int, ...], str]


@dataclass(slots=True)
class Example:
    """One tensor or array among the arguments."""

    name: str
    value: Any

    @property
    def form(self) -> Form:
        return tuple(self.value.shape), dtype_name(self.value.dtype)

    @property
    def dtypes(self) -> list[str]:
        usual = _NUMPY_DTYPES if isinstance(self.value, np.ndarray) else _TORCH_DTYPES
        return list(dict.fromkeys([*usual, self.form[1]]))

    def made(self, form: Form, device: torch.device) -> Any:
        """A copy. It repeats the example's values, so that indices and masks stay valid."""
        sizes, dtype = form
        if any(size < 0 for size in sizes):
            raise InspectorError(f"`{self.name}` cannot have a negative size.")
        if math.prod(sizes) > max(_MOST_ELEMENTS, math.prod(self.value.shape)):
            raise InspectorError(
                f"`{self.name}` would have {math.prod(sizes):,} elements; "
                f"the most that explore makes is {_MOST_ELEMENTS:,}."
            )
        if isinstance(self.value, np.ndarray):
            made = np.zeros_like(self.value, dtype=dtype, shape=sizes)
            if self.value.size:
                made[...] = self.value[np.ix_(*self._indices(sizes))]
            return made
        with torch.inference_mode(False):
            tensor = self._resized(sizes).to(device, getattr(torch, dtype), copy=True)
            return tensor.requires_grad_(self.value.requires_grad and _is_inexact(tensor))

    def _indices(self, sizes: tuple[int, ...]) -> list[Any]:
        return [np.arange(new) % old for old, new in zip(self.value.shape, sizes, strict=True)]

    def _resized(self, sizes: tuple[int, ...]) -> Any:
        tensor = self.value.detach()
        if sizes == tuple(tensor.shape):
            return tensor
        if not tensor.numel():
            return tensor.new_zeros(sizes)
        # Built in the example's order in memory, so that a new size is the only change.
        order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
        indices = self._indices(sizes)
        tensor = tensor.permute(order)
        for position, dim in enumerate(order):
            tensor = tensor.index_select(
                position, torch.as_tensor(indices[dim], device=tensor.device)
            )
        return tensor.contiguous().permute([order.index(dim) for dim in range(len(order))])


def _is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


class Examples:
    """The arguments of a call. A tensor that is passed twice stays one tensor."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        examples: dict[int, Example] = {}
        for name, leaf in arguments.leaves.items():
            if isinstance(leaf, torch.Tensor | np.ndarray):
                examples.setdefault(id(leaf), Example(name, leaf))
        self.examples = list(examples.values())

    def made(self, forms: Sequence[Form], device: torch.device) -> tuple[list[Any], dict[str, Any]]:
        pairs = zip(self.examples, forms, strict=True)
        copies = {id(example.value): example.made(form, device) for example, form in pairs}
        return self._arguments.rebuild(lambda leaf: copies.get(id(leaf), leaf))
