"""Compiles a user's function afresh, so that its own cache and size history stay as they are."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from inspector.dynamo import entries
from inspector.dynamo.controls import isolation, size_history
from inspector.observe.patches import overlaid
from inspector.observe.sources import in_package
from inspector.observe.upstream import Private

_ON_COMPILED = Private("torch._dynamo.convert_frame", "register_bytecode_hook")
_REORDER_ON_HIT = Private("torch._C._dynamo.eval_frame", "_set_lru_cache")


@contextmanager
def cached_only() -> Iterator[None]:
    """Lets compiled functions run the entries that they have, without adding or reordering any."""
    before = _REORDER_ON_HIT(False)
    try:
        with torch.compiler.set_stance("eager_on_recompile"):
            yield
    finally:
        _REORDER_ON_HIT(before is not False)  # torch 2.13 does not say what it was.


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
        wrapper = entries.wrapper_of(compiled)
        if wrapper is None:
            return cls(compiled)
        if isinstance(compiled, torch.nn.Module):
            fn = getattr(compiled, "_orig_mod", compiled)
        else:
            fn = entries.original(compiled)
        context = entries.closure_of(wrapper)["self"]
        backend: Any = entries.backend_of(context.callback) or None
        name = entries.backend_name(backend) if backend else "inductor"
        return cls(fn, getattr(backend, "dynamic", None), name, backend, context.fullgraph)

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
            name = code.co_name
            if name not in names and "torch_dynamo_resume_in" not in name:
                self.callees.add(name)

        # Isolated, so that callees keep their room for recompiles.
        options = {"backend": backend, "dynamic": self.dynamic, "fullgraph": self.fullgraph}
        holder, attribute = size_history.locate()
        history = getattr(holder, attribute)
        try:
            setattr(holder, attribute, copy.deepcopy(history))
            with _ON_COMPILED(on_compiled), _cloned_forward(fn):
                yield torch.compile(entry, **options, **isolation())
        finally:
            setattr(holder, attribute, history)


def _calling(fn: Any) -> Callable[..., Any]:
    def checked_call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return checked_call


def _clone(fn: Any) -> Any:
    if isinstance(fn, MethodType):
        return MethodType(_clone(fn.__func__), fn.__self__)
    if not isinstance(fn, FunctionType):
        return fn
    if entries.is_compiled(fn):
        return _clone(entries.original(fn))
    # A decorator's wrapper keeps the function that it wraps, and so its cache, in its closure.
    inner = getattr(fn, "__wrapped__", None)
    cells = tuple(
        type(cell)(_clone(inner)) if inner and _holds(cell, inner) else cell
        for cell in fn.__closure__ or ()
    )
    clone = FunctionType(fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, cells)
    clone.__kwdefaults__, clone.__qualname__ = fn.__kwdefaults__, fn.__qualname__
    vars(clone).update(vars(fn))
    return clone


def _holds(cell: Any, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:
        return False


@contextmanager
def _cloned_forward(module: Any) -> Iterator[None]:
    if not isinstance(module, torch.nn.Module):
        yield
        return
    stand_ins: dict[str, Any] = {"_compiled_call_impl": None}
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is not None and not in_package(code.co_filename, "torch"):
        stand_ins["forward"] = _clone(module.forward)
    with overlaid(vars(module), stand_ins):
        yield
