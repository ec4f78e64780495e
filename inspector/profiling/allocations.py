"""The tensor memory that a call has allocated and not yet freed."""

import weakref
from typing import Any, Generic, TypeVar

import torch

from inspector.compat.torch import private

Label = TypeVar("Label")


class Allocations(Generic[Label]):
    """Sees the tensors that it is shown, and so not the scratch space inside a library call."""

    def __init__(self) -> None:
        self.totals = [0]
        self.at_peak: list[tuple[Label, int]] = []
        self._peak = 0
        self._alive: dict[int, tuple[Label | None, int, Any]] = {}

    def add(self, value: object, label: Label | None) -> None:
        """Without a label, the memory was there before the call, and does not count."""
        if isinstance(value, list | tuple):
            for each in value:
                self.add(each, label)
        elif (storage := _storage(value)) is not None:
            key, size = private.address_of(storage), 0 if label is None else storage.nbytes()
            if key not in self._alive:
                self._alive[key] = label, size, weakref.ref(storage, lambda _: self._free(key))
                self._change(size)

    def _free(self, key: int) -> None:
        self._change(-self._alive.pop(key)[1])

    def _change(self, size: int) -> None:
        if size:
            self.totals.append(self.totals[-1] + size)
        if self.totals[-1] > self._peak:
            self._peak = self.totals[-1]
            held = list(self._alive.values())
            self.at_peak = [(label, size) for label, size, _ in held if label is not None]

    def close(self) -> None:
        self._alive = {}


def _storage(value: Any) -> Any:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    with private.no_torch_function():
        return value.untyped_storage() if value.layout == torch.strided else None
