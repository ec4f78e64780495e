"""`inspector.tune` and `Trial.apply` for torch, and what every way into a search shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any

import torch

from inspector.compat.torch import callables, private
from inspector.dynamo.calls import unwatched
from inspector.errors import InspectorError
from inspector.model import Journal, Trial, Tuning
from inspector.rerun import lockstep
from inspector.rerun.capture import Capture
from inspector.rerun.interrupts import Interrupts, OutOfTime, limited
from inspector.rerun.runs import freeing
from inspector.tracing.arguments import require_callable, require_initialized
from inspector.tracing.specialize import Specialized
from inspector.tuning.contest import TorchContest, workshop
from inspector.tuning.goal import Goal
from inspector.tuning.search import Search
from inspector.tuning.settings import recipe_for
from inspector.tuning.subject import Subject
from inspector.tuning.workload import Workload


@contextmanager
def searching() -> Iterator[Interrupts]:
    """Ctrl-C ends the block quietly, since each search has then kept its best so far."""
    interrupts = Interrupts()
    with (
        freeing(),
        suppress(KeyboardInterrupt),
        interrupts.searching(),
        unwatched(),
        workshop(),
        lockstep.together(),
    ):
        yield interrupts


@contextmanager
def contest_of(workload: Workload, tuning: Tuning, deadline: float) -> Iterator[TorchContest]:
    try:
        with lockstep.together(), limited(deadline - perf_counter()):
            contest = TorchContest(workload, tuning.calls is not None)
    except OutOfTime:
        raise InspectorError(
            f"{workload.name} cannot be tuned: the time ran out in its first call, in eager mode."
        ) from None
    except (lockstep.OutOfStep, lockstep.RankError) as error:
        raise InspectorError(f"{workload.name} cannot be tuned: {error}.") from None
    with contest:
        yield contest


@lockstep.session(at_once=True)
def tune(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backward: bool,
    goal: Goal,
    journal: Journal,
    on_change: Callable[[], None],
) -> None:
    """Gives `journal` the tuning, and the graphs of its baseline."""
    deadline = goal.deadline
    workload = _of_call(fn, args, kwargs, backward)
    tuning = Tuning(workload.name, calls=goal.calls, allow=goal.allow)
    with searching() as interrupts, contest_of(workload, tuning, deadline) as contest:
        if backward and not contest.has_gradients:
            raise InspectorError(
                f"{workload.name} has no backward pass to tune: no result requires a gradient."
            )
        if contest.facts.has_grad and not (backward or contest.facts.writes_weights):
            tuning.notes += [_WITH_GRAD] * contest.has_graph
        journal.tunings.append(tuning)
        try:
            Search(contest, tuning, deadline, on_change).run(interrupts)
        finally:
            journal.compilations += contest.journal.compilations
            journal.breaks += contest.journal.breaks
            journal.environment |= contest.journal.environment
    if not tuning.trials:
        raise KeyboardInterrupt


_WITH_GRAD = (
    "Gradients are on, but no backward pass was timed. For inference, tune under "
    "`torch.no_grad()`, which lets weights be frozen. For training, pass `backward=True`."
)


def _of_call(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], backward: bool) -> Workload:
    require_callable(fn, "tune")
    if isinstance(fn, Specialized):
        raise InspectorError(
            "tune searches torch.compile's settings. Pass it the original function, without `jit`."
        )
    subject = Subject.of(fn)
    for model in subject.models.values():
        for module in model.modules():
            require_initialized(module)
    plain = private.uncompiled_module(fn)
    if callables.is_compiled(plain) and not isinstance(plain, torch.nn.Module):
        plain = callables.original(plain)
    name = callables.display_name(plain)
    if subject.is_generation or subject.given.startswith("optimizer."):
        name = f"{type(plain.__self__).__name__}.{plain.__name__}"
    try:
        call = Capture().copy_call(fn, plain, tuple(args), dict(kwargs))
    except InspectorError as error:
        raise InspectorError(f"{name} cannot be tuned: {error}.") from None
    call.function, call.has_backward = name, backward
    if any(each.is_meta for each in (*args, *kwargs.values()) if torch.is_tensor(each)):
        raise InspectorError(
            f"{name} runs on `meta`, where nothing is computed, so there is nothing to time."
        )
    return Workload(
        name, [call], lambda _: subject, subject, with_sizes_seen=callables.is_compiled(fn)
    )


def apply(trial: Trial, fn: Any) -> Any:
    require_callable(fn, "apply")
    return recipe_for(Subject.of(fn, trial._keywords), trial.settings).run()
