"""Tunes all that a script or a cell compiled, on top of its fixes, and edits its source."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from time import perf_counter
from typing import Any

import torch

from inspector.analysis.tunings import is_decided
from inspector.compat.torch import callables
from inspector.errors import InspectorError
from inspector.fixing import sites as places
from inspector.fixing.edits.edit import Unproven
from inspector.fixing.search import Fixed
from inspector.fixing.source import Project
from inspector.fixing.version import Program, Version
from inspector.model import Journal, Tuning
from inspector.rerun import lockstep
from inspector.rerun.capture import Capture, CapturedCall, outline_of
from inspector.tuning import serving, sites
from inspector.tuning.capture import WholeCapture
from inspector.tuning.entry import contest_of, searching
from inspector.tuning.facts import Habits
from inspector.tuning.goal import Goal
from inspector.tuning.search import Search
from inspector.tuning.settings import Edits
from inspector.tuning.subject import Subject
from inspector.tuning.workload import Workload

#: Each workload gets at least this share of an equal part of the time.
_LEAST_SHARE = 0.3
#: Of a served function's time, this share is kept for trying restarts.
_FOR_RESTARTS = 0.3


@dataclass
class _Part:
    workload: Workload
    site: Any
    #: What its calls took in the run.
    seconds: float = 0.0
    tuning: Tuning | None = None


@lockstep.session(at_once=True)
def tune(
    capture: Capture,
    fixed: Fixed,
    journal: Journal,
    goal: Goal,
    on_change: Callable[[], None],
    *,
    is_cut_short: bool = False,
) -> Project:
    """Adds the tunings to the run's journal, and gives the source with fixes and winners."""
    assert isinstance(capture, WholeCapture)
    parts = [] if fixed.was_interrupted else list(_Finder(capture, fixed, journal).parts())
    parts = lockstep.common(parts, lambda each: each.workload.name)
    for part in parts:
        part.seconds = lockstep.largest(part.seconds)
    total = sum(each.seconds for each in parts) or 1.0
    shares = [each.seconds / total + _LEAST_SHARE / len(parts) for each in parts]
    with searching() as interrupts:
        # The least first, since what they leave of their time goes to the others.
        for share, part in sorted(zip(shares, parts, strict=True), key=lambda pair: pair[0]):
            workload, now = part.workload, perf_counter()
            seconds = (goal.deadline - now) * share / sum(shares)
            shares.remove(share)
            calls = None if is_cut_short else sum(each.count for each in workload.calls)
            tuning = Tuning(workload.name, calls=calls, allow=goal.allow)
            try:
                with contest_of(workload, tuning, now + seconds) as contest:
                    journal.tunings.insert(0, tuning)
                    part.tuning, is_served = tuning, serving.is_served(contest)
                    searching_ends = now + seconds * (1 - _FOR_RESTARTS * is_served)
                    Search(contest, tuning, searching_ends, on_change).run(interrupts)
                    if is_served:
                        serving.add(contest, tuning, now + seconds, on_change)
            except InspectorError as error:
                journal.note(str(error))
    return _with_winners(fixed.edited, parts)


def _has_new_settings(tuning: Tuning) -> bool:
    is_new = bool(tuning.best.settings.keys() - {Edits.key})
    return is_new and is_decided(tuning.best, tuning.baseline, tuning.calls)


def _with_winners(project: Project, parts: list[_Part]) -> Project:
    flags: dict[str, list[Tuning]] = defaultdict(list)
    for part in sorted(parts, key=lambda each: getattr(each.site, "order", ("", 0)), reverse=True):
        tuning = part.tuning
        if tuning and tuning.trials and _has_new_settings(tuning):
            recipe = part.workload.recipe(tuning.best.settings)
            try:
                project = part.site.written(project, recipe)
            except Unproven as reason:
                tuning.notes.append(f"It is not in the patch, so paste its code. {reason}")
                continue
            for line in recipe.flag_lines():
                flags[line].append(tuning)
    for line, tunings in reversed(flags.items()):
        if not line.startswith("import "):
            try:
                home = line.partition(" = ")[0].rpartition(".")[0]
                project = sites.with_flags(project, [f"import {home}", line])
            except Unproven as reason:
                tunings[0].notes.append(f"`{line}` is not in the patch. {reason}")
    return project


class _Finder:
    """Sorts a run's calls into workloads: by use of `torch.compile`, by model and by optimizer."""

    def __init__(self, capture: WholeCapture, fixed: Fixed, journal: Journal) -> None:
        self._capture, self._fixed, self._journal = capture, fixed, journal
        self._edits = Version(Program(fixed.original), fixed.edited) if fixed.repair.proof else None
        self._sites = places.compile_sites(fixed.original, fixed.places)
        self._seconds: Counter[str] = Counter()
        for run in journal.calls.runs:
            self._seconds[run.call.function] += run.seconds  # type: ignore[assignment]
        # A flag of torch's holds for every function, so all of them must be fit for it.
        inference = [each for each in capture.calls if not each.settings.has_grad]
        self._changes_weights = capture.changed_weights(inference) or bool(capture.refused)

    def parts(self) -> Iterator[_Part]:
        capture, journal = self._capture, self._journal
        for name, reason in capture.refused.items():
            journal.note(f"`{name}` cannot be tuned: {reason}.")
        groups: dict[object, list[CapturedCall]] = defaultdict(list)
        for call in capture.calls:
            if journal.is_generated(call.function):
                journal.note(f"To tune `{call.function}`, pass it to `inspector.tune`.")
            elif call.function not in capture.refused and not call.has_raised:
                groups[self._site_of(call) or id(call.backend)].append(call)
        for generation in capture.generations.values():
            inner = [k for k, calls in groups.items() if calls[0].function in generation.functions]
            if generation.calls:
                yield self._generating([*generation.calls.values()], [groups.pop(k) for k in inner])
        yield from map(self._compiling, groups.values())
        reached = {each for c in capture.calls for each in c.state.of_type(torch.optim.Optimizer)}
        modules = (each for call in capture.calls for each in call.state.of_type(torch.nn.Module))
        # Fused steps refuse sparse gradients, which the made-up ones would not show.
        if capture.backward_passes and not any(vars(each).get("sparse") for each in modules):
            for optimizer in (each for each in capture.optimizers if each not in reached):
                if "fused" in optimizer.defaults:
                    yield from self._optimizing(optimizer)

    def _site_of(self, call: CapturedCall) -> places.CompileSite | None:
        return next((each for each in self._sites if id(call.backend) in each.backends), None)

    def _editable(self, call: CapturedCall) -> sites.Compiling | None:
        site, project = self._site_of(call), self._fixed.edited
        if site is None or site.node(project) is None:
            return None
        file = getattr(getattr(call.target, "__code__", None), "co_filename", "")
        return sites.Compiling(project, site, file)

    def _habits(self, calls: list[CapturedCall]) -> Habits:
        counts = [self._capture.sizes[name] for name in {each.function for each in calls}]
        kept = {(each.function, outline_of(each.args, each.kwargs)) for each in calls}
        graphs = sum(map(len, counts))
        # Where most sizes came only once, a longer run would bring more.
        is_closed = graphs <= len(kept) and sum(sum(e.values()) for e in counts) >= 2 * graphs
        # An outline starts with the grad mode.
        is_one_size = all(len({outline[1:] for outline in each}) == 1 for each in counts)
        return Habits(
            1 if is_one_size else graphs if is_closed else None,
            self._changes_weights or self._capture.changed_weights(calls),
            self._capture.keeps_gradients,
            needs_module=True,
        )

    def _part(self, calls: list[CapturedCall], site: sites.Site, subject_of: Any) -> _Part:
        names = list(dict.fromkeys(each.function for each in calls))
        workload = Workload(
            ", ".join(names),
            calls,
            subject_of,
            site.spelt(subject_of(calls[0])),
            self._habits(calls),
            accepts=site.accepts,
        )
        return _Part(workload, site, sum(self._seconds[name] for name in names))

    def _compiling(self, calls: list[CapturedCall]) -> _Part:
        def subject_of(call: CapturedCall) -> Subject:
            return Subject.of(call.target, callables.keywords_of(call.compiled))

        part = self._part(calls, self._editable(calls[0]) or sites.Site(), subject_of)
        workload, first = part.workload, subject_of(calls[0])
        # What the code at that place cannot name must not be changed in the trials either.
        named = {*workload.shown.models.values(), *workload.shown.optimizers.values()}
        names = {k for k, v in {**first.models, **first.optimizers}.items() if v in named}
        workload.subject_of = lambda call: subject_of(call).limited_to(names)
        workload.edits = self._edits
        return part

    def _generating(self, calls: list[CapturedCall], inner: list[list[CapturedCall]]) -> _Part:
        called = list(places.call_sites(self._fixed.original, calls))
        compiling = self._editable(inner[0][0]) if len(inner) == 1 else None
        part = self._part(
            calls, sites.Generating(called, compiling), lambda c: Subject.of(c.callee)
        )
        part.seconds = sum(self._seconds[name] for name in {c.function for g in inner for c in g})
        part.workload.edits = self._edits
        return part

    def _optimizing(self, optimizer: Any) -> Iterator[_Part]:
        file, line = self._capture.optimizers[optimizer]
        try:
            call = self._capture.step_of(optimizer)
        except InspectorError as error:
            self._journal.note(f"`{type(optimizer).__name__}.step` cannot be tuned: {error}.")
            return
        line = _moved(self._fixed, file, line)
        site = sites.Optimizing(self._fixed.edited, file, line, type(optimizer).__name__)
        part = self._part([call], site, lambda call: Subject.of(call.callee))
        rates = [(g.get("initial_lr"), g["lr"]) for g in optimizer.param_groups]
        part.workload.habits = Habits(
            changes_learning_rate=any(each != (None, optimizer.defaults["lr"]) for each in rates)
        )
        if call.count:
            yield part


def _moved(fixed: Fixed, file: str, line: int) -> int:
    """Where the fixes have left a line."""
    old, new = (each.texts.get(file, b"").split(b"\n") for each in (fixed.original, fixed.edited))
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return next((line + b - a for a, b, size in blocks if a < line <= a + size), 0)
