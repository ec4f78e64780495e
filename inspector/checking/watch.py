"""Chooses which of a real run's calls to compare with eager, while their state is in place."""

import gc
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from inspector.checking.ranks import Schedule
from inspector.checking.reference import Reference
from inspector.checking.stages import NotCompared
from inspector.checking.subject import Subject
from inspector.checking.watched_calls import NOT_MET, WatchedCall, WatchedFunction, compare, judge
from inspector.compat.torch import callables, collectives, distributed, frames, private
from inspector.dynamo import calls
from inspector.errors import InspectorError
from inspector.model import Journal, Verdict, Watched
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.observe.upstream import MissingUpstream
from inspector.ops.writes import tensors_in
from inspector.rerun import lockstep
from inspector.rerun.capture import Settings
from inspector.rerun.float64 import is_plain
from inspector.rerun.runs import is_out_of_memory, released
from inspector.rerun.snapshot import Snapshot

#: Later calls are compared at numbers that grow by this factor, within this share of the time.
_THINNING, _SHARE_OF_RUN = 1.5, 0.03
#: Loss scaling overflows on purpose, so after this many, such calls count against the share too.
_FREE_ALARMS = 3


class Watch:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._functions: dict[str, WatchedFunction] = {}
        #: By thread state, the open call. By function, the call whose backward pass is to come.
        self._open: dict[int, tuple[WatchedFunction, WatchedCall]] = {}
        self._awaiting: dict[str, WatchedCall] = {}
        #: By function, a call that the ranks compare together after the next backward pass.
        self._deferred: dict[str, WatchedCall] = {}
        self._began, self._spent = perf_counter(), 0.0
        self._backward_passes = 0

    def install(self, patches: Patches) -> None:
        patches.enter_context(calls.watched_by(self))
        patches.replace(private.run_backward, self._noting_backward)
        patches.callback(self._close)

    def _close(self) -> None:
        for function in self._functions.values():
            if function.twin:
                function.twin[1].close()

    def began(self, wrapper: FrameType) -> None:
        self._open.pop(id(hub.local.state), None)
        if hub.local.state.call or callables.tracing_operator(sources.frames(wrapper.f_back)):
            return  # PyTensor or an operator makes this call, and not the user.
        callee, args, kwargs = frames.call_of(wrapper)
        name = callables.display_name(callee)
        if name not in self._functions:
            self._functions[name] = WatchedFunction(Watched(name))
            self._journal.watched.append(self._functions[name].record)
        function = self._functions[name]
        function.calls += 1
        if function.is_done:
            function.forward_at = None
            return
        compiled = frames.compiled_callable(wrapper)
        call = WatchedCall(function.calls, compiled, callee, args, kwargs, Settings.now())
        has_grad = call.settings.has_grad
        if has_grad not in function.schedules:
            function.schedules[has_grad] = Schedule(name, has_grad, _THINNING)
        schedule = function.schedules[has_grad]
        schedule.calls += 1
        if function.communicates and schedule.is_due() and lockstep.has_several_ranks():
            with self._guarded(function, call):
                self._compare_or_defer(function, call)
        if has_grad:
            function.forward_at = self._backward_passes
        if function.communicates:
            self._open[id(hub.local.state)] = function, call
            return
        call.is_sample = call.number > function.owed
        call.is_chosen = not call.is_sample or (call.number >= function.due and self._can(function))
        self._open[id(hub.local.state)] = function, call
        if call.is_chosen:
            function.due = call.number * _THINNING
            with self._guarded(function, call):
                # The call may compile, and then be compared after it has written to these.
                call.copy_arguments()
                if function.graphs:
                    self._compare(function, call, may_compile=False)

    def ended(self, wrapper: FrameType, call: hub.OpenCall, error: str) -> None:
        if error:
            self._open.pop(id(hub.local.state), None)
        elif call.compilations and (begun := self._open.get(id(hub.local.state))):
            begun[1].is_chosen, begun[1].is_sample = True, False
            begun[0].owed = begun[1].number + 1

    def closed(self, wrapper: FrameType, logged: hub.OpenCall) -> None:
        begun = self._open.pop(id(hub.local.state), None)
        if begun is None or begun[0].is_done or not logged.compilations:
            return
        function, call = begun
        function.graphs = list(logged.compilations)
        if function.communicates:
            function.schedules[call.settings.has_grad].is_owed |= call.is_chosen
            return
        try:
            results = tensors_in(frames.result_of(wrapper))
        except MissingUpstream:
            results = []
            self._journal.note(
                "This torch version does not expose a call's result, so NaNs go unnoticed."
            )
        is_alarm = self._turns(function, call, "result", results)
        if is_alarm or (call.is_chosen and call.number not in function.record.calls):
            with self._guarded(function, call):
                self._compare(function, call, alarm="result" * is_alarm)
        if call.settings.has_grad:
            self._awaiting[function.record.function] = call

    def _noting_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            gradients = original(*args, **kwargs)
            state = hub.local.state
            if not state.muted:
                self._backward_passes += 1
            if (self._awaiting or self._deferred) and not (state.muted or state.wrapper):
                with hub.contained("Checking gradients"):
                    self._after_backward()
            return gradients

        private.skip_code(run_backward.__code__)
        return run_backward

    def _after_backward(self) -> None:
        """The backward graphs are compiled by now, and no optimizer has moved the weights yet."""
        while self._deferred and not private.in_backward():
            name, call = self._deferred.popitem()
            if not (function := self._functions[name]).is_done:
                with self._guarded(function, call):
                    self._compare_on_all_ranks(function, call)
        while self._awaiting and not private.in_backward():
            name, call = self._awaiting.popitem()
            function = self._functions[name]
            gradients = [each.grad for each in function.weights]
            is_alarm = self._turns(function, call, "gradient", gradients)
            if (is_alarm or call.is_chosen) and not (function.is_done or function.communicates):
                with self._guarded(function, call):
                    self._compare(function, call, gradients=True, alarm="gradient" * is_alarm)

    def _can(self, function: WatchedFunction) -> bool:
        return self._spent + function.seconds < _SHARE_OF_RUN * (perf_counter() - self._began)

    def _turns(
        self, function: WatchedFunction, call: WatchedCall, what: str, values: list[Any]
    ) -> bool:
        """Whether the values have just stopped being finite, and there is time to look."""
        if private.in_transform():
            return False
        with private.no_dispatch_modes():
            floats = [each.detach() for each in values if is_plain(each) and each.itemsize > 1]
            size = torch.nn.utils.get_total_norm([t for t in floats if t.is_floating_point()])
        if is_finite := math.isfinite(size):
            function.non_finite.discard(what)
        if is_finite or what in function.non_finite:
            return False
        function.non_finite.add(what)
        function.alarms += 1
        call.is_sample = function.alarms > _FREE_ALARMS and not call.is_chosen
        return not call.is_sample or self._can(function)

    @contextmanager
    def _guarded(self, function: WatchedFunction, call: WatchedCall) -> Iterator[None]:
        """Whatever goes wrong here, the program goes on."""
        began, function.is_done = perf_counter(), True
        with hub.contained("Checking a call"), hub.muted(), call.settings.applied():
            try:
                yield
                function.is_done = function.record.verdict == Verdict.WRONG
            except lockstep.Communicates:
                function.communicates, function.is_done = True, False
                if not function.record.calls:
                    function.record.message = NOT_MET
            except Exception as reason:
                told = str(reason).rpartition("cannot be checked: ")[2].rstrip(".")
                if is_out_of_memory(reason):
                    told = "it ran out of memory"
                    self._free(function, call, reason)
                elif not isinstance(reason, InspectorError | NotCompared | lockstep.RankError):
                    raise
                name, record = function.record.function, function.record
                note = f"`{name}` was not compared from call {call.number} on: {told}."
                record.message = note if record.message in ("", NOT_MET) else record.message
                self._journal.note(note)
        if call.number >= function.owed:  # Earlier ones may have compiled a twin.
            function.seconds = perf_counter() - began
            self._spent += function.seconds * call.is_sample

    def _free(self, function: WatchedFunction, call: WatchedCall, error: Exception) -> None:
        """The program's own call comes next, and needs the memory."""
        if function.twin:
            function.twin[1].close()
        call.args, call.kwargs, function.twin = (), {}, None
        released(error)
        gc.collect()

    def _compare(
        self,
        function: WatchedFunction,
        call: WatchedCall,
        *,
        gradients: bool = False,
        may_compile: bool = True,
        alarm: str = "",
    ) -> None:
        """Compares on this rank alone. It raises `Communicates` if that cannot be done."""
        subject = Subject(call.compiled)
        _require_safety(subject)
        if lockstep.has_several_ranks():
            reached = _reached_by(subject, call)
            # DDP and FSDP cannot be stopped at a collective: they would take it for done.
            if collectives.are_wrapped(reached.modules):
                function.is_wrapped = True
                raise lockstep.Communicates("it runs under DDP or FSDP")
            if any(map(_is_freed, reached.of_type(torch.Tensor))):
                self._journal.note(
                    f"The gradients of `{function.record.function}` were not compared: "
                    "FSDP frees its weights in the backward pass."
                )
                return
        with lockstep.solo():
            reference = Reference(subject, call.args, call.kwargs, gradients=gradients, quote=False)
            reference.comparer.measures_all = call.number < function.owed
            function.weights = reference.sandbox.weights
            if found := compare(function, call, reference, may_compile):
                judge(self._journal, function, call, reference, found, alarm)

    def _compare_or_defer(self, function: WatchedFunction, call: WatchedCall) -> None:
        """Finds a time between steps, since DDP and FSDP keep state from forward to backward."""
        name = function.record.function
        if name in self._deferred:
            return
        modules = _reached_by(Subject(call.compiled), call).modules
        function.is_wrapped |= collectives.are_wrapped(modules)
        if not collectives.is_inside_fsdp(modules):
            self._compare_on_all_ranks(function, call)
        elif call.settings.has_grad:
            call.copy_arguments()
            self._deferred[name] = call
        else:
            schedule = function.schedules[False]
            schedule.due = schedule.calls * _THINNING

    def _compare_on_all_ranks(self, function: WatchedFunction, call: WatchedCall) -> None:
        schedule, call.is_sample = function.schedules[call.settings.has_grad], True
        if not schedule.meet():
            if schedule.is_given_up:
                mode = "" if call.settings.has_grad else " without gradients"
                self._journal.note(
                    f"`{function.record.function}` was not compared{mode} from call {call.number} "
                    "on: it communicates, and the ranks do not reach its calls together."
                )
            return
        with lockstep.session(at_once=True, is_patient=True):
            is_amid_step = private.in_backward() or any(
                each.is_wrapped and each.forward_at == self._backward_passes
                for each in self._functions.values()
            )
            has_gradients = call.settings.has_grad and self._backward_passes > 0
            own = schedule.is_owed, self._can(function), is_amid_step, has_gradients
            owed, can, amid_step, gradients = zip(*lockstep.gathered(own), strict=True)
            if not (any(owed) or all(can)):
                return
            if any(amid_step):
                schedule.retry()
                return
            call.is_sample = not any(owed)
            subject = Subject(call.compiled)
            _require_safety(subject)
            reference = Reference(
                subject, call.args, call.kwargs, gradients=all(gradients), quote=False
            )
            reference.comparer.measures_all = any(owed)
            if found := compare(function, call, reference, not reference.draws_as_cached):
                schedule.compared()
                judge(self._journal, function, call, reference, found)
            else:
                schedule.retry()


def _require_safety(subject: Subject) -> None:
    if lockstep.has_several_ranks() and threading.current_thread() is not threading.main_thread():
        raise NotCompared("it runs on several ranks, and not in the main thread")
    if subject.has_cuda_graphs:
        raise NotCompared("with CUDA graphs, a second run overwrites the results of the first")
    if private.in_transform():
        raise NotCompared("it is called inside a transform of `torch.func`")


def _reached_by(subject: Subject, call: WatchedCall) -> Snapshot:
    """What a call can reach. It refuses one that runs inside FSDP's own forward pass."""
    roots = {"self": subject.target.fn, "args": call.args, "kwargs": call.kwargs}
    reached = Snapshot(roots, most_bytes=0)
    if distributed.has_gathered_weights(reached.modules):
        raise NotCompared("it runs between FSDP's hooks, on weights that are freed after it")
    return reached


def _is_freed(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()
