"""Compares one call of a real run with eager, and keeps each function's verdict."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from inspector.analysis.remedies.others import ReportMismatch, UseWorkaround
from inspector.checking.ranks import Schedule
from inspector.checking.reference import Reference, require_memory
from inspector.checking.stages import NotCompared
from inspector.checking.subject import Build
from inspector.checking.torch import check
from inspector.compat.torch.private import pytree
from inspector.model import Accuracy, Compilation, Journal, Verdict, Watched
from inspector.observe.upstream import MissingUpstream
from inspector.rerun.accuracy import Compared
from inspector.rerun.capture import Settings
from inspector.rerun.copies import Copier, static_among

KIND = "mismatch"
NOT_MET = "It communicates, and the ranks made no later call that all of them could compare."


@dataclass
class WatchedCall:
    number: int
    compiled: Callable[..., Any]
    callee: Any
    args: Any
    kwargs: Any
    settings: Settings
    #: Whether it is one of those to compare, and whether its time counts against the share.
    is_chosen: bool = False
    is_sample: bool = False

    def copy_arguments(self) -> None:
        given = self.args, self.kwargs
        copier = Copier(tensors_only=True, kept=static_among(given))
        self.args, self.kwargs = pytree.tree_map_only(torch.Tensor, copier, given)


@dataclass
class WatchedFunction:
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
    #: Whether only all ranks together can make its calls again, and whether DDP or FSDP is why.
    communicates: bool = False
    is_wrapped: bool = False
    #: By grad mode, the calls at which the ranks meet.
    schedules: dict[bool, Schedule] = field(default_factory=dict)
    #: How many backward passes had run before its latest call with gradients.
    forward_at: int | None = None


def judge(
    journal: Journal,
    function: WatchedFunction,
    call: WatchedCall,
    reference: Reference,
    found: Compared,
    alarm: str = "",
) -> None:
    """Adds a comparison to the function's verdict, and reports a mismatch."""
    record = function.record
    if record.message == NOT_MET:
        record.message = ""
    record.calls += [call.number] * (call.number not in record.calls)
    if found.how:
        if not reference.is_repeatable():
            raise NotCompared("eager itself gives a different result each time it is called")
        _report(journal, function, call, found, reference.gradients)
        return
    if record.verdict != Verdict.ROUNDING:
        record.verdict = Verdict.EQUAL if found.is_equal else Verdict.ROUNDING
    if reference.comparer.measures_all or found.improvement:
        record.results = found.accuracies
    where = f"In call {call.number} of `{record.function}`"
    if found.improvement and not record.message:
        record.message = f"{where}, eager is the less accurate side: {found.improvement}."
    elif alarm and reference.eager.has_mutations:
        journal.note(
            f"{where}, a {alarm} was not finite. The call had written to its state by then, "
            "so whether eager does the same is not known."
        )
    elif alarm:
        journal.note(
            f"{where}, a {alarm} was not finite. When repeated, the call agrees with eager."
        )


def compare(
    function: WatchedFunction, call: WatchedCall, reference: Reference, may_compile: bool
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
            raise NotCompared(f"when repeated, it raises {type(error).__name__}") from error
    return None


def _report(
    journal: Journal, function: WatchedFunction, call: WatchedCall, found: Compared, gradients: bool
) -> None:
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
    journal.report(remedy.finding(KIND, record.message, 0.0, location, shown))


def _holder(value: Accuracy, graphs: list[Compilation]) -> str:
    """The id of the real compilation that has the node."""
    for graph in graphs:
        nodes = graph.stages["dynamo"].nodes if "dynamo" in graph.stages else []
        if any((each.name, each.location) == (value.name, value.location) for each in nodes):
            return graph.id
    return ""
