"""All that a run of a cell can change, kept so that it can be put back many times."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from inspector.compat.torch import configs, private
from inspector.rerun import random_state, reachable
from inspector.rerun.snapshot import Snapshot


class CellState(Snapshot):
    """It also keeps every variable, the values of tensors, and the settings of the process."""

    def __init__(self, namespace: dict[str, Any], roots: Mapping[str, object]) -> None:
        super().__init__(roots)
        self._globals(namespace)

    @contextmanager
    def restored(self) -> Iterator[None]:
        modules = set(sys.modules)
        with ExitStack() as stack:
            stack.enter_context(random_state.restored())
            stack.enter_context(configs.restored())
            stack.enter_context(mock.patch.dict(os.environ))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            stack.callback(_forget_own_modules, modules)
            stack.callback(self.restore)
            yield

    def _assignable(self, scope: Mapping[str, Any]) -> set[str]:
        # Dynamo adds names that begin so, and removes them itself when their graphs are freed.
        return {name for name in scope if not name.startswith("__")}

    def _tensor(self, tensor: Any) -> None:
        self._seen.add(id(tensor))
        self._container(vars(tensor))
        self._class(tensor)
        with private.no_torch_function():
            # `data` shares the memory, but writing to it does not count as a write for autograd.
            data, is_leaf, requires_grad = tensor.data, tensor.is_leaf, tensor.requires_grad
            values = None if tensor.is_meta else data.to("cpu", copy=True)
            gradient = tensor.grad if is_leaf else None
            hooks = private.tensor_hooks(tensor)
        if gradient is not None:
            self._tensor(gradient)

        def undo() -> None:
            with private.no_torch_function(), torch.inference_mode(data.is_inference()):
                # An expanded tensor cannot be written to, by the program or by us.
                with suppress(RuntimeError):
                    if values is not None:
                        data.copy_(values)
                if is_leaf:
                    if not tensor.is_leaf:
                        tensor.detach_()
                    tensor.data = data
                    tensor.requires_grad, tensor.grad = requires_grad, gradient
                private.keep_tensor_hooks(tensor, hooks)

        self._undo.append(undo)


def _forget_own_modules(before: set[str]) -> None:
    """One that a run imported holds that run's state."""
    for name in sys.modules.keys() - before:
        if isinstance(module := sys.modules[name], ModuleType) and reachable.is_own(module):
            del sys.modules[name]
