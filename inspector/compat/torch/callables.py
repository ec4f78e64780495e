"""What `torch.compile` makes of a function, a method or a module, and what is inside it."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch

from inspector.observe.functions import closure_of

_OPERATORS = re.compile(r"torch[/\\](_higher_order_ops[/\\]|nn[/\\]attention[/\\]flex_attention)")

WRAPPER = "compile_wrapper"
#: The attributes that undo `module.compile()`.
UNCOMPILED = {"_compiled_call_impl": None}


def wrapper_of(compiled: object) -> FunctionType | None:
    """The function that torch.compile made, for a function, a method or a module."""
    if isinstance(compiled, torch.nn.Module):
        own = vars(compiled)
        candidates = [own.get(name) for name in ("_compiled_call_impl", "_forward", "forward")]
        candidates.append(inspect.getattr_static(type(compiled), "forward", None))
    else:
        candidates = [compiled.__func__ if isinstance(compiled, MethodType) else compiled]
    for candidate in candidates:
        if isinstance(candidate, FunctionType) and candidate.__code__.co_name == WRAPPER:
            return candidate
    return None


def is_compiled(thing: object) -> bool:
    return wrapper_of(thing) is not None


def wrapped(compiled: object) -> Callable[..., Any]:
    """What the wrapper calls, bound to its object if `compiled` is."""
    wrapper = wrapper_of(compiled)
    assert wrapper is not None
    callee: Callable[..., Any] = closure_of(wrapper)["fn"]
    if isinstance(compiled, MethodType):
        return MethodType(callee, compiled.__self__)
    if isinstance(compiled, torch.nn.Module) and all(
        wrapper is not value for value in vars(compiled).values()
    ):
        return MethodType(callee, compiled)
    return callee


def is_torchs_shim(code: CodeType) -> bool:
    """Torch calls its own modules and builtins through one function, whose cache they share."""
    return code.co_name == "inner" and code.co_filename.endswith("external_utils.py")


def is_autograd_graph(code: CodeType) -> bool:
    """Whether code is the backward pass, as compiled autograd writes it."""
    return code.co_varnames[:5] == ("self", "inputs", "sizes", "scalars", "hooks")


def tracing_operator(callers: Iterable[FrameType]) -> str:
    """The operator, such as `flex_attention` or `cond`, that the innermost callers belong to."""
    inside = takewhile(lambda each: _OPERATORS.search(each.f_code.co_filename), callers)
    return "".join([each.f_code.co_name for each in inside][-1:])


def _past_shim(callee: Any) -> Any:
    is_shim = isinstance(callee, FunctionType) and is_torchs_shim(callee.__code__)
    return closure_of(callee)["fn"] if is_shim else callee


def module_behind(callee: object) -> Any:
    """The module whose call `callee` stands for, or None."""
    callee = _past_shim(callee)
    if isinstance(callee, MethodType) and callee.__name__.endswith(("_call_impl", "__call__")):
        callee = callee.__self__
    return callee if isinstance(callee, torch.nn.Module) else None


def original(compiled: object) -> Callable[..., Any]:
    """The callable as it was before torch.compile."""
    callee = wrapped(compiled)
    module = module_behind(callee)
    if module is compiled:
        return callee  # `module.compile()` left no uncompiled object, only its `_call_impl`.
    uncompiled: Callable[..., Any] = _past_shim(callee) if module is None else module
    return uncompiled


def display_name(callee: object) -> str:
    if (module := module_behind(callee)) is not None:
        code = getattr(type(module).forward, "__code__", None)
        return (
            "backward pass"
            if code and is_autograd_graph(code)
            else f"{type(module).__name__}.forward"
        )
    callee = _past_shim(callee)
    while isinstance(callee, functools.partial):
        callee = callee.func
    if isinstance(callee, FunctionType) and _only_forwards(callee):
        inner = [each for each in closure_of(callee).values() if isinstance(each, FunctionType)]
        callee = inner[0] if len(inner) == 1 else callee
    if inspect.isroutine(callee) or isinstance(callee, type):
        name = callee.__name__ if inspect.isbuiltin(callee) else callee.__qualname__
        return name.rpartition("<locals>.")[2]
    return type(callee).__name__


def _only_forwards(function: FunctionType) -> bool:
    """A decorator's `wrapper(*args)` that did not take the name of what it wraps."""
    code = function.__code__
    unnamed = function.__name__ == code.co_name and not code.co_argcount
    return unnamed and bool(code.co_flags & inspect.CO_VARARGS)


def first_frame(callee: object) -> tuple[FunctionType, tuple[object, ...]] | None:
    """The first function that dynamo compiles in a call, and the arguments bound to it."""
    if isinstance(callee, MethodType) and (module := module_behind(callee)) is not None:
        callee = module.forward
    if isinstance(callee, MethodType) and isinstance(callee.__func__, FunctionType):
        return callee.__func__, (callee.__self__,)
    return (callee, ()) if isinstance(callee, FunctionType) else None


_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def bind(
    function: FunctionType, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """The locals that the function's frame would start with."""
    code = function.__code__
    takes_more = code.co_kwonlyargcount or code.co_flags & _VARIADIC
    if len(args) == code.co_argcount and not (kwargs or takes_more):
        return closure_of(function) | dict(zip(code.co_varnames, args, strict=False))
    # A bare copy, because decorators give a wrapper the signature of what it wraps.
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    bound = inspect.signature(bare).bind(*args, **kwargs)
    bound.apply_defaults()
    return closure_of(function) | dict(bound.arguments)


def _innermost_backend(backend: Any) -> Any:
    # Torch has its own function for this only from 2.11 on.
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def backend_of(callback: object) -> object:
    backend = _innermost_backend(callback)
    # Under DDP, a method that splits the graph stands in front of the user's backend.
    behind = getattr(getattr(backend, "__self__", None), "backend_compile_fn", None)
    return backend if behind is None else _innermost_backend(behind)


def options_of(compiled: object) -> tuple[Any, bool, int]:
    """The backend, `fullgraph`, and the isolated region of entries, which is -1 for none."""
    wrapper = wrapper_of(compiled)
    context = closure_of(wrapper)["self"]
    region = getattr(wrapper, "_isolate_recompiles_id", -1)
    return backend_of(context.callback) or None, context.fullgraph, region


def _hooks_of(compiled: object) -> dict[str, Any]:
    """The options that dynamo keeps in the layers between its callback and the backend."""
    found, layer = {}, closure_of(wrapper_of(compiled))["self"].callback
    while layer is not None:
        if guard_filter := getattr(getattr(layer, "hooks", None), "guard_filter_fn", None):
            found["guard_filter_fn"] = guard_filter
        if limit := getattr(layer, "_recompile_limit", None):
            found["recompile_limit"] = limit
        layer = getattr(layer, "_torchdynamo_orig_backend", None)
    return found


def keywords_of(compiled: object) -> dict[str, Any]:
    """What `torch.compile` was given, but for defaults. Inductor's `mode` stands as `options`."""
    backend, fullgraph, _ = options_of(compiled)
    found, name = _hooks_of(compiled), backend_name(backend)
    if name == "inductor":
        found["options"] = dict(getattr(backend, "config", {}))
    else:
        function = getattr(backend, "compiler_fn", backend)
        is_listed = name in torch.compiler.list_backends(exclude_tags=())
        is_named = is_listed and torch._dynamo.lookup_backend(name) is function
        found |= {"backend": name if is_named else function, **getattr(backend, "kwargs", {})}
    if "guard_filter_fn" in found:
        found["options"] = {**found.get("options", {}), "guard_filter_fn": found["guard_filter_fn"]}
        del found["guard_filter_fn"]
    found |= {"fullgraph": fullgraph or None, "dynamic": getattr(backend, "dynamic", None)}
    return {key: value for key, value in found.items() if value not in (None, {})}


def compiled_again(compiled: object, *, dynamic: bool | None) -> FunctionType:
    """A new wrapper of the same callee, with the same other options."""
    backend, fullgraph, _ = options_of(compiled)
    backend = copy.copy(backend)
    backend.dynamic = dynamic
    options = {"backend": backend, "nopython": fullgraph, "dynamic": dynamic, **_hooks_of(compiled)}
    made = torch._dynamo.optimize(**options)(closure_of(wrapper_of(compiled))["fn"])
    return wrapper_of(made)  # type: ignore[return-value]


def take_options(compiled: object, new: FunctionType) -> None:
    """Has a wrapper compile as `new` does from now on, under every name that it has."""
    old = wrapper_of(compiled)
    assert old is not None
    for ours, theirs in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
        with suppress(ValueError):
            ours.cell_contents = theirs.cell_contents
    # A compiled module builds its wrapper anew from this when it is copied.
    if "dynamo_ctx" in getattr(compiled, "__dict__", ()):
        vars(compiled)["dynamo_ctx"] = closure_of(new)["self"]


def backend_name(backend: object, settings: bool = False) -> str:
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", None)
    name = str(name or type(backend).__name__)
    if settings:
        options = {key: getattr(backend, key, None) for key in ("dynamic", "config", "kwargs")}
        given = [f"{key}={value}" for key, value in options.items() if value not in (None, {})]
        name += f" ({', '.join(given)})" if given else ""
    return name
