"""The example arguments, and copies of them in other sizes and dtypes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from inspector.errors import InspectorError
from inspector.observe.upstream import Private

_flatten = Private("torch.utils._pytree", "tree_flatten_with_path")
_path_text = Private("torch.utils._pytree", "keystr")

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
        return tuple(self.value.shape), str(self.value.dtype).removeprefix("torch.")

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


class Arguments:
    """The arguments of a call. A tensor that is passed twice stays one tensor."""

    def __init__(
        self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._keywords = list(kwargs)
        self._trees = [_flatten(value) for value in (*args, *kwargs.values())]
        examples: dict[int, Example] = {}
        for name, (leaves, _) in zip([*names, *kwargs], self._trees, strict=True):
            for path, leaf in leaves:
                if isinstance(leaf, torch.Tensor | np.ndarray):
                    examples.setdefault(id(leaf), Example(name + _path_text(path), leaf))
        self.examples = list(examples.values())

    def made(self, forms: Sequence[Form], device: torch.device) -> tuple[list[Any], dict[str, Any]]:
        copies = {
            id(example.value): example.made(form, device)
            for example, form in zip(self.examples, forms, strict=True)
        }
        values = [
            structure.unflatten([copies.get(id(leaf), leaf) for _, leaf in leaves])
            for leaves, structure in self._trees
        ]
        count = len(values) - len(self._keywords)
        return values[:count], dict(zip(self._keywords, values[count:], strict=True))
