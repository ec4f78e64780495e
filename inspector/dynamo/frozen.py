"""Lines that mean something else in a graph than in eager mode. Torch warns once, or not at all."""

import dis
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad

from inspector.compat.torch import frames
from inspector.compat.torch.traced_calls import TracedCall
from inspector.dynamo.captured import Captured
from inspector.model import Compilation, Hazard, HazardKind, Location
from inspector.observe import sources, syntax
from inspector.observe.functions import closure_of
from inspector.torch_trace.parsers.names import user_name

_CACHED = type(functools.cache(int))
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
# Whether these raise depends on the data, which dynamo does not have when it traces.
_MAY_RAISE = {"cholesky", "inv", "inverse", "solve", "eigh", "svd", "multinomial", "one_hot"}
_CATCH_OPERATIONS = {"Exception", "BaseException", "RuntimeError", "LinAlgError", "_LinAlgError"}


def hazard_in(call: TracedCall) -> Hazard | None:
    """Only the user's own lines count, since libraries freeze their settings on purpose."""
    kind, subject, reads = _classify(call)
    if kind is None or (line := sources.users_frame(call.stack)) is None:
        return None
    if not sources.is_editable(line[0]):
        return None
    location = sources.locate(*line)
    if kind == HazardKind.HANDLER and not _is_caught(location):
        return None
    return Hazard(kind, subject, location, reads=reads)


def dropped_tangents(values: Mapping[str, Any], compilation: Compilation) -> Iterator[Hazard]:
    """`values` are the variables that the compiled frame starts with."""
    for name, value in values.items() if compilation.backend == "inductor" else ():
        held = value.values() if type(value) is dict else value
        for each in held if type(value) in (dict, list, tuple) else [value]:
            if type(each) is torch.Tensor and forward_ad.unpack_dual(each).tangent is not None:
                yield Hazard(HazardKind.TANGENT, name, compilation.location)


def _classify(call: TracedCall) -> tuple[HazardKind | None, str, tuple[str, ...]]:
    callee = call.callee
    if call.caller is _READS_ENVIRONMENT and isinstance(key := call.constants[0], str):
        return HazardKind.ENVIRONMENT, key, ()
    if method := call.frozen_draw:
        return HazardKind.RANDOM, method, ()
    if type(callee) is _CACHED and _is_own(callee.__wrapped__):
        return HazardKind.CACHE, callee.__name__, ()
    if call.is_ignored_profiler and isinstance(callee, type):
        return HazardKind.PROFILER, callee.__name__, ()
    if type(callee).__module__ != "builtins" or not callable(callee):
        return None, "", ()
    name = getattr(callee, "__name__", "")
    # Dynamo's own stand-ins for builtins read the process's state too.
    reads_process = callee is sys.getrecursionlimit or _is_set_up_later(callee)
    if call.is_assumed_constant or (reads_process and sources.is_editable(call.caller.co_filename)):
        return HazardKind.CONSTANT, name, ()
    if type(getattr(callee, "__self__", None)).__module__.startswith("numpy.random"):
        return HazardKind.NUMPY_RANDOM, name, ()
    if call.is_opaque and _is_own(callee) and (reads := _state_read_by(callee)):
        return HazardKind.UNGUARDED, name, reads
    if call.is_opaque and name.removeprefix("linalg_") in _MAY_RAISE:
        return HazardKind.HANDLER, name.replace("linalg_", "linalg."), ()
    return None, "", ()


def _is_own(function: object) -> bool:
    return type(function) is FunctionType and sources.is_editable(function.__code__.co_filename)


def _is_set_up_later(callee: object) -> bool:
    asks = torch.distributed.is_available() and callee is torch.distributed.is_initialized
    return bool(asks and not torch.distributed.is_initialized())


def _state_read_by(function: FunctionType) -> tuple[str, ...]:
    """The variables outside a function that it reads, other than functions and modules."""
    loaded = (
        each.argval for each in dis.get_instructions(function) if each.opname == "LOAD_GLOBAL"
    )
    values = {name: function.__globals__.get(name, int) for name in loaded} | closure_of(function)
    return tuple(n for n, v in values.items() if not (callable(v) or isinstance(v, ModuleType)))


def _is_caught(at: Location) -> bool:
    return not _CATCH_OPERATIONS.isdisjoint(syntax.caught_at(at))


def filtered(captured: Captured) -> list[Hazard]:
    """At the first line that reads a constant whose guard was dropped, the user's before others."""
    dropped = [each for each in frames.filtered_out() if each in captured.reads]
    dropped.sort(key=lambda each: not sources.is_editable(captured.reads[each][0]))
    if not dropped:
        return []
    names = [user_name(each, captured.aliases) for each in dropped]
    at = captured.locate(*captured.entered.get(dropped[0], captured.reads[dropped[0]]))
    return [Hazard(HazardKind.FILTERED, "guard_filter_fn", at, reads=tuple(names[:5]))]


def stands(hazard: Hazard, guard_tree: str, backend: str) -> bool:
    """Whether the finished entry has no guard for it."""
    if hazard.kind == HazardKind.ENVIRONMENT:
        return not any(
            "environ" in line and repr(hazard.subject) in line.partition("  # ")[0]
            for line in guard_tree.split("\n")
        )
    # This backend runs the function itself on every call.
    return hazard.kind != HazardKind.UNGUARDED or backend != "eager"
