"""The start and end of each call of a compiled callable. A cache hit takes only the fast path."""

import functools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from sys import exception
from time import perf_counter_ns, time_ns
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from inspector.compat.torch import callables, cudagraphs, entries, frames, hits, modules, private
from inspector.dynamo import bypasses, hidden_recompiles, skips
from inspector.dynamo.bypasses import Bypasses
from inspector.dynamo.compiles import Compiles, translate
from inspector.dynamo.hazards import report_ignored_hooks
from inspector.dynamo.plans import CodeSink, Plan, Thread
from inspector.model import Location, Outcome, Skip, SkipKind
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.observe.values import error_text
from inspector.torch_trace.parsers.cudagraphs import parse_skip

_LONGEST_PLAN = 64
#: Stands for the wrapper's frame, and finds it, in a call that has not needed it so far.
_UNSEEN = frames.calling_wrapper


class Watcher(Protocol):
    """Sees the frame of torch's wrapper around each outermost call, while dynamo is off."""

    def began(self, wrapper: FrameType) -> None: ...

    def ended(self, wrapper: FrameType, call: hub.OpenCall, error: str) -> None: ...

    def closed(self, wrapper: FrameType, call: hub.OpenCall) -> None:
        """The call is logged, so other compiled calls may now be made."""


#: While there is one, no call takes the fast path.
watchers: list[Watcher] = []


def _set_watchers(*present: Watcher) -> None:
    watchers[:] = present
    hub.ask_for_slow_path(Watcher, bool(present))


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    try:
        _set_watchers(*watchers, watcher)
        yield
    finally:
        _set_watchers(*(each for each in watchers if each is not watcher))


@contextmanager
def unwatched() -> Iterator[None]:
    """For calls that are made only to be timed, whose number differs from run to run."""
    paused = list(watchers)
    _set_watchers()
    try:
        yield
    finally:
        _set_watchers(*paused, *watchers)


class Calls:
    def __init__(self, compiles: Compiles) -> None:
        self.compiles = compiles
        self.sink = CodeSink()
        self._hooks_checked: deque[tuple[int, ...]] = deque(maxlen=_LONGEST_PLAN)
        #: Holds `thread`. A subclass could give that a default, but is slower to read.
        self._local = threading.local()
        self.plans: dict[object, Plan] = {}
        self.limits = compiles.limits
        self.bypasses = Bypasses()
        self.sees_hits = False
        self._report_to: Callable[[hits.Sink], None] = lambda _: None

    def install(self, patches: Patches) -> None:
        with hub.contained("Recording cache hits and eager calls"):
            # Until a second thread runs compiled code, nothing has to ask which thread ran it.
            self._report_to = hits.report_to(self._first_on_thread().codes.append, patches)
            self.sees_hits = True
        with hub.contained("Detecting the recompile limit"):
            self.limits.look_for_full_caches()
        with hub.contained(bypasses.FEATURE):
            self.bypasses.install(patches)
        cudagraphs.on_skip(patches, self._cudagraph_skipped)
        patches.callback(self._close)
        patches.callback(hub.on_change.remove, self._forget_plans)
        hub.on_change.append(self._forget_plans)
        if private.before_no_frames.exists():
            patches.replace(private.before_no_frames, _keeping_the_frame)
        patches.replace(private.after_call, self._after_call)
        patches.replace(private.before_call, self._before_call)
        if frames.is_called_elsewhere():
            self._expect_threads()

    def _cudagraph_skipped(self, message: str) -> None:
        if self.compiles.thread.running:
            return  # The compile's metrics tell of it.
        call, thread, skip = hub.current(), self._thread(), parse_skip(message)
        ran = thread.codes[-1:] if call and thread else []
        if ran and (compilation := self.compiles.compilation_of(ran[0], dict)):
            compilation._add_cudagraph_skip(skip)
        else:
            hub.note(f"A backward graph runs without CUDA graphs: {skip.reason}.")

    def _close(self) -> None:
        thread = self._thread()
        if thread is not None and thread.state.wrapper is not None:
            self._recover(thread, sys._getframe())
            thread.state.wrapper = None
        self._forget_plans()

    # `sys._getframe`, `id` and `f_code` each run every audit hook, and from Python 3.12 on torch's
    # dependency filelock installs one. So a repeated hit uses them only to check its callee.
    def _before_call(self, original: Callable[[], bool]) -> Callable[[], bool]:
        local, slow_path = self._local, hub.slow_path

        def before_call() -> bool:
            try:
                try:
                    thread = local.thread
                except AttributeError:
                    thread = self._first_on_thread()
                state = thread.state
                if state.wrapper is None and not slow_path:
                    thread.codes.clear()
                    state.wrapper = _UNSEEN
                    state.began = perf_counter_ns()
                else:
                    self._begin(thread, sys._getframe(1))
            except BaseException as error:
                _contain(error, sys._getframe(1))
            return original()

        _hide(before_call)
        return before_call

    def _after_call(self, original: Callable[[int], None]) -> Callable[[int], None]:
        local, handles = self._local, torch.utils.hooks.RemovableHandle

        def after_call(depth: int) -> None:
            try:
                try:
                    thread = local.thread
                except AttributeError:
                    thread = self._first_on_thread()
                state, plan = thread.state, thread.plan
                spent = perf_counter_ns() - state.began
                if (
                    state.wrapper is _UNSEEN
                    and (thread.codes == plan.codes or (plan := thread.advance()))
                    and plan.hooks_registered == handles.next_id
                    and exception() is None
                    and (plan.callee is None or plan.callee() is frames.callee_of(sys._getframe(1)))
                ):
                    state.wrapper = None
                    plan.append([plan.index, time_ns(), spent])
                elif state.wrapper is not None:
                    self._end(thread, sys._getframe(1), spent)
            except BaseException as error:
                _contain(error, sys._getframe(1))
            finally:
                original(depth)

        _hide(after_call)
        return after_call

    def _thread(self) -> Thread | None:
        return getattr(self._local, "thread", None)

    def _expect_threads(self) -> None:
        self._report_to(self.sink)
        self.bypasses.stop()

    def _first_on_thread(self) -> Thread:
        self._expect_threads()
        thread = Thread(state := hub.local.state)
        # An earlier recording may have closed in the middle of this thread's call.
        state.wrapper = None
        state.call = state.call if state.call and state.call.is_enclosing else None
        self.sink.append, self._local.thread = thread.codes.append, thread
        return thread

    def _begin(self, thread: Thread, frame: FrameType) -> None:
        modules.detach_watchers()
        state = thread.state
        is_nested = state.wrapper is not None and not self._recover(thread, frame)
        if is_nested or state.muted or not frames.is_wrapper(frame):
            return
        thread.misses = self.limits.foresee(frame) if self.limits.watched else None
        for watcher in watchers:
            watcher.began(frame)
        thread.codes.clear()
        state.wrapper = frame
        state.began = perf_counter_ns()

    def _forget_plans(self) -> None:
        for plan in list(self.plans.values()):
            plan.forget()
        self.plans.clear()

    def _recover(self, thread: Thread, frame: FrameType) -> bool:
        """Closes a call that raised before its end was seen. False if `frame` is nested in it."""
        state, stale = thread.state, thread.state.frame
        if any(each is stale for each in sources.frames(frame)):
            return False
        state.wrapper = thread.misses = None
        if stale is not None and not (state.call and state.call.is_enclosing):
            call, state.call = state.call or hub.OpenCall(), None
            self.compiles.end_call()
            call.function = self.compiles.names.of(frames.callee_of(stale))
            hub.log(call, state.began, 0, "The call raised before its end could be observed.")
        return True

    def _end(self, thread: Thread, frame: FrameType, nanoseconds: int) -> None:
        state = thread.state
        if state.wrapper is not _UNSEEN and state.wrapper is not frame:
            return  # It is nested in the open call.
        plan = self.plans.get(thread.key())
        if (
            plan is not None
            and not (state.call or watchers or _has_raised(frame))
            and plan.journals is hub.journals
            and plan.hooks_registered == torch.utils.hooks.RemovableHandle.next_id
            and (plan.callee is None or plan.callee() is frames.callee_of(frame))
        ):
            state.wrapper = thread.misses = None
            thread.follow(plan)
            plan.repeat(thread.codes, nanoseconds, (time_ns() - nanoseconds) // 1000)
            self.bypasses.resume()
            return
        call = state.call or hub.OpenCall()
        try:
            state.wrapper, state.call = frame, call
            self._complete(call, thread, frame, nanoseconds)
        finally:
            state.wrapper = thread.misses = None
            state.call = call if call.is_enclosing else None
        for watcher in list(watchers):  # One may leave as it hears this.
            watcher.closed(frame, call)
        self.bypasses.resume()

    def _complete(
        self, call: hub.OpenCall, thread: Thread, frame: FrameType, nanoseconds: int
    ) -> None:
        callee = frames.callee_of(frame)
        call.function = call.function or self.compiles.names.of(callee)
        error = error_text(raised) if _has_raised(frame) and (raised := exception()) else ""
        for watcher in watchers:
            watcher.ended(frame, call, error)
        if error and _ends_recomputation(exception()):
            error = ""
        if error:
            call.raised_at = _users_line(exception())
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
            with hub.contained("Detecting the recompile limit"):
                self.limits.ran_eagerly(callee, call)
        if built or (call.causes and not thread.misses):
            self._forget_plans()  # A compile begins a new run in its lane.
            with hub.contained("Detecting the recompile limit"):
                self.limits.update(callee)
        if call.is_enclosing:
            return
        if not (certain or built or error):
            hub.note("Calls whose outcome could not be observed are left out.")
            return
        skip = None
        with hub.contained("Explaining calls that ran no graph"):
            skip = self._skip(call, frame, callee, bool(codes or error))
        logged = hub.log(call, thread.state.began, nanoseconds, error)
        runs = [(each.calls, run) for each, run in logged]
        is_read = False
        with hub.contained(hidden_recompiles.FEATURE):
            is_read = hidden_recompiles.read(call, codes, frame)
        # What switched compiling off may end before the next call, which then has another reason.
        is_passing = skip is not None and skip.kind != SkipKind.AFTER_DISPATCH_MODE
        repeats = not (built or error or is_passing or watchers or is_read)
        repeats = repeats and not (call.causes and (codes or not thread.misses))
        if repeats and len(thread.codes) <= _LONGEST_PLAN:
            hooks = torch.utils.hooks.RemovableHandle.next_id
            # Another instance of a module runs the same code, but may have hooks of its own.
            varies = calls_modules or not codes or self.compiles.names.is_shared(callee)
            exact = weakref.ref(callee) if varies else None
            plan = Plan(hub.journals, runs, hooks, codes or thread.misses, exact)
            # Code objects compare by content, and only the name of a graph makes that unique.
            plan.is_plain = len(runs) == 1 and any(map(entries.has_graph, codes))
            if replaced := self.plans.get(key := thread.key()):
                replaced.forget()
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
        hooks = torch.utils.hooks.RemovableHandle.next_id
        any_hooks = hooks > 0 and call.frontend is None
        if watchers and any_hooks:
            # A watched call follows no plan, which would spare a repeat this check.
            sight = hooks, id(frames.callee_of(frame)), *map(id, (hub.journals, *codes))
            any_hooks = sight not in self._hooks_checked
            self._hooks_checked.append(sight)
        values = functools.cache(lambda: getattr(frames.starting_frame(frame), "locals", {}))
        ran = [self.compiles.compilation_of(code, values) for code in codes]
        calls_modules = False
        for code, compilation in zip(codes, ran, strict=True):
            if compilation is None or compilation in call.compilations:
                continue
            call.ran(compilation)
            if any_hooks:
                with hub.contained("Detecting ignored hooks"):
                    calls_modules |= report_ignored_hooks(code, compilation, values)
        call.compilations.sort(key=lambda each: ran.index(each) if each in ran else len(ran))
        return calls_modules


def _contain(error: BaseException, wrapper: FrameType) -> None:
    if not isinstance(error, Exception):
        # A Ctrl-C in our hook would skip the rest of the wrapper's clean-up.
        frames.finish_clean_up(wrapper)
    with hub.contained("Recording a call"):
        raise error


def _hide(hook: Callable[..., object]) -> None:
    with hub.contained("Hiding inspector's hook from dynamo"):
        private.skip_code(hook.__code__)


def _keeping_the_frame(original: Callable[[], Any]) -> Callable[[], Any]:
    """The call will not be seen to end, and only its frame can tell later whose call it was."""

    def keep() -> Any:
        hub.current()
        return original()

    return keep


def _has_raised(frame: FrameType) -> bool:
    """Whether an exception is leaving the frame. One that a caller is handling does not count."""
    error = exception()
    if error is None:
        return False
    leaving = error.__traceback__ is not None and error.__traceback__.tb_frame is frame
    return not frames.has_returned(frame, not leaving)


def _ends_recomputation(error: BaseException | None) -> bool:
    """Whether it is the signal with which a checkpoint ends a call early, which is no failure."""
    return private.stop_recomputing.exists() and type(error) is private.stop_recomputing.get()


def _users_line(error: BaseException | None) -> Location | None:
    """Nothing for Ctrl-C and its like, which are no fault of a line."""
    stack = sources.passed_through(error) if isinstance(error, Exception) else []
    line = sources.editable_frame(stack)
    return sources.locate(*line) if line and sources.is_users(line[0]) else None
