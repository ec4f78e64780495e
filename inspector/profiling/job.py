"""Splits a job's wall time, and times each function once beside eager mode, while the job runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from inspector.analysis.profiles import profiles
from inspector.compat.torch import callables, cudagraphs, frames
from inspector.dynamo import calls
from inspector.errors import InspectorError
from inspector.model import BreakKind, Job, Journal, Outcome
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.rerun import lockstep
from inspector.rerun.capture import Capture
from inspector.rerun.isolation import apart, cached_only
from inspector.rerun.replay import time_pair
from inspector.rerun.timing import Call, Paired
from inspector.rerun.variant import EagerRun, Variant, staged

#: A measurement takes this long or about so many calls, and must fit the allowance.
_SECONDS, _CALLS = 0.3, 40
_FREE_SECONDS, _SHARE_OF_RUN = 2.0, 0.03
#: Calls take the slow path only while they are looked at, so it ends after so many in vain.
_PATIENCE = 20
#: At any other break, code runs that may reach outside the process.
_HARMLESS = (BreakKind.DATA_BRANCH, BreakKind.ITEM, BreakKind.DYNAMIC_SHAPE, BreakKind.SIDE_EFFECT)
#: A function with less than this share of the calls' time need not be timed.
_NEGLIGIBLE = 0.05


class BesideEager(ExitStack):
    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal, self._began, self._spent = journal, perf_counter(), 0.0
        #: By function: eager beside compiled, or why that cannot be timed.
        self._found: dict[str, Paired | str] = {}
        self._watching, self._patience = self.enter_context(ExitStack()), 0
        self._lock = threading.Lock()
        self.look()

    def look(self) -> None:
        """Has the next calls looked at, if a function is still to be timed. For any thread."""
        called = {run.call.function for run in list(self._journal.calls.runs)}
        with self._lock:
            if not self._patience and (not called or called - self._found.keys()):
                self._patience = _PATIENCE
                self._watching.enter_context(calls.watched_by(self))

    def began(self, wrapper: FrameType) -> None:
        callee, args, kwargs = frames.call_of(wrapper)
        name = callables.display_name(callee)
        if name not in self._found and not hub.local.state.call and self._is_due(name):
            began = perf_counter()
            with hub.contained("Timing eager mode"), hub.muted():
                try:
                    self._found[name] = self._time(
                        name, frames.compiled_callable(wrapper), callee, args, kwargs
                    )
                except InspectorError as reason:
                    self._found[name] = str(reason)
                except Exception as error:
                    # A call that would compile is no fair sample, and a later one may do.
                    if "fail_on_recompile" not in str(error):
                        self._found[name] = f"a copy of it raises {error_text(error, lines=1)}"
            self._spent += perf_counter() - began

    def ended(self, wrapper: FrameType, call: hub.OpenCall, error: str) -> None:
        pass

    def closed(self, wrapper: FrameType, call: hub.OpenCall) -> None:
        with self._lock:
            self._patience = max(self._patience - 1, 0)
            if not self._patience:
                self._watching.close()

    def _is_due(self, name: str) -> bool:
        runs = (run for run in self._journal.calls.runs if run.call.function == name)
        hits = [run for run in runs if run.call.outcome == Outcome.HIT]
        count, allowance = sum(run.count for run in hits), _FREE_SECONDS - self._spent
        allowance += _SHARE_OF_RUN * (perf_counter() - self._began)
        return count > 1 and _CALLS * sum(run.seconds for run in hits) / count < allowance

    def _time(self, name: str, compiled: Any, callee: Any, args: Any, kwargs: Any) -> Paired:
        if any(
            each.function == name and each.kind not in _HARMLESS for each in self._journal.breaks
        ):
            raise InspectorError("it has a graph break at code that may not be safe to run again")
        if lockstep.has_several_ranks():
            raise InspectorError("it runs on several ranks, which a replay may leave waiting")
        call = Capture().copy_call(compiled, callee, args, kwargs)
        if cudagraphs.are_used_by(call.backend):
            raise InspectorError("another run of its CUDA graph would overwrite its results")
        own = (each for each in profiles(self._journal) if each.function == name)
        call.has_backward = call.settings.has_grad and any(each.backward for each in own)
        with apart():
            eager = EagerRun(call, Variant())
        if eager.outcome.error:
            raise eager.outcome.error
        if eager.sandbox.files:
            raise InspectorError("it writes a file")

        @contextmanager
        def trial(fn: Any, stance: Callable[[], AbstractContextManager[Any]]) -> Iterator[Call]:
            with staged(call, Variant()), stance(), eager.on_copies(fn) as timed:
                yield timed

        uncompiled = partial(trial, callee, partial(torch.compiler.set_stance, "force_eager"))
        cached = partial(trial, compiled, partial(cached_only, must_hit=True))
        return time_pair([eager], uncompiled, cached, _SECONDS)

    def job(self, seconds: float) -> Job:
        """For a recording that has ended, after so many seconds."""
        journal = self._journal
        compiling = sum(each.seconds for each in journal.compilations)
        by_function = dict(self._call_seconds())
        # Past the recompile limit a call runs eagerly anyway.
        uncompiled = sum(map(journal.eager_seconds, by_function))
        total = sum(by_function.values()) + uncompiled
        # On a GPU the calls overlap the other work.
        calling = min(total, max(seconds - compiling - self._spent, 0.0))
        eager = [uncompiled] * 3
        for name, own in by_function.items():
            found = self._found.get(
                name, "it made too few calls to time eager mode without slowing the job"
            )
            if isinstance(found, str) and (own > _NEGLIGIBLE * total or not total):
                note = f"`{name}` was not timed in eager mode, since {found}"
                return Job(seconds, compiling, calling, self._spent, note=note)
            ratios = (1.0, 1.0, 1.0) if isinstance(found, str) else (found.ratio, *found.spread)
            eager = [old + own * ratio for old, ratio in zip(eager, ratios, strict=True)]
        middle, low, high = (each * calling / (total or 1) for each in eager)
        return Job(seconds, compiling, calling, self._spent, middle, (low, high))

    def _call_seconds(self) -> Iterator[tuple[str, float]]:
        """By function, the time of the calls that ran a graph, without compiling."""
        timed = {each.function: each for each in self._journal.profiles}
        for name in dict.fromkeys(run.call.function for run in self._journal.calls.runs):
            runs = [run for run in self._journal.calls.runs if run.call.function == name]
            steady = [run for run in runs if run.call.outcome in (Outcome.HIT, Outcome.EAGER)]
            each = sum(run.seconds for run in steady) / (sum(run.count for run in steady) or 1)
            # A recorded call ends before its backward pass, and before a GPU has done its work.
            if name in timed and (timed[name].backward or runs[0].call.is_launch_time):
                each = max(each, timed[name].seconds or 0.0)
            yield name, each * sum(run.count for run in runs if run.call.outcome != Outcome.EAGER)
