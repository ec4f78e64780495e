"""The start and end of each call of a compiled callable. A cache hit takes only the fast path."""

import functools
import operator
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any

import torch

from inspector.dynamo import entries
from inspector.dynamo.compiles import Compiles, retell
from inspector.dynamo.limits import LimitWatch, starting_frame
from inspector.dynamo.surprises import report_ignored_hooks
from inspector.model import Cause, Journal, Outcome
from inspector.model.calls import Run
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private
from inspector.observe.values import error_text

# torch.compile's wrapper calls this with dynamo off: before the user's function, and after it.
_around_call = Private("torch._dynamo.eval_frame", "set_skip_guard_eval_unsafe")
_skip_code = Private("torch._dynamo.eval_frame", "skip_code")
_get_code_callback = Private("torch._C._dynamo.eval_frame", "get_bytecode_debugger_callback")
_set_code_callback = Private("torch._C._dynamo.eval_frame", "set_bytecode_debugger_callback")

_LONGEST_PLAN = 64
# A call's offset moves within its inline caches when Python specializes it.
_CALL_BYTES = 64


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
    runs: Sequence[tuple[Callable[[Run, int], None], Run]]
    hooks_registered: int
    #: Keeps alive the code whose ids are this plan's key.
    codes: list[CodeType]
    #: Set where the code alone does not tell calls apart. Reading the callable costs microseconds.
    callee: "weakref.ref[Any] | None"


@dataclass(slots=True)
class _Thread:
    state: hub.ThreadState
    codes: list[CodeType] = field(default_factory=list)
    began: int = 0
    #: False inside a call that a PyTensor or `jit` function opened.
    outermost: bool = True
    #: Why the call will miss, if its callable is at the recompile limit.
    misses: list[Cause] | None = None


class Calls:
    def __init__(self, compiles: Compiles) -> None:
        self.compiles = compiles
        self.sink = _CodeSink()
        self.plans: dict[object, _Plan] = {}
        self.limits = LimitWatch()
        self.sees_hits = False

    def install(self, patches: Patches) -> None:
        with hub.contained("Recording cache hits and eager calls"):
            if _get_code_callback() is None:
                patches.callback(_set_code_callback.get(), None)
                _set_code_callback(self.sink)
                self.sees_hits = True
            else:
                hub.note("Cache hits are not recorded while dynamo's bytecode debugger is on.")
        with hub.contained("Noticing the recompile limit"):
            self.limits.look_for_full_caches()
        patches.callback(self._close)
        patches.replace(_around_call, self._stand_in)

    def _close(self) -> None:
        thread = self.sink.thread
        if thread is not None and thread.state.frame is not None:
            self._recover(thread, sys._getframe())
            thread.state.frame = None
        self.plans.clear()

    def _stand_in(self, original: Callable[[bool], bool]) -> Callable[[bool], bool]:
        sink, plans, limits = self.sink, self.plans, self.limits
        getframe, exception = sys._getframe, sys.exception
        handles = torch.utils.hooks.RemovableHandle
        wrapper: CodeType | None = None
        first_half = 0

        def around_call(value: bool) -> bool:
            nonlocal wrapper, first_half
            frame = getframe(1)
            try:
                thread = sink.thread or self._first_on_thread()
                state = thread.state
                if state.frame is frame:
                    spent = perf_counter_ns() - thread.began
                    codes = thread.codes
                    key = id(codes[0]) if len(codes) == 1 else tuple(map(id, codes))
                    plan = plans.get(key)
                    if (
                        plan is not None
                        and state.call is None
                        and plan.journals is hub.journals
                        and plan.hooks_registered == handles.next_id
                        and exception() is None
                        and (plan.callee is None or plan.callee() is frame.f_locals["fn"])
                    ):
                        state.frame = None
                        for repeat, run in plan.runs:
                            repeat(run, spent)
                    else:
                        self._end(thread, frame, key, spent)
                elif frame.f_lasti < first_half if frame.f_code is wrapper else _is_start(frame):
                    if wrapper is None:
                        wrapper, first_half = frame.f_code, frame.f_lasti + _CALL_BYTES
                    if (state.frame is None or self._recover(thread, frame)) and not state.muted:
                        thread.outermost = state.call is None
                        thread.misses = limits.foresee(frame) if limits.reached else None
                        thread.codes.clear()
                        state.frame = frame
                        thread.began = perf_counter_ns()
            except Exception:
                with hub.contained("Recording a call"):
                    raise
            except BaseException:
                _clean_up_for(frame, original, value)
                raise
            return original(value)

        with hub.contained("Hiding our hook from dynamo"):
            _skip_code(around_call.__code__)
        return around_call

    def _first_on_thread(self) -> _Thread:
        thread = _Thread(hub.local.state)
        self.sink.append, self.sink.thread = thread.codes.append, thread
        return thread

    def _recover(self, thread: _Thread, frame: FrameType) -> bool:
        """Closes a call that raised before its end was seen. False if `frame` is nested in it."""
        state, stale = thread.state, thread.state.frame
        outer: FrameType | None = frame
        while outer is not None:
            if outer is stale:
                return False
            outer = outer.f_back
        state.frame = None
        if thread.outermost and stale is not None:
            call, state.call = state.call or hub.OpenCall(), None
            self.compiles.end_call()
            call.function = entries.display_name(stale.f_locals.get("fn"))
            hub.log(call, 0, "The call raised before its end could be observed.")
        return True

    def _end(self, thread: _Thread, frame: FrameType, key: object, nanoseconds: int) -> None:
        state = thread.state
        try:
            state.call = state.call or hub.OpenCall()
            self._complete(state.call, thread, frame, key, nanoseconds)
        finally:
            state.frame, state.call = None, None if thread.outermost else state.call

    def _complete(
        self, call: hub.OpenCall, thread: _Thread, frame: FrameType, key: object, nanoseconds: int
    ) -> None:
        callee = frame.f_locals["fn"]
        call.function = call.function or entries.display_name(callee)
        error = _raised_in(frame)
        codes = list({id(code): code for code in thread.codes}.values())
        built = list(call.compilations)
        certain = calls_modules = False
        with hub.contained("Finding the entries that ran"):
            calls_modules = self._add_entries(call, codes, frame)
            certain = self.sees_hits and not self.compiles.thread.lost_track
        for compilation in self.compiles.end_call():
            if error:
                compilation.id = hub.unique_id(compilation.id)
                call.failed(compilation)
        if call.outcome == Outcome.EAGER and not codes and thread.misses:
            call.blame(retell(thread.misses))
        if built or (call.causes and not thread.misses):
            self.plans.clear()  # A compile begins a new run in its lane.
            with hub.contained("Noticing the recompile limit"):
                self.limits.update(callee)
        if not thread.outermost:
            return
        if not (certain or built or error):
            hub.note("Calls whose outcome could not be observed are left out.")
            return
        runs = [(each.calls.repeat, run) for each, run in hub.log(call, nanoseconds, error)]
        repeats = not (built or error or call.causes or (self.limits.reached and not codes))
        if repeats and len(thread.codes) <= _LONGEST_PLAN:
            hooks = torch.utils.hooks.RemovableHandle.next_id
            # Another instance of a module runs the same code, but may have hooks of its own.
            exact = weakref.ref(callee) if calls_modules or not codes else None
            self.plans[key] = _Plan(hub.journals, runs, hooks, codes, exact)

    def _add_entries(self, call: hub.OpenCall, codes: list[CodeType], frame: FrameType) -> bool:
        """Adds the cached graphs that ran, and says whether hooks on modules had to be checked."""
        # Only a first sight and the check for hooks need the arguments, and binding them is slow.
        any_hooks = torch.utils.hooks.RemovableHandle.next_id > 0 and call.frontend is None
        values = functools.cache(lambda: getattr(starting_frame(frame), "locals", {}))
        ran = [self.compiles.compilation_of(code, values) for code in codes]
        calls_modules = False
        for code, compilation in zip(codes, ran, strict=True):
            if compilation is None or compilation in call.compilations:
                continue
            call.ran(compilation)
            if any_hooks:
                with hub.contained("Noticing ignored hooks"):
                    calls_modules |= report_ignored_hooks(code, compilation, values)
        call.compilations.sort(key=lambda each: ran.index(each) if each in ran else len(ran))
        return calls_modules


def _is_start(frame: FrameType) -> bool:
    is_wrapper = frame.f_code.co_name == entries.WRAPPER
    return is_wrapper and "prior_skip_guard_eval_unsafe" not in frame.f_locals


def _clean_up_for(wrapper: FrameType, original: Callable[[bool], bool], value: bool) -> None:
    """A Ctrl-C in our hook skips the rest of the wrapper's clean-up, so do it in its place."""
    variables = wrapper.f_locals
    if "prior_isolate_recompiles_id" in variables:
        original(value)
        restore = wrapper.f_globals["set_eval_frame_isolate_recompiles_id"]
        restore(variables["prior_isolate_recompiles_id"])
    for cleanup in variables.get("cleanups", ()):
        cleanup()


def _raised_in(frame: FrameType) -> str:
    """The exception leaving the frame. One that a caller is handling does not count."""
    error = sys.exception()
    if error is None:
        return ""
    leaving = error.__traceback__ is not None and error.__traceback__.tb_frame is frame
    return "" if frame.f_locals.get("call_succeeded", not leaving) else error_text(error)
