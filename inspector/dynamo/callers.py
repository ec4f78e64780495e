"""Who called a compiled callable, and which of the values in a frame were theirs."""

import inspect
import sys
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from types import CodeType, FrameType

import torch

from inspector.compat import accelerate
from inspector.compat.torch import callables, frames
from inspector.dynamo.guards.naming import named_values
from inspector.model import Caller, Cause, Root
from inspector.observe import sources, syntax


def caller_at(frame: FrameType | None) -> Caller:
    stack = list(sources.frames(frame))
    found = sources.caller_of(
        (f.f_code.co_filename, f.f_lineno, f.f_code.co_qualname)
        for f in stack
        if not _only_passes_on(f.f_code)
    )
    own = (each for each in stack if sources.is_editable(each.f_code.co_filename))
    passes = () if found.library or frame is None else tuple(_passed(stack).items())
    found = replace(found, has_loader=any(map(_has_loader, own)), passes=passes)
    is_module = frame and frames.is_wrapper(frame) and _calls_module(frame)
    if is_module and accelerate.compiles_models():
        return replace(found, compiled_by="accelerate")
    return found


def _calls_module(wrapper: FrameType) -> bool:
    return callables.module_behind(frames.callee_of(wrapper)) is not None


def _only_passes_on(code: CodeType) -> bool:
    """Whether it is a library's decorator, as a nested function or as an object."""
    is_object = code.co_name == "__call__" and code.co_argcount == 1
    is_wrapper = is_object or "<locals>" in code.co_qualname
    takes_any = bool(code.co_flags & inspect.CO_VARARGS)
    return is_wrapper and takes_any and sources.is_installed(code.co_filename)


def _passed(stack: list[FrameType]) -> dict[str, str]:
    """The caller's words for the arguments of a library's module, as `x` for its `input`."""
    between = list(takewhile(lambda f: not sources.is_editable(f.f_code.co_filename), stack))
    if not frames.is_wrapper(stack[0]) or len(between) == len(stack):
        return {}
    callee, args, kwargs = frames.call_of(stack[0])
    forward = getattr(type(callables.module_behind(callee)), "forward", None)
    code = getattr(inspect.unwrap(forward), "__code__", None) if forward else None
    # An uncompiled module around this one may pass it something else.
    is_direct = all(f.f_code.co_name != "forward" or _only_passes_on(f.f_code) for f in between)
    if code is None or sources.is_editable(code.co_filename) or not is_direct:
        return {}
    named = code.co_varnames[1 : code.co_argcount]
    # What goes into `*args` is known by its position there.
    positions = (str(index + 1) for index in range(len(args)))
    return syntax.arguments_at(stack[len(between)], [*named, *positions][: len(args)], kwargs)


def _has_loader(frame: FrameType) -> bool:
    """By the names in its code, since reading a running frame's locals would change them."""
    names = frame.f_code.co_names
    held = (type(frame.f_globals.get(name)) for name in names)
    data = sys.modules["torch.utils.data"]
    return "DataLoader" in names or any(issubclass(kind, data.DataLoader) for kind in held)


def with_owners(
    causes: Iterable[Cause], frame: frames.Frame, wrapper: FrameType | None, is_split: bool
) -> list[Cause]:
    """Tells the caller's arguments from what the compiled code made or closes over."""
    first = frames.starting_frame(wrapper) if wrapper else None
    passed = named_values(first.code, first.locals) if first else {}
    here, told = named_values(frame.code, frame.locals), []
    for cause in causes:
        name, value = cause.path.name, here.get(cause.path.name)
        is_variable = name in here or cause.path.root == Root.UNNAMED
        is_passed = name in passed and passed[name] is value
        if cause.path.root == Root.ARGUMENT and name in frame.code.co_freevars and not is_split:
            cause = replace(cause, path=replace(cause.path, root=Root.OTHER))
        elif is_split and is_variable and not is_passed and not _is_long_lived(value):
            cause = cause.as_local()
        told.append(cause)
    return told


def _is_long_lived(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module | torch.optim.Optimizer)
