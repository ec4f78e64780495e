"""The Python state that a call met, which can be put in place again for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from inspector.compat.torch import modules, private
from inspector.compat.torch.private import pytree
from inspector.observe.limits import MIB
from inspector.rerun.snapshot import Snapshot

#: A larger array is taken for data, which a replay may have as it is at the end.
_LARGE_ARRAY_BYTES = MIB


class PastState(Snapshot):
    """Holds tensors as they are, so a replay has the weights of the program's end.

    `copy` gives the stand-in for a gradient, or for a tensor that is part of an autograd graph.
    A gradient comes with the tensor that it is of.
    """

    def __init__(self, roots: Mapping[str, object], copy: Callable[..., Any]) -> None:
        self._copy = copy
        super().__init__(roots, _LARGE_ARRAY_BYTES)
        leaves = [each for each in self.of_type(torch.Tensor) if each.is_leaf]
        has_optimizer = any(self.of_type(torch.optim.Optimizer))
        reads_gradients = has_optimizer or not self._names.isdisjoint(("grad", "clip_grad_norm_"))
        self._leaves = [
            (each, each.requires_grad, each.grad if each.grad is None else copy(each.grad, each))
            if reads_gradients
            else (each, each.requires_grad, None)
            for each in leaves
        ]

    def iterator_in_reach(self) -> str | None:
        """The way to an iterator that the code names or is given, and may therefore take from."""
        named = (p for p in self.iterators if "." not in p or p.rpartition(".")[2] in self._names)
        return next(named, None)

    def _keep(self, value: Any) -> None:
        # Dynamo makes an optimizer's state before it guards on it, and then guards on addresses.
        if issubclass(type(value), torch.optim.Optimizer):
            self._seen.update(map(id, (value.state, *value.state.values())))
        super()._keep(value)

    def _stand_in(self, value: Any) -> Any:
        if issubclass(type(value), torch.Tensor):
            return value if value.is_leaf else self._copy(value)
        if type(value) is tuple and any(_is_in_graph(each) for each in value):
            return pytree.tree_map(self._stand_in, value)
        return value

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Whatever the block does to this state is undone too."""
        modules.detach_watchers()
        present = self.again()
        leaves = [(each, each.requires_grad, each.grad) for each, _, _ in self._leaves]
        try:
            self.restore()
            _set_gradients(self._leaves)
            yield
        finally:
            modules.detach_watchers()
            _set_gradients(leaves)
            present.restore()


def _is_in_graph(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and not value.is_leaf


def _set_gradients(leaves: list[tuple[Any, bool, Any]]) -> None:
    with private.no_torch_function():
        for tensor, requires_grad, gradient in leaves:
            if tensor.is_leaf and tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            # The program may have moved or cast its model since.
            if gradient is not None and gradient is not tensor.grad:
                gradient = gradient.to(tensor) if gradient.shape == tensor.shape else None
            if tensor.is_leaf:
                tensor.grad = gradient
