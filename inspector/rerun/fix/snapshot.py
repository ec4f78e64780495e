"""The state that some code can reach, kept so that it can be put back in place many times."""

import io
import operator
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, GeneratorType, ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch

from inspector.compat.torch import configs, private
from inspector.rerun import random_state
from inspector.rerun.fix import reachable


class Snapshot:
    """Objects keep their identity, so every other name for one sees it restored too."""

    def __init__(self, namespace: dict[str, Any], roots: Mapping[str, object]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        #: The ways to the iterators that it met. Python cannot rewind one.
        self.iterators: list[str] = []
        self._globals(namespace)
        for path, value in reachable.walk(roots):
            if not issubclass(type(value), reachable.SCALARS) and id(value) not in self._seen:
                self._keep(value)
                self.iterators += [path] * _can_advance(value)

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
            for undo in self._undo:
                stack.callback(undo)
            yield

    def _keep(self, value: Any) -> None:
        kind = type(value)
        self._container(value)
        if issubclass(kind, torch.Tensor):
            self._tensor(value)
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable and not issubclass(kind, np.memmap):
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif kind is FunctionType and reachable.is_own(value):
            self._globals(value.__globals__)
            self._container(vars(value))
            for cell in value.__closure__ or ():
                self._cell(cell)
        elif issubclass(kind, ModuleType):
            if reachable.is_own(value):
                self._globals(vars(value))
        elif issubclass(kind, type):
            if reachable.is_own(value):
                self._undo.append(partial(_set_attributes, value, dict(vars(value))))
        else:
            self._generator(value)
            self._instance(value)
        self._seen.add(id(value))

    def _container(self, held: Any) -> None:
        if issubclass(type(held), dict | list | set | deque) and id(held) not in self._seen:
            self._seen.add(id(held))
            self._undo.append(partial(_refill, held, _contents(held)))

    def _globals(self, scope: dict[str, Any]) -> None:
        if id(scope) not in self._seen:
            self._seen.add(id(scope))
            self._undo.append(partial(_rebind, scope, _variables(scope)))

    def _instance(self, value: object) -> None:
        if (own := reachable.attributes(value)) is not None:
            self._container(own)
            self._class(value)
        if issubclass(type(value), torch.nn.Module):
            for registry in private.registries(value):
                self._container(registry)
        self._undo += (partial(s.__set__, value, v) for s, v in reachable.slots(value).items())

    def _class(self, value: object) -> None:
        """A lazy module and its parameters change their class on the first call."""
        kind = type(value)

        def undo() -> None:
            if type(value) is not kind:
                object.__setattr__(value, "__class__", kind)

        self._undo.append(undo)

    def _cell(self, cell: CellType) -> None:
        with suppress(ValueError):
            self._undo.append(partial(setattr, cell, "cell_contents", cell.cell_contents))

    def _generator(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.Generator | np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif issubclass(kind, np.random.Generator):
            self._undo.append(
                partial(setattr, value.bit_generator, "state", value.bit_generator.state)
            )
        elif kind is random.Random:
            self._undo.append(partial(value.setstate, value.getstate()))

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


def _can_advance(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, io.IOBase):
        return bool(not value.closed and value.readable())
    if kind is GeneratorType:
        return value.gi_frame is not None
    # An iterator of the user's own class keeps its place in attributes, which are restored.
    return hasattr(kind, "__next__") and not reachable.is_own(kind)


def _variables(scope: dict[str, Any]) -> dict[str, Any]:
    # Dynamo adds names that begin so, and removes them itself when their graphs are freed.
    return {name: value for name, value in scope.items() if not name.startswith("__")}


def _rebind(scope: dict[str, Any], variables: dict[str, Any]) -> None:
    for name in _variables(scope).keys() - variables.keys():
        del scope[name]
    scope.update(variables)


def _contents(held: Any) -> list[Any]:
    return [x for pair in held.items() for x in pair] if isinstance(held, dict) else list(held)


def _refill(held: Any, contents: list[Any]) -> None:
    now = _contents(held)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    held.clear()
    if isinstance(held, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            held[key] = value
    else:
        (held.update if isinstance(held, set) else held.extend)(contents)


def _set_attributes(owner: Any, held: dict[str, Any]) -> None:
    for name in vars(owner).keys() - held.keys():
        delattr(owner, name)
    for name, value in held.items():
        if vars(owner).get(name, held) is not value:
            setattr(owner, name, value)


def _forget_own_modules(before: set[str]) -> None:
    """One that a run imported holds that run's state."""
    for name in sys.modules.keys() - before:
        if isinstance(module := sys.modules[name], ModuleType) and reachable.is_own(module):
            del sys.modules[name]
