"""What is being explored, compiled into a cache that nobody else uses."""

import copy
import inspect
import itertools
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from inspector.dynamo import entries
from inspector.dynamo.controls import isolation, size_history
from inspector.errors import InspectorError
from inspector.explorer.inputs import Arguments
from inspector.fx.specialize import Specialized
from inspector.observe import sources
from inspector.observe.upstream import MissingUpstream

_serials = itertools.count(1)


@dataclass(frozen=True, slots=True)
class Options:
    device: torch.device
    backend: str
    dynamic: bool | None


class Subject:
    """A callable and its example arguments."""

    def __init__(self, name: str, arguments: Arguments) -> None:
        self.name = name
        self.arguments = arguments
        self.reset()

    def reset(self) -> None:
        self._compiled: dict[Options, Any] = {}
        self._sizes: object = None

    def compiled(self, options: Options) -> Any:
        """Compiles nothing until it is called."""
        if options not in self._compiled:
            self._compiled[options] = self._compile(options)
        return self._compiled[options]

    def _compile(self, options: Options) -> Any:
        raise NotImplementedError

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Sizes that vary in here make nothing dynamic outside, nor the other way round."""
        try:
            holder, name = size_history.locate()
        except MissingUpstream:
            yield
            return
        theirs = getattr(holder, name)
        setattr(holder, name, self._sizes)
        try:
            yield
        finally:
            self._sizes = getattr(holder, name)
            setattr(holder, name, theirs)


class TorchSubject(Subject):
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._fn = fn
        name = entries.display_name(fn)
        self._names = _argument_names(fn, name, args, kwargs)
        self._keywords = list(kwargs)
        super().__init__(name, Arguments(self._names, args, kwargs))

    def reset(self) -> None:
        super().reset()
        # Dynamo keeps a cache on each code object, so new code has an empty one.
        self._entry = self._fresh_entry()
        self._moved: dict[torch.device, Any] = {}
        self._wrappers: dict[object, Any] = {}

    def _fresh_entry(self) -> FunctionType:
        """A function to compile. Unless `fn` is a plain function, it takes `_owner` first."""
        fn = self._fn
        if isinstance(fn, torch.nn.Module):
            has_hooks = fn._forward_hooks or fn._forward_pre_hooks
            is_plain = not has_hooks and getattr(fn.forward, "__self__", None) is fn
            fn = fn.forward if is_plain else None
        function = getattr(fn, "__func__", fn)
        self._calls_owner = not (
            isinstance(function, FunctionType)
            and not sources.in_package(function.__code__.co_filename, "torch")
            and not entries.is_compiled(function)
        )
        if self._calls_owner:
            return _caller(self.name, self._names, self._keywords)
        return _copy_of(function, self.name)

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
            # Functions that are called across a graph break are compiled on their own code,
            # which the user's cache shares. From 2.13 on, torch can keep our entries apart.
            self._wrappers[key] = torch.compile(
                self._entry,
                backend=options.backend,
                dynamic=options.dynamic,
                **isolation(),
            )
        if isinstance(self._fn, FunctionType) and not self._calls_owner:
            return self._wrappers[key]
        return MethodType(self._wrappers[key], self._owner(options.device))


class PyTensorSubject(Subject):
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        from inspector.linkers import functions

        self._fn = fn
        labels = functions.labels(fn)
        values = functions.bind(fn, args, kwargs)

        def typed(index: int, given: Any) -> Any:
            """Lists and numbers become arrays of the input's dtype, so that they get controls."""
            return values[index] if isinstance(values[index], np.ndarray) else given

        arguments = Arguments(
            labels[: len(args)],
            [typed(index, value) for index, value in enumerate(args)],
            {name: typed(labels.index(name), value) for name, value in kwargs.items()},
        )
        super().__init__(functions.name(fn), arguments)
        # A function that cannot be linked to torch is refused now, not at the first run.
        self.compiled(Options(torch.device("cpu"), "inductor", None))

    def _compile(self, options: Options) -> Any:
        from inspector.linkers.probe import relink

        return relink(
            self._fn, device=options.device, backend=options.backend, dynamic=options.dynamic
        )


def subject_for(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subject:
    if "pytensor" in sys.modules:
        from inspector.linkers.probe import is_function

        if is_function(fn):
            return PyTensorSubject(fn, args, kwargs)
    if isinstance(fn, Specialized):
        fn = inspect.unwrap(fn, stop=lambda each: not isinstance(each, Specialized))
    if entries.is_compiled(fn):
        fn = entries.original(fn)
        module = entries.module_behind(fn)
        fn = fn if module is None else module
    if not callable(fn) or isinstance(fn, type):
        raise InspectorError(
            "explore takes a torch function, a module or a PyTensor function; "
            f"got a {type(fn).__name__}"
        )
    return TorchSubject(fn, args, kwargs)


def _argument_names(
    fn: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[str]:
    """The name of each positional argument."""
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    except (TypeError, ValueError):
        return [f"args[{index}]" for index in range(len(args))]
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InspectorError(f"{name} cannot take these arguments: {error}") from None
    names = []
    for parameter in signature.parameters.values():
        if parameter.kind == parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}[{index}]" for index in range(len(args))]
        else:
            names.append(parameter.name)
    return names[: len(args)]


def _copy_of(function: FunctionType, name: str) -> FunctionType:
    twin = FunctionType(
        function.__code__.replace(),
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__qualname__ = name
    vars(twin).update(vars(function))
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
