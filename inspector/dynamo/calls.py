"""The start and end of each call of a compiled callable. A cache hit takes only the fast path."""

import functools
import operator
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any

import torch

from inspector.dynamo import causes, entries
from inspector.dynamo.compiles import Compiles, retell
from inspector.dynamo.surprises import report_ignored_hooks
from inspector.model import Cause, Journal, Outcome
from inspector.model.calls import Run
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private
from inspector.observe.values import error_text

# torch.compile's wrapper calls this once, before the user's function and with dynamo off.
_before_call = Private("torch._dynamo.eval_frame", "_is_skip_guard_eval_unsafe_stance")
_get_code_callback = Private("torch._C._dynamo.eval_frame", "get_bytecode_debugger_callback")
_set_code_callback = Private("torch._C._dynamo.eval_frame", "set_bytecode_debugger_callback")

#: Finding causes costs about a millisecond, which a fast eager function should not pay for ever.
EXPLAINED_EAGER_CALLS = 1000
_LONGEST_PLAN = 64


class _CodeSink(threading.local):
    """Gives each thread the code objects that it runs from dynamo's cache.

    An exception in dynamo's callback aborts the process, and Ctrl-C can raise in any Python
    code. So calling this object runs only C: a property, a thread-local lookup, an append.
    """

    __call__ = property(operator.attrgetter("append"))
    append: Callable[[CodeType], None] = deque[CodeType](maxlen=0).append
    thread: "_Thread | None" = None


@dataclass(slots=True)
class _Plan:
    """Where to log a call that runs the same code as an earlier one, while nothing has changed."""

    journals: tuple[Journal, ...]
    runs: list[tuple[Journal, Run]]
    hooks_registered: int
    #: Keeps alive the code whose ids are this plan's key.
    codes: list[CodeType]


@dataclass(slots=True)
class _Target:
    """One compiled callable."""

    name: str
    alive: "weakref.ref[Any]"
    plans: dict[object, _Plan] = field(default_factory=dict)
    #: True while it is at the recompile limit, so that misses give no event to explain.
    at_limit: bool = False
    explained: int = 0


@dataclass(slots=True)
class _Thread:
    state: hub.ThreadState
    codes: list[CodeType] = field(default_factory=list)
    target: _Target | None = None
    began: int = 0
    #: False inside a call that a PyTensor or `jit` function opened.
    outermost: bool = True
    #: Why the call will miss, if its callable is at the limit.
    misses: list[Cause] | None = None


class Calls:
    def __init__(self, compiles: Compiles) -> None:
        self.compiles = compiles
        self.sink = _CodeSink()
        self.targets: dict[int, _Target] = {}
        self.sees_hits = False
        self.closed = False

    def install(self, patches: Patches) -> None:
        with hub.contained("Recording cache hits and eager calls"):
            if _get_code_callback() is None:
                patches.callback(_set_code_callback.get(), None)
                _set_code_callback(self.sink)
                self.sees_hits = True
            else:
                hub.note("Cache hits are not recorded while dynamo's bytecode debugger is on.")
        patches.callback(self._close)
        patches.replace(_before_call, self._stand_in)

    def _close(self) -> None:
        self.closed = True
        thread = self.sink.thread
        if thread is not None and thread.state.frame is not None:
            self._recover(thread, sys._getframe())
        self.targets.clear()

    def _stand_in(self, original: Callable[[], bool]) -> Callable[[], bool]:
        sink, targets, getframe, exception = self.sink, self.targets, sys._getframe, sys.exception
        handles = torch.utils.hooks.RemovableHandle

        def starting() -> bool:
            frame = getframe(1)
            variables = frame.f_locals
            try:
                thread = sink.thread or self._first_on_thread()
                state = thread.state
                if state.frame is not None and not self._recover(thread, frame):
                    return original()
                target = targets.get(id(variables.get("fn"))) or self._new_target(frame)
                if target is not None and not state.muted:
                    thread.target = target
                    thread.outermost = state.call is None
                    thread.misses = self._foresee(target, frame) if target.at_limit else None
                    thread.codes.clear()
                    # The wrapper runs its cleanups last, whether the call returned or raised.
                    variables["cleanups"].append(ending)
                    state.frame = frame
                    thread.began = perf_counter_ns()
            except Exception:
                with hub.contained("Noting the start of a call"):
                    raise
            except BaseException:
                # Ctrl-C here comes before the wrapper's own `try`, so undo its set-up for it.
                for cleanup in variables.get("cleanups", ()):
                    if cleanup is not ending:
                        cleanup()
                raise
            return original()

        def ending() -> None:
            now = perf_counter_ns()
            try:
                thread: Any = sink.thread
                state, codes = thread.state, thread.codes
                key = id(codes[0]) if len(codes) == 1 else tuple(map(id, codes))
                plan = thread.target.plans.get(key)
                if (
                    plan is not None
                    and state.call is None
                    and plan.journals is hub.journals
                    and plan.hooks_registered == handles.next_id
                    and exception() is None
                ):
                    for _, run in plan.runs:
                        if not run.open:
                            break
                    else:
                        state.frame = None
                        for journal, run in plan.runs:
                            journal.calls.repeat(run, now - thread.began)
                        return
                try:
                    self._end(thread, key, now - thread.began)
                finally:
                    state.frame, state.call = None, None if thread.outermost else state.call
            except Exception:
                with hub.contained("Logging a call"):
                    raise

        return starting

    def _first_on_thread(self) -> _Thread:
        thread = _Thread(hub.local.state)
        self.sink.append, self.sink.thread = thread.codes.append, thread
        return thread

    def _new_target(self, frame: FrameType) -> _Target | None:
        if self.closed or frame.f_code.co_name != entries.WRAPPER:
            return None
        callee = frame.f_locals["fn"]
        # A callback in C, because Python would drop a Ctrl-C that landed in one of its own.
        forget = functools.partial(self.targets.pop, id(callee))
        target = _Target(entries.display_name(callee), weakref.ref(callee, forget))
        self.targets[id(callee)] = target
        with hub.contained("Noticing the recompile limit"):
            target.at_limit = _is_at_limit(callee)
        return target

    def _recover(self, thread: _Thread, frame: FrameType) -> bool:
        """Closes a call that never reached its cleanups. False if `frame` is nested in it."""
        state = thread.state
        outer: FrameType | None = frame
        while outer is not None:
            if outer is state.frame:
                return False
            outer = outer.f_back
        if thread.outermost:
            call, state.call, state.frame = state.call, None, None
            call = call or hub.OpenCall()
            self.compiles.end_call()
            call.function = thread.target.name if thread.target else ""
            hub.log(call, 0, "The call raised before its end could be observed.")
        state.frame = None
        return True

    def _foresee(self, target: _Target, frame: FrameType) -> list[Cause] | None:
        """The call may change the values that make it miss, so they are read before it runs."""
        if target.explained >= EXPLAINED_EAGER_CALLS:
            return None
        with hub.contained("Explaining eager calls"):
            starting = _first_frame(frame)
            if starting and (earlier := entries.cache_entries(starting.code)):
                target.explained += 1
                if target.explained == EXPLAINED_EAGER_CALLS:
                    hub.note(
                        f"Only the first {EXPLAINED_EAGER_CALLS} calls of {target.name} after the "
                        "recompile limit are given causes."
                    )
                return causes.nearest(starting, earlier).causes
        return None

    def _end(self, thread: _Thread, key: object, nanoseconds: int) -> None:
        state, target, frame = thread.state, thread.target, thread.state.frame
        if target is None or frame is None:
            return
        call = state.call = state.call or hub.OpenCall()
        call.function = call.function or target.name
        error = _raised_in(frame)
        codes = list({id(code): code for code in thread.codes}.values())
        built = list(call.compilations)
        certain = False
        with hub.contained("Finding the entries that ran"):
            self._add_entries(call, codes, frame)
            certain = self.sees_hits and not self.compiles.thread.lost_track
        for compilation in self.compiles.end_call():
            if error:
                compilation.id = hub.unique_id(compilation.id)
                call.failed(compilation)
        if call.outcome == Outcome.EAGER and not codes and thread.misses:
            call.blame(retell(thread.misses))
        if built or call.causes:
            with hub.contained("Noticing the recompile limit"):
                target.at_limit = _is_at_limit(frame.f_locals["fn"])
        if not thread.outermost:
            return
        if not (certain or built or error):
            hub.note("Calls whose outcome could not be observed are left out.")
            return
        runs = hub.log(call, nanoseconds, error)
        repeats = not (built or error or call.causes or (target.at_limit and not codes))
        if repeats and len(thread.codes) <= _LONGEST_PLAN:
            hooks = torch.utils.hooks.RemovableHandle.next_id
            target.plans[key] = _Plan(hub.journals, runs, hooks, codes)

    def _add_entries(self, call: hub.OpenCall, codes: list[CodeType], frame: FrameType) -> None:
        starting = _first_frame(frame) if call.frontend is None else None
        values = starting.locals if starting else {}
        ran = [self.compiles.compilation_of(code, values) for code in codes]
        for code, compilation in zip(codes, ran, strict=True):
            if compilation is None or compilation in call.compilations:
                continue
            call.ran(compilation)
            if starting and torch.utils.hooks.RemovableHandle.next_id:
                with hub.contained("Noticing ignored hooks"):
                    report_ignored_hooks(code, compilation, values)
        call.compilations.sort(key=lambda each: ran.index(each) if each in ran else len(ran))


def _raised_in(frame: FrameType) -> str:
    """The exception leaving the frame. One that a caller is handling does not count."""
    error = sys.exception()
    if error is None:
        return ""
    leaving = error.__traceback__ is not None and error.__traceback__.tb_frame is frame
    return "" if frame.f_locals.get("call_succeeded", not leaving) else error_text(error)


def _first_frame(wrapper: FrameType) -> causes.Frame | None:
    variables = wrapper.f_locals
    first = entries.first_frame(variables["fn"])
    if first is None:
        return None
    function, bound = first
    try:
        values = entries.bind(function, (*bound, *variables["args"]), variables["kwargs"])
    except TypeError:
        return None  # The call itself raises the same.
    backend = entries.backend_of(variables["callback"])
    return causes.Frame(function.__code__, values, function.__globals__, backend, wrapper)


def _is_at_limit(callee: object) -> bool:
    first = entries.first_frame(callee)
    count = len(entries.cache_entries(first[0].__code__)) if first else 0
    return bool(count >= torch._dynamo.config.recompile_limit)
