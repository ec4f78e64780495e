"""Compiles a user's function afresh, so that its own cache and size history stay as they are."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from inspector.compat.torch import caches, callables, entries, private
from inspector.observe.functions import copy_function
from inspector.observe.patches import overlaid
from inspector.observe.sources import in_package


@contextmanager
def cached_only() -> Iterator[None]:
    """Lets compiled functions run the entries that they have, without adding or reordering any."""
    before = private.reorder_on_hit(False)
    try:
        with torch.compiler.set_stance("eager_on_recompile"):
            yield
    finally:
        private.reorder_on_hit(before is not False)  # torch 2.13 does not say what it was.


@dataclass
class SizeHistory:
    """Which sizes dynamo has seen vary, kept apart from those that it saw in the user's calls.

    All that is compiled under one is thrown away later.
    """

    state: object = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        holder, name = private.size_history.locate()
        with overlaid(vars(holder), {name: self.state}), caches.with_quiet_clean_up():
            try:
                yield
            finally:
                self.state = getattr(holder, name)


@dataclass
class Target:
    """A callable without its `torch.compile`, and the options that it was compiled with."""

    fn: Any
    dynamic: bool | None = None
    backend_name: str = "inductor"
    #: The user's backend, with its mode and options.
    backend: Callable[..., Any] | None = None
    fullgraph: bool = False
    #: The functions it calls that were compiled as frames of their own.
    callees: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, compiled: Any) -> "Target":
        if not callables.is_compiled(compiled):
            return cls(compiled)
        is_module = isinstance(compiled, torch.nn.Module)
        fn = private.uncompiled_module(compiled) if is_module else callables.original(compiled)
        backend, fullgraph, _ = callables.options_of(compiled)
        name = callables.backend_name(backend) if backend else "inductor"
        return cls(fn, getattr(backend, "dynamic", None), name, backend, fullgraph)

    @contextmanager
    def compiled(self, backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        """A compiled stand-in. Dynamo keeps its cache on the code, so the code is copied."""
        fn = self.fn
        if isinstance(fn, torch.nn.Module):
            entry = _clone(_calling(fn))
            own = [entry, fn.forward]
        else:
            entry = _clone(fn if isinstance(fn, FunctionType | MethodType) else _calling(fn))
            own = [entry]
        names = [getattr(inspect.unwrap(each), "__name__", "") for each in own]
        names += [each.__code__.co_name for each in own if hasattr(each, "__code__")]

        def on_compiled(code: CodeType, _: CodeType) -> None:
            if code.co_name not in names and not entries.is_resume(code):
                self.callees.add(code.co_name)

        # Isolated, so that callees keep their room for recompiles.
        options = {"backend": backend, "dynamic": self.dynamic, "fullgraph": self.fullgraph}
        history = SizeHistory(copy.deepcopy(private.size_history.get()))
        with history.in_use(), private.on_compiled(on_compiled), _cloned_forward(fn):
            yield torch.compile(entry, **options, **private.isolation())


@contextmanager
def compiled_apart(fn: Any) -> Iterator[Callable[..., Any]]:
    """`torch.compile(fn)`, under its own name, but with a cache and a size history of its own."""
    with SizeHistory().in_use(), _cloned_forward(fn):
        yield torch.compile(_clone(fn), **private.isolation())


def _calling(fn: Any) -> Callable[..., Any]:
    def checked_call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return checked_call


def _clone(fn: Any) -> Any:
    if isinstance(fn, MethodType):
        return MethodType(_clone(fn.__func__), fn.__self__)
    if not isinstance(fn, FunctionType):
        return fn
    if callables.is_compiled(fn):
        return _clone(callables.original(fn))
    # A decorator's wrapper keeps the function that it wraps, and so its cache, in its closure.
    inner = getattr(fn, "__wrapped__", None)
    return copy_function(fn, enclosed=lambda value: _clone(value) if value is inner else value)


@contextmanager
def _cloned_forward(module: Any) -> Iterator[None]:
    if not isinstance(module, torch.nn.Module):
        yield
        return
    stand_ins: dict[str, Any] = dict(callables.UNCOMPILED)
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is not None and not in_package(code.co_filename, "torch"):
        stand_ins["forward"] = _clone(module.forward)
    with overlaid(vars(module), stand_ins):
        yield
