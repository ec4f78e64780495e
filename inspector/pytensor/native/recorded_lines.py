"""Times the nodes of the functions that a profiled recording spent most in, once it has ended."""

import multiprocessing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

from pytensor.printing import Print

from inspector.model import Journal, Outcome, Profile
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.pytensor import functions, graphs, node_times
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Graph
from inspector.pytensor.native import entries, fused_ops, timing

#: Timing a function's nodes costs a compile, so it must have this share of the calls' time.
_LEAST_SHARE = 0.1
#: A sampler spends its time here, though its chains may make those calls in other processes.
_SAMPLED = "logp_dlogp"
_MOST_KEPT = 200
_LIBRARIES = ("pytensor.", "pymc.")
#: These Ops are PyTensor's, and run the user's code or wait for the user.
_CALLBACKS = ("FromFunctionOp", "PdbBreakpoint", "JAXOp")


def keep(fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Keeps the inputs of a function's first call, for each recording that profiles."""
    if multiprocessing.parent_process():
        return  # A sampler ends its workers without waiting for a compile.
    for journal in hub.journals:
        kept = None if journal.samples is None else journal.samples.finishers
        if kept is not None and id(fn.vm) not in kept and len(kept) < _MOST_KEPT:
            kept[id(fn.vm)] = partial(_finish, fn, functions.bind(fn, *deepcopy((args, kwargs))))


def _finish(fn: Function, inputs: list[Any], journal: Journal) -> None:
    name, own = functions.name(fn), [each.id for each in entries.of(fn).by_signature.values()]
    if not _is_worth_timing(name, own, journal):
        return
    named = [each for each in journal.profiles if each.function == name]
    profile = next((each for each in named if set(each.compilations) <= set(own)), None)
    # It may have had no steady call here, or its calls were averaged with a namesake's.
    filled = profile or Profile(name, compilations=[c for c in own if journal.compilation(c)])
    if reason := _why_not_again(fn) or _add_nodes(filled, fn, inputs):
        note = f"Its nodes were not timed, since {reason}. `inspector.profile` times them."
        for each in named:
            each.note = each.note if each.lines else note
    elif profile is None:
        journal.profiles.append(filled)


def _is_worth_timing(name: str, own: list[str], journal: Journal) -> bool:
    hits = [run for run in journal.calls.runs if run.call.outcome == Outcome.HIT]
    spent = sum(run.seconds for run in hits if any(c.id in own for c in run.call.compilations))
    namesakes = [each.id for each in journal.compilations if each.function == name]
    is_sampled = name == _SAMPLED and any(each in own for each in namesakes[-1:])
    return is_sampled or spent > _LEAST_SHARE * sum(run.seconds for run in hits)


def _add_nodes(profile: Profile, fn: Function, inputs: list[Any]) -> str:
    """Returns why they could not be timed, if so."""
    cells = zip(inputs, fn.input_storage, strict=True)
    explicit = [value for value, cell in cells if not cell.implicit]
    try:
        with _shared_as(fn, inputs), warnings.catch_warnings(action="ignore"):
            if (timed := timing.by_node(fn, partial(fn, *explicit), inputs)) is None:
                return "its linker has no per-node timer"
            inside = fused_ops.measure(fn, inputs, timed[0])
    except Exception as error:
        return f"another call raises {error_text(error, lines=1)}"
    profile.seconds = profile.seconds or timed[1]
    node_times.add_measured(profile, functions.source_map(fn), *timed, inside)
    profile.note = "Its nodes were timed after the run, on the inputs of its first call."
    return ""


def _why_not_again(fn: Function) -> str:
    """Why more calls could change what the program sees or does. Empty if they cannot."""
    for node in graphs.every_node(Graph.of(fn.maker.fgraph)):
        op = graphs.core_op(node)
        is_foreign = not type(op).__module__.startswith(_LIBRARIES)
        if is_foreign or isinstance(op, Print) or type(op).__name__ in _CALLBACKS:
            return f"`{type(op).__name__}` may not be safe to run again"
    if any(each.borrow for each in fn.maker.outputs):
        return "another call would overwrite its results"
    if any(each.mutable and not each.implicit for each in fn.maker.inputs):
        return "it may overwrite its arguments"
    return ""


@contextmanager
def _shared_as(fn: Function, inputs: list[Any]) -> Iterator[None]:
    """Shared variables are as they were in that call, since later values may not fit its inputs."""
    cells = {i: each.storage for i, each in enumerate(fn.input_storage) if each.implicit}
    before = {index: cell[0] for index, cell in cells.items()}
    try:
        for index, cell in cells.items():
            cell[0] = inputs[index]
        with functions.updates_undone(fn):
            yield
    finally:
        for index, cell in cells.items():
            cell[0] = before[index]
