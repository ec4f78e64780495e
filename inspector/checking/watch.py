"""Compares some of a real run's calls with eager, on copies, while their state is in place."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from inspector.analysis.remedies.others import ReportMismatch, UseWorkaround
from inspector.checking.reference import Reference, require_memory
from inspector.checking.stages import NotCompared
from inspector.checking.subject import Build, Subject
from inspector.checking.torch import check
from inspector.compat.torch import callables, frames, private
from inspector.compat.torch.private import pytree
from inspector.dynamo import calls
from inspector.errors import InspectorError
from inspector.model import Accuracy, Compilation, Journal, Verdict, Watched
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.observe.upstream import MissingUpstream
from inspector.ops.writes import tensors_in
from inspector.rerun import lockstep
from inspector.rerun.accuracy import Compared
from inspector.rerun.capture import Settings
from inspector.rerun.copies import Copier, static_among
from inspector.rerun.float64 import is_plain
from inspector.rerun.runs import is_out_of_memory, released

KIND = "mismatch"
#: Later calls are compared at numbers that grow by this factor, within this share of the time.
_THINNING, _SHARE_OF_RUN = 1.5, 0.03
#: Loss scaling overflows on purpose, so after this many, such calls count against the share too.
_FREE_ALARMS = 3


@dataclass
class _Call:
    number: int
    compiled: Callable[..., Any]
    callee: Any
    args: Any
    kwargs: Any
    settings: Settings
    #: Whether it is one of those to compare, and whether its time counts against the share.
    is_chosen: bool = False
    is_sample: bool = False


@dataclass
class _Function:
    record: Watched
    calls: int = 0
    #: The calls up to this one are compared whatever that costs, and then the one at `due`.
    owed: int = 2
    due: float = 4
    seconds: float = 0.0
    alarms: int = 0
    #: `result` or `gradient`, while that is not finite.
    non_finite: set[str] = field(default_factory=set)
    weights: list[torch.Tensor] = field(default_factory=list)
    graphs: list[Compilation] = field(default_factory=list)
    #: For where its own entry cannot be used: a callee, and a build of that.
    twin: tuple[Any, Build] | None = None
    is_done: bool = False


class Watch:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._functions: dict[str, _Function] = {}
        #: By thread state, the open call. By function, the call whose backward pass is to come.
        self._open: dict[int, tuple[_Function, _Call]] = {}
        self._awaiting: dict[str, _Call] = {}
        self._began, self._spent = perf_counter(), 0.0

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
            self._functions[name] = _Function(Watched(name))
            self._journal.watched.append(self._functions[name].record)
        function = self._functions[name]
        function.calls += 1
        if function.is_done:
            return
        compiled = frames.compiled_callable(wrapper)
        call = _Call(function.calls, compiled, callee, args, kwargs, Settings.now())
        call.is_sample = call.number > function.owed
        call.is_chosen = not call.is_sample or (call.number >= function.due and self._can(function))
        self._open[id(hub.local.state)] = function, call
        if call.is_chosen:
            function.due = call.number * _THINNING
            with self._guarded(function, call):
                # The call may compile, and then be compared after it has written to these.
                copier = Copier(tensors_only=True, kept=static_among((args, kwargs)))
                call.args, call.kwargs = pytree.tree_map_only(torch.Tensor, copier, (args, kwargs))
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
        try:
            results = tensors_in(frames.result_of(wrapper))
        except MissingUpstream:
            results = []
            self._journal.note("This torch does not show a call's result, so NaNs go unnoticed.")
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
            if self._awaiting and not (state.muted or state.wrapper):
                with hub.contained("Checking gradients"):
                    self._after_backward()
            return gradients

        private.skip_code(run_backward.__code__)
        return run_backward

    def _after_backward(self) -> None:
        """The backward graphs are compiled by now, and no optimizer has moved the weights yet."""
        while self._awaiting and not private.in_backward():
            name, call = self._awaiting.popitem()
            function = self._functions[name]
            gradients = [each.grad for each in function.weights]
            is_alarm = self._turns(function, call, "gradient", gradients)
            if (is_alarm or call.is_chosen) and not function.is_done:
                with self._guarded(function, call):
                    self._compare(function, call, gradients=True, alarm="gradient" * is_alarm)

    def _can(self, function: _Function) -> bool:
        return self._spent + function.seconds < _SHARE_OF_RUN * (perf_counter() - self._began)

    def _turns(self, function: _Function, call: _Call, what: str, values: list[Any]) -> bool:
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
    def _guarded(self, function: _Function, call: _Call) -> Iterator[None]:
        """Whatever goes wrong here, the program goes on."""
        began, function.is_done = perf_counter(), True
        with hub.contained("Checking a call"), hub.muted(), call.settings.applied():
            try:
                yield
                function.is_done = function.record.verdict == Verdict.WRONG
            except Exception as reason:
                told = str(reason).rpartition("cannot be checked: ")[2].rstrip(".")
                if is_out_of_memory(reason):
                    told = "it ran out of memory"
                    self._free(function, call, reason)
                elif not isinstance(reason, InspectorError | NotCompared):
                    raise
                name, record = function.record.function, function.record
                note = f"`{name}` was not compared from call {call.number} on: {told}."
                record.message = record.message or note
                self._journal.note(note)
        if call.number >= function.owed:  # Earlier ones may have compiled a twin.
            function.seconds = perf_counter() - began
            self._spent += function.seconds * call.is_sample

    def _free(self, function: _Function, call: _Call, error: Exception) -> None:
        """The program's own call comes next, and needs the memory."""
        if function.twin:
            function.twin[1].close()
        call.args, call.kwargs, function.twin = (), {}, None
        released(error)
        gc.collect()

    def _compare(
        self,
        function: _Function,
        call: _Call,
        *,
        gradients: bool = False,
        may_compile: bool = True,
        alarm: str = "",
    ) -> None:
        subject = Subject(call.compiled)
        _require_safety(subject)
        reference = Reference(subject, call.args, call.kwargs, gradients=gradients, quote=False)
        reference.comparer.measures_all = call.number < function.owed
        function.weights = reference.sandbox.weights
        found = self._run(function, call, reference, may_compile)
        if found is None:
            return
        record = function.record
        record.calls += [call.number] * (call.number not in record.calls)
        if found.how:
            if not reference.is_repeatable():
                raise NotCompared("eager itself gives another result each time it is called")
            self._report(function, call, found, gradients)
            return
        if record.verdict != Verdict.ROUNDING:
            record.verdict = Verdict.EQUAL if found.is_equal else Verdict.ROUNDING
        if reference.comparer.measures_all or found.improvement:
            record.results = found.accuracies
        where = f"In call {call.number} of `{record.function}`"
        if found.improvement and not record.message:
            record.message = f"{where}, eager is the less accurate side: {found.improvement}."
        elif alarm and reference.eager.has_mutations:
            self._journal.note(
                f"{where}, a {alarm} was not finite. The call had written to its state by then, "
                "so whether eager does the same is not known."
            )
        elif alarm:
            self._journal.note(
                f"{where}, a {alarm} was not finite. Made again, the call agrees with eager."
            )

    def _run(
        self, function: _Function, call: _Call, reference: Reference, may_compile: bool
    ) -> Compared | None:
        """None if the call has no graph to compare yet."""
        try:
            if reference.draws_as_cached and (found := reference.compare_hit()):
                return found
            if function.twin is None and may_compile:
                function.twin = call.callee, Build(reference.subject, reference.subject.backend)
            if function.twin and function.twin[0] is call.callee:
                is_wanted = may_compile or not reference.draws_as_cached
                return reference.compare_build(function.twin[1]) if is_wanted else None
        except (NotCompared, MissingUpstream):
            raise
        except Exception as error:
            require_memory(error)
            if may_compile:  # Otherwise the real call is about to raise the same.
                raise NotCompared(f"made again, it raises {type(error).__name__}") from error
        return None

    def _report(self, function: _Function, call: _Call, found: Compared, gradients: bool) -> None:
        record = function.record
        result = check(call.compiled, call.args, call.kwargs, gradients=gradients, quote=False)
        is_located = result.verdict == Verdict.WRONG
        told = result.message if is_located else f"{found.how}. A fresh compile does not."
        record.verdict, record.results = Verdict.WRONG, found.accuracies
        record.message = f"Call {call.number} of `{record.function}` differs from eager. {told}"
        record.workaround, record.workaround_cost = result.workaround, result.workaround_cost
        graphs = function.graphs
        record.nodes = [replace(each, compilation=_holder(each, graphs)) for each in result.nodes]
        location = result.node.location if is_located and result.node else None
        shown = next((each.compilation for each in record.nodes if each.departs), graphs[0].id)
        remedy = UseWorkaround(record.workaround) if record.workaround else ReportMismatch(None)
        self._journal.report(remedy.finding(KIND, record.message, 0.0, location, shown))


def _require_safety(subject: Subject) -> None:
    if lockstep.has_several_ranks():
        raise NotCompared("it runs on several ranks, which a second run may leave waiting")
    if subject.has_cuda_graphs:
        raise NotCompared("with CUDA graphs, a second run overwrites the results of the first")
    if private.in_transform():
        raise NotCompared("it is called inside a transform of `torch.func`")


def _holder(value: Accuracy, graphs: list[Compilation]) -> str:
    """The id of the real compilation that has the node."""
    for graph in graphs:
        nodes = graph.stages["dynamo"].nodes if "dynamo" in graph.stages else []
        if any((each.name, each.location) == (value.name, value.location) for each in nodes):
            return graph.id
    return ""
