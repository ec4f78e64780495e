"""Copies of a call's arguments."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from inspector.compat.torch import cudagraphs, private
from inspector.compat.torch.private import pytree
from inspector.observe.limits import MIB
from inspector.ops import writes

#: Of a larger storage, such as a data set's, a batch takes along only the part that it spans.
_LARGE_BYTES = 16 * MIB
#: The size of the largest element, so that a view of any dtype fits a part.
_ALIGNMENT = 16


@dataclass(eq=False)
class _Part:
    """A copy of some bytes of a storage, and the tensors whose copies lie in it."""

    start: int
    end: int
    memory: Any
    originals: list[torch.Tensor]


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
        self._parts: dict[int, list[_Part]] = {}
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
        part, base = self._part(tensor, storage), private.base_of(tensor)
        is_whole = part.end - part.start == tensor.untyped_storage().nbytes()
        if not is_whole or base is None or base.dtype != tensor.dtype:
            return _placed(tensor, part)
        if base.requires_grad or tensor.requires_grad:
            return _placed(tensor, part)
        # Under dynamic sizes, dynamo guards on what a tensor is a view of.
        if id(base) not in self._bases:
            self._bases[id(base)] = _placed(base, part)
        return self._bases[id(base)].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    def _part(self, tensor: torch.Tensor, storage: int) -> _Part:
        """The copy of the tensor's bytes. Earlier copies that overlap them are moved into it."""
        start, end = _bytes_to_copy(tensor)
        parts = self._parts.setdefault(storage, [])
        for part in parts:
            if part.start <= start and end <= part.end:
                part.originals.append(tensor)
                return part
        met = [part for part in parts if part.start < end and start < part.end]
        start, end = min([start, *(p.start for p in met)]), max([end, *(p.end for p in met)])
        self._on_copy(end - start)
        moved = [original for part in met for original in part.originals]
        every_byte = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        joined = _Part(
            start, end, every_byte[start:end].clone().untyped_storage(), [*moved, tensor]
        )
        for original in moved:
            self._memo[id(original)].data = _placed(original, joined)
        parts[:] = [part for part in parts if part not in met] + [joined]
        return joined


def _bytes_to_copy(tensor: torch.Tensor) -> tuple[int, int]:
    size, width = tensor.untyped_storage().nbytes(), tensor.element_size()
    start, length = tensor.storage_offset() * width, writes.span_of(tensor) * width
    if size <= max(_LARGE_BYTES, 4 * length):
        return 0, size
    return start - start % _ALIGNMENT, min(start + length, size)


def _placed(like: torch.Tensor, part: _Part) -> torch.Tensor:
    offset = like.storage_offset() - part.start // like.element_size()
    return like.new_empty(0).set_(part.memory, offset, like.shape, like.stride())
