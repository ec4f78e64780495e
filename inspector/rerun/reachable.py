"""The values that a program's code can reach from some variables, each with a way to it."""

import io
import socket
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from inspector.compat.torch import private
from inspector.observe import sources
from inspector.observe.functions import closure_of

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
ARRAYS = (torch.Tensor, np.ndarray)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)

# Objects that hold these, or are of these packages, serve the process and are no program's data.
_RESOURCES = (threading.Thread, io.IOBase, socket.socket, type(threading.Lock()))
_RESOURCES += (type(threading.RLock()), threading.Condition)  # type: ignore[assignment]
_SERVICES = ("IPython", "ipykernel", "ipywidgets", "traitlets", "logging", "asyncio", "inspector")
_SERVICES += ("matplotlib", "torch._dynamo", "torch._inductor", "torch._ops", "torch.distributed")  # type: ignore[assignment]

Step = tuple[str, Any]


def walk(roots: Mapping[str, object], longest: int | None = None) -> Iterator[Step]:
    """Nearest first. A number or an array comes under each of its names, and all else once.

    With `longest`, only that many of a container's last items are followed.
    """
    pending, seen = deque(roots.items()), {}
    while pending:
        path, value = pending.popleft()
        if _is(value, SCALARS + ARRAYS):
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            pending += _children(path, value, longest)


def attributes(value: object) -> dict[str, Any] | None:
    """An instance's own dict, if what it holds is the program's state."""
    kind = type(value)
    if _is(value, (type, ModuleType, FunctionType)):
        return None
    try:
        own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    # A data set may hold millions of objects, and a compiled call is given its batches instead.
    if _is(value, (torch.utils.data.Dataset, torch.utils.data.DataLoader)):
        return None
    if is_own(kind) or _is(value, torch.nn.Module):
        return own
    is_service = f"{kind.__module__}.".startswith(tuple(f"{name}." for name in _SERVICES))
    return None if is_service or any(_is(each, _RESOURCES) for each in own.values()) else own


def slots(value: object) -> dict[MemberDescriptorType, object]:
    """What an instance of one of the user's classes keeps in `__slots__`."""
    held = {}
    for kind in filter(is_own, type(value).__mro__):
        for slot in vars(kind).values():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    held[slot] = slot.__get__(value)
    return held


def is_own(thing: object) -> bool:
    """Whether a function, a class or a module is part of the user's own code."""
    if type(thing) is FunctionType:
        return sources.is_editable(thing.__code__.co_filename)
    name = vars(thing).get("__name__" if _is(thing, ModuleType) else "__module__")
    file = getattr(sys.modules.get(str(name)), "__dict__", {}).get("__file__")
    return name == "__main__" or bool(file and sources.is_editable(file))


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from names_in(each)


def _is(value: object, kinds: Any) -> bool:
    # `isinstance` asks for `__class__`, which runs the code of a proxy.
    return issubclass(type(value), kinds)


def _children(path: str, value: Any, longest: int | None) -> Iterator[Step]:
    if type(value) is FunctionType:
        yield from _variables(value)
    elif type(value) is MethodType:
        yield from (("self", value.__self__), (path, value.__func__))
    elif _is(value, (staticmethod, classmethod)):
        yield path, value.__func__
    elif _is(value, property):
        yield path, value.fget
    elif _is(value, partial):
        yield from ((path, value.func), (f"{path}.args", value.args), (path, value.keywords))
    elif _is(value, (type, ModuleType)):
        own = vars(value) if is_own(value) else {}
        yield from _named(value.__name__, {k: v for k, v in own.items() if not _is_hidden(k, v)})
    else:
        yield from _items(path, value, longest)
        yield from _fields(path, value)


def _is_hidden(name: str, value: object) -> bool:
    """Python's own entries, and those that dynamo adds to a module, begin with two underscores."""
    return name.startswith("__") and not (type(value) is FunctionType and is_own(value))


def _variables(function: FunctionType) -> Iterator[Step]:
    if (inner := vars(function).get("__wrapped__")) is not None:
        yield function.__name__, inner
    if is_own(function):
        scope = function.__globals__
        prefix = "" if scope.get("__name__") == "__main__" else f"{scope.get('__name__')}."
        yield from closure_of(function).items()
        yield from ((prefix + n, scope[n]) for n in names_in(function.__code__) if n in scope)
        yield f"{function.__name__}.__defaults__", function.__defaults__
    else:
        # A scheduler replaces its optimizer's `step` with a function that holds it weakly.
        held = (each() for each in closure_of(function).values() if type(each) is weakref.ref)
        yield from (("self", each) for each in held if _is(each, torch.optim.Optimizer))


def _items(path: str, value: Any, longest: int | None) -> Iterator[Step]:
    kind: Any = next((each for each in CONTAINERS[:4] if _is(value, each)), None)
    first = max(kind.__len__(value) - longest, 0) if kind and longest else 0
    if kind is dict:
        for index, (key, item) in islice(enumerate(dict.items(value)), first, None):
            # An optimizer keys its state by the parameters, whose repr is no name.
            yield f"{path}[{repr(key) if _is(key, SCALARS) else f'#{index}'}]", item
    elif kind:
        items = islice(enumerate(kind.__iter__(value)), first, None)
        yield from ((f"{path}[{index}]", item) for index, item in items)


def _fields(path: str, value: object) -> Iterator[Step]:
    own = dict(attributes(value) or {})
    own |= {slot.__name__: held for slot, held in slots(value).items()}
    if _is(value, torch.nn.Module):
        # A number and the buffer that takes its place must go by one name.
        for registry in private.registries(value):
            own = {name: held for name, held in own.items() if held is not registry} | registry
    yield from _named(path, own)
    yield from ((kind.__name__, kind) for kind in type(value).__mro__ if is_own(kind))


def _named(path: str, held: Mapping[str, object]) -> Iterator[Step]:
    return ((f"{path}.{name}", each) for name, each in held.items())
