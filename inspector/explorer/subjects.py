"""What is being explored, compiled into a cache that nobody else uses."""

import copy
import inspect
import itertools
import linecache
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from inspector.compat.torch import callables, private
from inspector.errors import InspectorError
from inspector.explorer.inputs import Examples
from inspector.explorer.rehearsal import Deadline
from inspector.observe import hub, sources
from inspector.observe.functions import copy_function
from inspector.rerun import random_state
from inspector.rerun.effects import Refused
from inspector.rerun.isolation import Caches
from inspector.rerun.sandbox import Sandbox
from inspector.tracing.arguments import Arguments, Signature
from inspector.tracing.specialize import Specialized

_serials = itertools.count(1)

Call = Callable[[], Any]


@dataclass(frozen=True, slots=True)
class Options:
    device: torch.device
    backend: str
    dynamic: bool | None


class Subject:
    """A callable and its example arguments."""

    def __init__(self, name: str, arguments: Arguments) -> None:
        self.name = name
        self.arguments = Examples(arguments)
        self._caches: dict[object, Caches] = defaultdict(Caches)
        self.reset()

    def reset(self) -> None:
        self._compiled: dict[Options, Any] = {}
        _close(self._caches)

    def compiled(self, options: Options) -> Any:
        """Compiles nothing until it is called."""
        if options not in self._compiled:
            self._compiled[options] = self._compile(options)
        return self._compiled[options]

    def _compile(self, options: Options) -> Any:
        raise NotImplementedError

    def modes(self) -> tuple[bool, ...]:
        """The training flag of each module."""
        return ()

    def layout(self) -> object:
        """Equal for as long as the module has the same layers, sizes and dtypes."""
        return ()

    def rehearse(self, compiled: Any, args: Any, kwargs: Any) -> None:
        """Makes the call without a compiler and under a `Deadline`, and undoes it."""
        raise NotImplementedError

    def trial(self, compiled: Any, args: Any, kwargs: Any) -> AbstractContextManager[Call]:
        """Gives the call to make, and undoes it after.

        The call is first made without a compiler, so that inputs which cannot work take up no
        room in the cache. It raises what that call does.
        """
        raise NotImplementedError

    def apart(self, options: Options) -> AbstractContextManager[None]:
        """Each backend and `dynamic` setting has caches of its own."""
        return self._caches[options.backend, options.dynamic].in_use()


def _close(caches: dict[object, Caches]) -> None:
    while caches:
        caches.popitem()[1].close()


class TorchSubject(Subject):
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._fn = fn
        name = callables.display_name(fn)
        signature = Signature(fn)
        try:
            signature.check(*args, **kwargs)
        except TypeError as error:
            raise InspectorError(f"{name} cannot take these arguments: {error}") from None
        self._names = [signature.name(position) for position in range(len(args))]
        self._keywords = list(kwargs)
        super().__init__(name, Arguments(signature, args, kwargs))

    def reset(self) -> None:
        super().reset()
        self._moved: dict[torch.device, Any] = {}
        self._wrappers: dict[object, Any] = {}
        self._copied_layout = self.layout()

    def _fresh_entry(self) -> FunctionType:
        """A function with the name and the parameters of `fn`, whatever kind of callable that is.

        Unless `fn` is a plain function, it takes `_owner` first.
        """
        fn = self._fn
        if isinstance(fn, torch.nn.Module):
            is_plain = (
                not private.has_forward_hooks(fn) and getattr(fn.forward, "__self__", None) is fn
            )
            fn = fn.forward if is_plain else None
        function = getattr(fn, "__func__", fn)
        self._calls_owner = not (
            isinstance(function, FunctionType)
            and not sources.in_package(function.__code__.co_filename, "torch")
            and not callables.is_compiled(function)
        )
        if self._calls_owner:
            return _caller(self.name, self._names, self._keywords)
        return _copy_of(function, self.name)

    def compiled(self, options: Options) -> Any:
        if (layout := self.layout()) != self._copied_layout:
            self._copied_layout, self._moved, self._compiled = layout, {}, {}
        compiled = super().compiled(options)
        for moved in self._moved.values():
            for module, training in zip(moved.modules(), self.modes(), strict=False):
                module.training = training
        return compiled

    def _modules(self) -> list[torch.nn.Module]:
        owner = getattr(self._fn, "__self__", self._fn)
        return list(owner.modules()) if isinstance(owner, torch.nn.Module) else []

    def modes(self) -> tuple[bool, ...]:
        return tuple(module.training for module in self._modules())

    def layout(self) -> object:
        return tuple(map(_layout_of, self._modules()))

    def rehearse(self, compiled: Any, args: Any, kwargs: Any) -> None:
        fn = callables.wrapped(compiled)

        def in_time(*args: Any, **kwargs: Any) -> Any:
            with Deadline():
                return fn(*args, **kwargs)

        with self._muted():
            Sandbox(fn, args, kwargs, tensors_only=True).eager(in_time, gradients=False)

    @contextmanager
    def trial(self, compiled: Any, args: Any, kwargs: Any) -> Iterator[Call]:
        fn = callables.wrapped(compiled)
        with self._muted():
            sandbox = Sandbox(fn, args, kwargs, tensors_only=True)
            sandbox.eager(fn)
        with sandbox.trial():
            yield partial(compiled, *args, **kwargs)

    @contextmanager
    def _muted(self) -> Iterator[None]:
        """For a call in a sandbox, which no recording sees and which the sandbox may refuse."""
        try:
            with hub.muted():
                yield
        except Refused as refusal:
            raise InspectorError(f"`{self.name}` was not run: {refusal}.") from None

    def _owner(self, device: torch.device) -> Any:
        fn = self._fn
        owner = fn.__self__ if isinstance(fn, MethodType) and not self._calls_owner else fn
        if not isinstance(owner, torch.nn.Module):
            return owner
        held = itertools.chain(owner.parameters(), owner.buffers())
        if all(tensor.device == device for tensor in held):
            return owner
        if device not in self._moved:
            self._moved[device] = copy.deepcopy(owner).to(device)
        return self._moved[device]

    def _compile(self, options: Options) -> Any:
        key = (options.backend, options.dynamic)
        if key not in self._wrappers:
            self._wrappers[key] = torch.compile(
                self._fresh_entry(),
                backend=options.backend,
                dynamic=options.dynamic,
            )
        if isinstance(self._fn, FunctionType) and not self._calls_owner:
            return self._wrappers[key]
        return MethodType(self._wrappers[key], self._owner(options.device))


class PyTensorSubject(Subject):
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        from inspector.pytensor import functions

        self._fn = fn
        labels = functions.labels(fn)
        values = functions.bind(fn, args, kwargs)

        def typed(index: int, given: Any) -> Any:
            """Lists and numbers become arrays of the input's dtype, so that they get controls."""
            return values[index] if isinstance(values[index], np.ndarray) else given

        signature = Signature(None)
        signature.positional = labels
        arguments = Arguments(
            signature,
            [typed(index, value) for index, value in enumerate(args)],
            {name: typed(labels.index(name), value) for name, value in kwargs.items()},
        )
        super().__init__(functions.name(fn), arguments)
        # A function that cannot be linked to torch is refused now, not at the first run.
        self.compiled(Options(torch.device("cpu"), "inductor", None))

    def rehearse(self, compiled: Any, args: Any, kwargs: Any) -> None:
        from inspector.pytensor.functions import updates_undone

        with (
            random_state.restored(),
            hub.muted(),
            updates_undone(compiled),
            torch.compiler.set_stance("force_eager"),
            Deadline(),
        ):
            compiled(*args, **kwargs)

    @contextmanager
    def trial(self, compiled: Any, args: Any, kwargs: Any) -> Iterator[Call]:
        from inspector.pytensor.functions import updates_undone

        call, stance = partial(compiled, *args, **kwargs), "force_eager"
        with random_state.restored():
            # A call that fails is still made and recorded, since that marks the node at fault.
            with suppress(Exception), hub.muted(), updates_undone(compiled):
                with torch.compiler.set_stance(stance):
                    call()
                stance = "default"
            with updates_undone(compiled), torch.compiler.set_stance(stance):
                yield call

    def _compile(self, options: Options) -> Any:
        from inspector.pytensor.modes import relink

        return relink(
            self._fn, device=options.device, backend=options.backend, dynamic=options.dynamic
        )


def subject_for(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subject:
    if "pytensor" in sys.modules:
        from inspector.pytensor.functions import is_function

        if is_function(fn):
            return PyTensorSubject(fn, args, kwargs)
    if isinstance(fn, Specialized):
        fn = inspect.unwrap(fn, stop=lambda each: not isinstance(each, Specialized))
    if callables.is_compiled(fn):
        fn = callables.original(fn)
        module = callables.module_behind(fn)
        fn = fn if module is None else module
    if not callable(fn) or isinstance(fn, type):
        raise InspectorError(
            "explore takes a torch function, a module or a PyTensor function; "
            f"got a {type(fn).__name__}"
        )
    return TorchSubject(fn, args, kwargs)


def _layout_of(module: torch.nn.Module) -> object:
    held = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
    sized = (tensor for tensor in held if not torch.nn.parameter.is_lazy(tensor))
    return type(module), *((t.shape, t.dtype, t.device, t.requires_grad) for t in sized)


def _copy_of(function: FunctionType, name: str) -> FunctionType:
    twin = copy_function(function)
    twin.__qualname__ = name
    return twin


def _caller(name: str, names: Sequence[str], keywords: Sequence[str]) -> FunctionType:
    """`self(...)` under the arguments' own names, for a callable with no code to copy."""
    plain = [each.replace("[", "_").replace("]", "") for each in names]
    passed = ", ".join([*plain, *(["**kwargs"] if keywords else [])])
    source = f"def call(self, {passed}):\n    return self({passed})\n"
    file = f"<explore {next(_serials)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "explored"}
    exec(compile(source, file, "exec"), namespace)
    return _copy_of(namespace["call"], name)
