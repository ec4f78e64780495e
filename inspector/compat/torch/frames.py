"""The local variables of torch's running functions, which show what no hook is handed."""

import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import torch

from inspector.compat.torch import callables
from inspector.compat.torch.entries import Entry, cache_entries
from inspector.observe.sources import frames
from inspector.observe.upstream import MissingUpstream, Private

_compile = Private("torch._dynamo.convert_frame", "_compile")
_TRACE = "trace_structured"
_ON_CONSTANTS = ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH")
# The variables that may hold each stage's graph in the function that logs it.
_GRAPHS = {"dynamo": ("gm",), "aten": ("fw_module", "gm", "fx_g"), "backward": ("bw_module",)}
# The settings that the wrapper restores after a call, with the variables that hold their values.
_RESTORED = (
    ("set_skip_guard_eval_unsafe", "prior_skip_guard_eval_unsafe"),
    ("set_eval_frame_isolate_recompiles_id", "prior_isolate_recompiles_id"),
)


def _read(frame: FrameType, *names: str) -> list[Any]:
    variables = frame.f_locals
    try:
        return [variables[name] for name in names]
    except KeyError as error:
        where = f"variable {error} in {frame.f_code.co_name}"
        raise MissingUpstream(f"the installed version has no {where}") from None


@dataclass
class Frame:
    """A frame of the user's that is about to run, and the backend that would compile it."""

    code: CodeType
    locals: dict[str, Any]
    globals: dict[str, Any]
    backend: object
    caller: FrameType | None = None


def callee_of(wrapper: FrameType) -> Any:
    """What a running wrapper of torch.compile calls."""
    return _read(wrapper, "fn")[0]


def call_of(wrapper: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The same, with the arguments."""
    callee, args, kwargs = _read(wrapper, "fn", "args", "kwargs")
    return callee, args, kwargs


def result_of(wrapper: FrameType) -> Any:
    """What the call gave, once it has returned. Torch 2.11 does not keep that."""
    return _read(wrapper, "result")[0]


def compiled_callable(wrapper: FrameType) -> Callable[..., Any]:
    """A function that does what a running wrapper does. A frame does not know its own."""
    code, variables = wrapper.f_code, wrapper.f_locals
    cells = (CellType(variables[n]) if n in variables else CellType() for n in code.co_freevars)
    return FunctionType(code, wrapper.f_globals, closure=tuple(cells))


def is_wrapper(frame: FrameType) -> bool:
    return frame.f_code.co_name == callables.WRAPPER


def calling_wrapper() -> FrameType | None:
    """The innermost wrapper on this thread that has gone on to call the user's function."""
    wrappers = filter(is_wrapper, frames(sys._getframe(1)))
    return next((w for w in wrappers if "prior_skip_guard_eval_unsafe" in w.f_locals), None)


def is_called_elsewhere() -> bool:
    """Whether another thread is inside a wrapper."""
    others = (top for key, top in sys._current_frames().items() if key != threading.get_ident())
    return any(is_wrapper(each) for top in others for each in frames(top))


def has_returned(wrapper: FrameType, default: bool) -> bool:
    return bool(wrapper.f_locals.get("call_succeeded", default))


def finish_clean_up(wrapper: FrameType) -> None:
    """Does what the wrapper's `finally` block would have gone on to do."""
    variables = wrapper.f_locals
    for setter, prior in _RESTORED:
        if prior in variables:
            wrapper.f_globals[setter](variables[prior])
    for cleanup in variables.get("cleanups", ()):
        cleanup()


def starting_frame(wrapper: FrameType) -> Frame | None:
    """The first frame of the call that the wrapper is making."""
    callee, args, kwargs, callback = _read(wrapper, "fn", "args", "kwargs", "callback")
    if (first := callables.first_frame(callee)) is None:
        return None
    function, bound = first
    try:
        values = callables.bind(function, (*bound, *args), kwargs)
    except TypeError:
        return None  # The call itself raises the same.
    backend = callables.backend_of(callback)
    return Frame(function.__code__, values, function.__globals__, backend, wrapper)


def _compiling() -> FrameType | None:
    wanted = getattr(_compile.get(), "__code__", None)
    return next((each for each in frames(sys._getframe()) if each.f_code is wanted), None)


def frame_being_compiled() -> Frame | None:
    if (caller := _compiling()) is None:
        return None
    code, values, namespace, compiler = _read(caller, "code", "locals", "globals", "compiler_fn")
    return Frame(code, dict(values), namespace, callables.backend_of(compiler), caller)


def allows_breaks() -> bool:
    """Whether the compile now ending may run its frame eagerly, if it failed on a graph break."""
    variables = getattr(_compiling(), "f_locals", {})
    fullgraph, traced = variables.get("one_graph", True), variables.get("tracer_output")
    return not (fullgraph or getattr(traced, "error_on_graph_break", False))


def own_limit() -> int | None:
    """The option `recompile_limit` of the compile that is running, where torch has it."""
    converters = (each for each in frames(_compiling()) if each.f_code.co_name == "__call__")
    return next(
        (getattr(each.f_locals["self"], "_recompile_limit", None) for each in converters), None
    )


def missed_entries(frame: Frame) -> list[Entry]:
    """The entries that a frame being compiled has missed, leaving out other isolated regions."""
    missed = frame.caller.f_locals.get("cache_entries_for_reasons") if frame.caller else None
    return cache_entries(frame.code) if missed is None else list(map(Entry, missed))


def compiled_code() -> CodeType | None:
    """The code that the compile now ending has generated, if it succeeded."""
    caller = _compiling()
    result = getattr(caller and caller.f_locals.get("guarded_code"), "guarded_code", None)
    return None if result is None else result.code


def _logging() -> FrameType | None:
    """The function that is logging a trace artifact right now."""
    found = (each for each in frames(sys._getframe()) if each.f_code.co_name == _TRACE)
    return next((each.f_back for each in found), None)


def makes_payload(frame: FrameType) -> bool:
    """Whether the frame's result becomes the payload of a record in the trace."""
    return frame.f_back is not None and frame.f_back.f_code.co_name == _TRACE


def logged_graph(stage: str) -> Any:
    """The graph module behind the text being logged. None if a cache is replaying the text."""
    logger = _logging() if stage in _GRAPHS else None
    candidates = (logger.f_locals.get(name) for name in _GRAPHS[stage]) if logger else ()
    return next((each for each in candidates if isinstance(each, torch.fx.GraphModule)), None)


@dataclass
class LoggedGuards:
    """What dynamo knows of the guards that it is logging, and does not print."""

    #: Torch's own functions and values that the guards' expressions use.
    helpers: dict[str, Any]
    #: The objects that are guarded by identity, by their `id`.
    objects: dict[int, object]
    #: The user's stack where each source was first read.
    stacks: dict[str, list[tuple[str, int]]]


def logged_guards() -> LoggedGuards:
    logger = _logging()
    assert logger is not None
    (builder,) = _read(logger, "self")
    objects = {key: held for key, ref in builder._weakrefs.items() if (held := ref()) is not None}
    stacks: dict[str, list[tuple[str, int]]] = {}
    for guard in builder.output_graph.guards:
        if guard.user_stack and guard.name not in stacks:
            stacks[guard.name] = [(each.filename, each.lineno) for each in guard.user_stack]
    return LoggedGuards(builder.guard_manager.closure_vars, objects, stacks)


def filtered_out() -> list[str]:
    """The sources of the constants whose guards, now being logged, a `guard_filter_fn` dropped."""
    makers = (f for f in frames(_logging()) if f.f_code.co_name == "__init__")
    maker = next(makers, None)
    if maker is None or "filter_results" not in maker.f_locals:
        return []
    graph, kept = _read(maker, "output_graph", "sorted_guards")
    constants = (g.name for g in graph.guards if g.create_fn_name() in _ON_CONSTANTS)
    return sorted(set(constants) - {each.name for each in kept})


def backward_graph_in(error: BaseException) -> str | None:
    """The id of the compile whose backward pass raised: empty if not known, None if none did."""
    passed = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in (each for each in passed if "_aot_autograd" in each.f_code.co_filename):
        function = getattr(frame.f_locals.get("ctx"), "_forward_cls", None)
        if function is not None:
            return getattr(getattr(function, "metadata", None), "compile_id_str", None) or ""
    return None
