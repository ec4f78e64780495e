"""The start and end of each call of a compiled callable. A cache hit takes only the fast path."""

import functools
import operator
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter_ns, time_ns
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from inspector.compat.torch import callables, cudagraphs, frames, hits, private
from inspector.dynamo import bypasses, skips
from inspector.dynamo.bypasses import Bypasses
from inspector.dynamo.compiles import Compiles, translate
from inspector.dynamo.hazards import report_ignored_hooks
from inspector.model import Cause, Journal, Location, Outcome, Skip, SkipKind
from inspector.model.calls import Run
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.observe.values import error_text
from inspector.torch_trace.parsers.cudagraphs import parse_skip

_LONGEST_PLAN = 64


class Watcher(Protocol):
    """Sees the frame of torch's wrapper around each outermost call, while dynamo is off."""

    def began(self, wrapper: FrameType) -> None: ...

    def ended(self, wrapper: FrameType, function: str, error: str) -> None: ...


#: While there is one, no call takes the fast path.
watchers: list[Watcher] = []


@contextmanager
def unwatched() -> Iterator[None]:
    """For calls that are made only to be timed, whose number differs from run to run."""
    paused, watchers[:] = list(watchers), []
    try:
        yield
    finally:
        watchers[:0] = paused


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
    runs: Sequence[tuple[Callable[[Run, int, int], None], Run]]
    hooks_registered: int
    #: Keeps alive the code, or for an eager call the causes, whose ids are this plan's key.
    keyed: object
    #: Set where the code alone does not tell calls apart. Reading the callable costs microseconds.
    callee: "weakref.ref[Any] | None"
    #: Set if the call runs one graph, so that its next repeat needs no key.
    only_code: CodeType | None


@dataclass(slots=True)
class _Thread:
    state: hub.ThreadState
    codes: list[CodeType] = field(default_factory=list)
    #: False inside a call that a PyTensor or `jit` function opened.
    outermost: bool = True
    #: Why the call will miss, if its callable is at the recompile limit.
    misses: list[Cause] | None = None
    #: The plan of its last call.
    plan: _Plan | None = None


def _key(thread: _Thread) -> object:
    return tuple(map(id, thread.codes)) or id(thread.misses)


class Calls:
    def __init__(self, compiles: Compiles) -> None:
        self.compiles = compiles
        self.sink = _CodeSink()
        self.plans: dict[object, _Plan] = {}
        self.limits = compiles.limits
        self.bypasses = Bypasses()
        self.sees_hits = False
        #: Where torch's wrapper calls the hook, before the function and after it has returned.
        #: Python copies a `finally` block, so after an exception the hook is called elsewhere.
        #: They are learned again when Python specializes the wrapper, which moves them.
        self._starts_at = self._returns_at = -1

    def install(self, patches: Patches) -> None:
        with hub.contained("Recording cache hits and eager calls"):
            hits.report_to(self.sink, patches)
            self.sees_hits = True
        with hub.contained("Noticing the recompile limit"):
            self.limits.look_for_full_caches()
        with hub.contained(bypasses.FEATURE):
            self.bypasses.install(patches)
        cudagraphs.on_skip(patches, self._cudagraph_skipped)
        patches.callback(self._close)
        patches.replace(private.around_call, self._stand_in)

    def _cudagraph_skipped(self, message: str) -> None:
        if self.compiles.thread.running:
            return  # The compile's metrics tell of it.
        call, thread, skip = hub.current(), self.sink.thread, parse_skip(message)
        ran = thread.codes[-1:] if call and thread else []
        if ran and (compilation := self.compiles.compilation_of(ran[0], dict)):
            compilation._add_cudagraph_skip(skip)
        else:
            hub.note(f"A backward graph runs without CUDA graphs: {skip.reason}.")

    def _close(self) -> None:
        thread = self.sink.thread
        if thread is not None and thread.state.frame is not None:
            self._recover(thread, sys._getframe())
            thread.state.frame = None
        self._forget_plans()

    def _stand_in(self, original: Callable[[bool], bool]) -> Callable[[bool], bool]:
        sink, handles = self.sink, torch.utils.hooks.RemovableHandle

        # `sys._getframe`, `id` and `f_code` each run every audit hook, and from Python 3.12 on
        # torch's dependency filelock installs one. So a repeated hit uses just one of them.
        def around_call(value: bool) -> bool:
            try:
                thread = sink.thread or self._first_on_thread()
                state = thread.state
                frame = state.frame
                if frame is None or frame.f_lasti != self._returns_at:
                    caller = sys._getframe(1)
                    if (
                        frame is None
                        and caller.f_lasti == self._starts_at
                        and not (state.muted or state.call or watchers)
                        and not (self.limits.reached or self.bypasses.has_layers)
                    ):
                        thread.outermost, thread.misses, state.frame = True, None, caller
                        thread.codes.clear()
                        state.began = perf_counter_ns()
                    else:
                        self._begin_or_end(thread, caller)
                else:
                    spent = perf_counter_ns() - state.began
                    codes, plan = thread.codes, thread.plan
                    if plan is None or len(codes) != 1 or codes[0] is not plan.only_code:
                        plan = thread.plan = self.plans.get(_key(thread))
                    if (
                        plan is not None
                        and state.call is None
                        and plan.journals is hub.journals
                        and plan.hooks_registered == handles.next_id
                        and (plan.callee is None or plan.callee() is frames.callee_of(frame))
                    ):
                        state.frame = None
                        started = (time_ns() - spent) // 1000
                        for repeat, run in plan.runs:
                            repeat(run, spent, started)
                    else:
                        self._end(thread, frame, spent)
            except Exception:
                with hub.contained("Recording a call"):
                    raise
            except BaseException:
                # A Ctrl-C in our hook would skip the rest of the wrapper's clean-up.
                frames.finish_clean_up(sys._getframe(1), functools.partial(original, value))
                raise
            return original(value)

        with hub.contained("Hiding our hook from dynamo"):
            private.skip_code(around_call.__code__)
        return around_call

    def _first_on_thread(self) -> _Thread:
        thread = _Thread(hub.local.state)
        self.sink.append, self.sink.thread = thread.codes.append, thread
        return thread

    def _begin_or_end(self, thread: _Thread, frame: FrameType) -> None:
        state = thread.state
        if state.frame is frame:
            spent = perf_counter_ns() - state.began
            if sys.exception() is None:
                self._returns_at = frame.f_lasti
            self._end(thread, frame, spent)
        elif frame.f_lasti == self._starts_at or (
            frame.f_lasti != self._returns_at and frames.is_before_call(frame)
        ):
            self._starts_at = frame.f_lasti
            if (state.frame is None or self._recover(thread, frame)) and not state.muted:
                thread.outermost = state.call is None
                thread.misses = self.limits.foresee(frame) if self.limits.reached else None
                if self.bypasses.has_layers:
                    self.bypasses.release_layers()
                for watcher in watchers:
                    watcher.began(frame)
                thread.codes.clear()
                state.frame = frame
                state.began = perf_counter_ns()

    def _forget_plans(self) -> None:
        for plan in list(self.plans.values()):
            plan.only_code = plan.keyed = None  # A thread may still hold it as its last.
        self.plans.clear()

    def _recover(self, thread: _Thread, frame: FrameType) -> bool:
        """Closes a call that raised before its end was seen. False if `frame` is nested in it."""
        state, stale = thread.state, thread.state.frame
        if any(each is stale for each in sources.frames(frame)):
            return False
        state.frame = None
        if thread.outermost and stale is not None:
            call, state.call = state.call or hub.OpenCall(), None
            self.compiles.end_call()
            call.function = self.compiles.names.of(frames.callee_of(stale))
            hub.log(call, state.began, 0, "The call raised before its end could be observed.")
        return True

    def _end(self, thread: _Thread, frame: FrameType, nanoseconds: int) -> None:
        state = thread.state
        try:
            state.call = state.call or hub.OpenCall()
            self._complete(state.call, thread, frame, nanoseconds)
        finally:
            state.frame, state.call = None, None if thread.outermost else state.call

    def _complete(
        self, call: hub.OpenCall, thread: _Thread, frame: FrameType, nanoseconds: int
    ) -> None:
        callee = frames.callee_of(frame)
        call.function = call.function or self.compiles.names.of(callee)
        error = _raised_in(frame)
        for watcher in watchers:
            watcher.ended(frame, call.function, error)
        if error:
            call.raised_at = _users_line(sys.exception())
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
            call.blame(translate(thread.misses))
            with hub.contained("Noticing the recompile limit"):
                self.limits.ran_eagerly(callee, call)
        if built or (call.causes and not thread.misses):
            self._forget_plans()  # A compile begins a new run in its lane.
            with hub.contained("Noticing the recompile limit"):
                self.limits.update(callee)
        if not thread.outermost:
            return
        if not (certain or built or error):
            hub.note("Calls whose outcome could not be observed are left out.")
            return
        skip = None
        with hub.contained("Explaining calls that ran no graph"):
            skip = self._skip(call, frame, callee, bool(codes or error))
        logged = hub.log(call, thread.state.began, nanoseconds, error)
        runs = [(each.calls.repeat, run) for each, run in logged]
        # What switched compiling off may end before the next call, which then has another reason.
        is_passing = skip is not None and skip.kind != SkipKind.AFTER_DISPATCH_MODE
        repeats = not (built or error or is_passing or watchers)
        repeats = repeats and not (call.causes and (codes or not thread.misses))
        if repeats and len(thread.codes) <= _LONGEST_PLAN:
            hooks = torch.utils.hooks.RemovableHandle.next_id
            # Another instance of a module runs the same code, but may have hooks of its own.
            varies = calls_modules or not codes or self.compiles.names.is_shared(callee)
            exact = weakref.ref(callee) if varies else None
            only = codes[0] if len(thread.codes) == 1 else None
            plan = _Plan(hub.journals, runs, hooks, codes or thread.misses, exact, only)
            if replaced := self.plans.get(key := _key(thread)):
                replaced.only_code = None
            self.plans[key] = plan

    def _skip(self, call: hub.OpenCall, frame: FrameType, callee: object, ran: bool) -> Skip | None:
        if (module := callables.module_behind(callee)) is not None:
            self.bypasses.watch(module)
        if skip := skips.of_operator(frame):
            call.function, call.outcome, call.causes = skip.function, Outcome.EAGER, []
            for compilation in call.compilations:
                compilation.function, compilation.causes = skip.function, ()
                compilation.shares_with = ""
        elif not (ran or call.causes or call.compilations):
            skip = skips.of_eager_call(call.function, callee)
        if skip:
            hub.add_skip(skip)
        return skip

    def _add_entries(self, call: hub.OpenCall, codes: list[CodeType], frame: FrameType) -> bool:
        """Adds the cached graphs that ran, and says whether hooks on modules had to be checked."""
        # Only a first sight and the check for hooks need the arguments, and binding them is slow.
        any_hooks = torch.utils.hooks.RemovableHandle.next_id > 0 and call.frontend is None
        values = functools.cache(lambda: getattr(frames.starting_frame(frame), "locals", {}))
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


def _raised_in(frame: FrameType) -> str:
    """The exception leaving the frame. One that a caller is handling does not count."""
    error = sys.exception()
    if error is None:
        return ""
    leaving = error.__traceback__ is not None and error.__traceback__.tb_frame is frame
    return "" if frames.has_returned(frame, not leaving) else error_text(error)


def _users_line(error: BaseException | None) -> Location | None:
    """Nothing for Ctrl-C and its like, which are no fault of a line."""
    stack = sources.passed_through(error) if isinstance(error, Exception) else []
    line = sources.editable_frame(stack)
    return sources.locate(*line) if line and sources.is_users(line[0]) else None
