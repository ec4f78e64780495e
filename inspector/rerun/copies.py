"""Copies of a call's arguments."""

import copy
from typing import Any

import torch

from inspector.compat.torch.private import pytree
from inspector.ops import writes


class Copier:
    """Copies arguments so that strides, shared memory and `requires_grad` stay as they are."""

    def __init__(self, *, tensors_only: bool = False) -> None:
        self._tensors_only = tensors_only
        self.made: list[torch.Tensor] = []
        self.refused: list[str] = []
        self._memo: dict[int, Any] = {}
        self._storages: dict[int | None, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._memo:
                self._memo[id(value)] = self._tensor(value)
                self.made.append(self._memo[id(value)])
            return self._memo[id(value)]
        is_shared = callable(value) or isinstance(value, torch.optim.Optimizer)
        if self._tensors_only or is_shared or type(value) is object:
            return value
        for held in pytree.tree_leaves(getattr(value, "__dict__", None)):
            if isinstance(held, torch.Tensor):
                self(held)
        try:
            return copy.deepcopy(value, self._memo)
        except Exception:
            self.refused.append(type(value).__name__)
            return value

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
        storage = writes.storage_of(tensor)
        if plain and storage and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested):
            if storage not in self._storages:
                self._storages[storage] = tensor.untyped_storage().clone()
            made = tensor.new_empty(0).set_(
                self._storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride()
            )
        else:
            made = tensor.detach().clone()
        if isinstance(tensor, torch.nn.Parameter):
            made = torch.nn.Parameter(made, tensor.requires_grad)
        elif tensor.requires_grad:
            made.requires_grad_()
            with torch.enable_grad():
                made = made if tensor.is_leaf else made.clone()
        for name, value in vars(tensor).items():  # Such as the marks of `mark_dynamic`.
            vars(made).setdefault(name, value)
        return made
