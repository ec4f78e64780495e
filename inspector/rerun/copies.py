"""Copies of a call's arguments."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from inspector.compat.torch import cudagraphs, private
from inspector.compat.torch.private import pytree
from inspector.observe.limits import MIB
from inspector.ops import writes

#: Of a larger storage, such as a data set's, a batch takes along only the part that it spans.
_LARGE_BYTES = 16 * MIB


def static_among(values: Any) -> list[torch.Tensor]:
    """The tensors whose address is part of a graph, and those that share memory with them."""
    tensors = [each for each in writes.tensors_in(values) if each.is_leaf]
    static = list(filter(cudagraphs.is_static, tensors))
    storages = set(map(writes.storage_of, static)) - {None}
    return static + [each for each in tensors if storages and writes.storage_of(each) in storages]


def copy_of(tensor: torch.Tensor, make: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """What `make` gives, or the tensor itself if a CUDA graph has left nothing in it to read."""
    try:
        return make(tensor)
    except RuntimeError as error:
        if not cudagraphs.is_overwritten(error):
            raise
        return tensor


class Copier:
    """Copies arguments so that strides, shared memory and `requires_grad` stay as they are."""

    def __init__(
        self,
        *,
        tensors_only: bool = False,
        on_copy: Callable[[int], None] = lambda size: None,
        kept: Iterable[torch.Tensor] = (),
    ) -> None:
        """`on_copy` is told the bytes of each copy before it is made. `kept` are not copied."""
        self._tensors_only, self._on_copy = tensors_only, on_copy
        self.made: list[torch.Tensor] = []
        self.refused: list[str] = []
        self._memo: dict[int, Any] = {id(each): each for each in kept}
        self._storages: dict[int | None, Any] = {}
        self._bases: dict[int, torch.Tensor] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._memo:
                self._memo[id(value)] = made = copy_of(value, self._tensor)
                self.made += [] if made is value else [made]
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
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if plain and storage and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested):
                made = self._strided(tensor, storage)
            else:
                self._on_copy(tensor.numel() * tensor.element_size())
                made = tensor.detach().clone()
        if isinstance(tensor, torch.nn.Parameter):
            made = torch.nn.Parameter(made, tensor.requires_grad)
        elif tensor.requires_grad:
            made.requires_grad_()
            with torch.enable_grad():
                made = made if tensor.is_leaf else made.clone()
        if (tangent := forward_ad.unpack_dual(tensor).tangent) is not None:
            made = forward_ad.make_dual(made, self(tangent))
        for name, value in vars(tensor).items():  # Such as the marks of `mark_dynamic`.
            vars(made).setdefault(name, value)
        return made

    def _strided(self, tensor: torch.Tensor, storage: int) -> torch.Tensor:
        size = tensor.untyped_storage().nbytes()
        span = writes.span_of(tensor)
        if size > max(_LARGE_BYTES, 4 * span * tensor.element_size()):
            self._on_copy(span * tensor.element_size())
            part = tensor.detach().as_strided([span], [1]).clone()
            return self._placed(tensor, part.untyped_storage(), 0)
        if storage not in self._storages:
            self._on_copy(size)
            self._storages[storage] = tensor.untyped_storage().clone()
        base, offset = private.base_of(tensor), tensor.storage_offset()
        if base is None or base.requires_grad or tensor.requires_grad or base.dtype != tensor.dtype:
            return self._placed(tensor, self._storages[storage], offset)
        # Under dynamic sizes, dynamo guards on what a tensor is a view of.
        if id(base) not in self._bases:
            self._bases[id(base)] = self._placed(
                base, self._storages[storage], base.storage_offset()
            )
        return self._bases[id(base)].as_strided(tensor.shape, tensor.stride(), offset)

    @staticmethod
    def _placed(like: torch.Tensor, storage: Any, offset: Any) -> torch.Tensor:
        return like.new_empty(0).set_(storage, offset, like.shape, like.stride())
