"""Tries edits on the captured calls, and keeps those that are proven and that pay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

from inspector.analysis.findings import findings
from inspector.fixing import gains, ranks, sites
from inspector.fixing.candidates import Candidate, Key, Proposer
from inspector.fixing.changes import Change, Statement
from inspector.fixing.edits.edit import Edit, LineEdit, Unproven
from inspector.fixing.gains import Counts
from inspector.fixing.progress import Progress
from inspector.fixing.source import Project
from inspector.fixing.trials import Step, Trials, Untrusted
from inspector.fixing.unseen import Unseen
from inspector.fixing.version import Program, Version
from inspector.model import Attempt, Journal, Repair
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.rerun import lockstep
from inspector.rerun.capture import Capture
from inspector.rerun.interrupts import OutOfTime, limited
from inspector.rerun.live_code import Unswappable
from inspector.rerun.runs import freeing, is_out_of_memory

MOST_TRIALS = 30
#: How many edits in a row may gain nothing, as long as each removes what it aimed at.
_LOOKAHEAD = 3


@dataclass(frozen=True)
class Fixed:
    """The outcome of a search, without its patch."""

    repair: Repair
    original: Project
    edited: Project
    places: sites.Places
    was_interrupted: bool


class Search:
    def __init__(
        self,
        original: Project,
        capture: Capture,
        real_run: Journal,
        places: sites.Places,
        say: Callable[[str], None],
        *,
        is_cut_short: bool = False,
        prefers_live: bool = False,
    ) -> None:
        self._original, self._capture, self._real_run = original, capture, real_run
        self._places, self._is_cut_short, self._prefers_live = places, is_cut_short, prefers_live
        self._progress = Progress(say, 2 * sum(each.seconds for each in real_run.compilations))
        self._program = Program(original)
        self._rejected: dict[Key, Attempt] = {}
        self._harmful: set[Key] = set()
        #: The newest version that is proven, and its proof against the original.
        self._best: tuple[Project, Repair] = original, Repair()

    def run(self, seconds: float | None = None) -> Fixed:
        ending, was_interrupted = "", False
        with freeing(), lockstep.session(at_once=True), self._progress.searching():
            ranks.align(self._capture)
            self._skipped = dict(self._capture.refused)
            own = [bool(each.accepts) for each in findings(self._real_run) if each.subjects]
            accepted = [each for rank in lockstep.gathered(own) for each in rank]
            try:
                if accepted:
                    with (
                        lockstep.together(),
                        nullcontext() if seconds is None else limited(seconds),
                    ):
                        while self._search():
                            self._rejected.clear()
            except KeyboardInterrupt:
                was_interrupted, ending = True, "The search was interrupted."
            except OutOfTime:
                ending = "The search for fixes ran out of time."
            except lockstep.OutOfStep as error:
                ending = f"The search ended, since {error}."
            except Exception as error:
                ending = f"The search stopped on an internal error: {error_text(error, lines=1)}."
                if is_out_of_memory(error):
                    ending = "The search for fixes ran out of memory."
                elif hub.strict:
                    raise
        if self._progress.trials >= MOST_TRIALS:
            ending = ending or f"The search stopped after {MOST_TRIALS} edits."
        project, repair = self._best
        kept = {each.edit for each in repair.attempts}
        rejected = dict.fromkeys(each for each in self._rejected.values() if each.edit not in kept)
        repair = replace(
            repair,
            attempts=(*repair.attempts, *rejected),
            note=ending or ("" if repair.proof else self._why_not(accepted)),
            skipped=tuple(self._skipped.items()),
        )
        return Fixed(repair, self._original, project, self._places, was_interrupted)

    def _why_not(self, accepted: list[bool]) -> str:
        """`accepted` says of each finding whether its graphs are needed."""
        if not self._capture.count:
            return "No function made by `torch.compile` was called."
        if not accepted:
            return "There is no recompile and no graph break to remove."
        if self._rejected:
            return "No edit could be proven."
        if self._skipped:
            return "Not all calls could be replayed."
        if all(accepted):
            return "Each graph is needed, or has no known fix."
        return "No edit of your own source is known for these findings."

    def _search(self) -> bool:
        """True if it has to start again, without the functions that it could not replay."""
        calls = [each for each in self._capture.calls if each.function not in self._skipped]
        self._calls = [each for each in calls if not self._real_run.is_generated(each.function)]
        self._proposer = Proposer(self._original, self._calls, self._places, self._prefers_live)
        self._unseen = Unseen(self._program, self._progress.check)
        best = self._start = Step(Version(self._program, self._original))
        self._tried: dict[object, Step | Unproven] = {}
        with Trials(self._calls, self._real_run, self._progress.check) as self._trials:
            try:
                while better := self._improve(best, best, 0):
                    self._keep(better, is_first=best is self._start)
                    if best.real and best is not self._start:
                        best.real.close()
                    best = better
            except Untrusted as untrusted:
                self._skipped |= untrusted.reasons
                return True
        return False

    def _keep(self, step: Step, is_first: bool) -> None:
        start = self._start
        proof = step.proof if is_first else self._trials.weigh(start, step)
        assert proof and start.real and step.real and step.quick
        proof = replace(
            proof, inputs_compared=step.inputs_compared, compared=tuple(step.quick.aspects)
        )
        mended = Counts.of(start.real.journal).subjects - Counts.of(step.real.journal).subjects
        self._best = step.version.project, Repair(step.edits, None, proof, tuple(sorted(mended)))

    def _improve(self, best: Step, base: Step, depth: int, function: str = "") -> Step | None:
        """An edit of `base` that does better than `best`.

        First one that removes its problem, then one that lessens it, and then a chain of edits.
        """
        lessening, leads = [], []
        variants = ranks.pooled(
            [*self._variants(base, function)], base.version.project, self._calls
        )
        for index, (key, candidate, project) in enumerate(variants):
            if _key(project) not in self._tried:
                if self._progress.trials >= MOST_TRIALS:
                    break
                self._progress.trying(key[0], len(variants) - index - 1)
            with self._rejecting(key, candidate):
                step = self._screened(project, base, candidate)
                is_removed = not step.counts.subjects.issuperset(candidate.subjects)
                if reason := self._no_gain(best, step, candidate):
                    self._rejected.setdefault(key, candidate.attempt(reason))
                    if is_removed:
                        leads.append((step, candidate.function))
                elif is_removed:
                    return self._proven(best, step)
                else:
                    lessening.append((key, candidate, step))
        for key, candidate, step in sorted(lessening, key=lambda each: each[2].counts.graphs):
            with self._rejecting(key, candidate):
                return self._proven(best, step)
        for lead, own in leads if depth < _LOOKAHEAD else ():
            # A gain in another function would not be owed to this edit.
            if found := self._improve(best, lead, depth + 1, own):
                return found
        return None

    @contextmanager
    def _rejecting(self, key: Key, candidate: Candidate) -> Iterator[None]:
        try:
            with lockstep.together():
                yield
        except Unproven as unproven:
            self._harmful.add(key)
            self._rejected[key] = candidate.attempt(str(unproven))

    def _variants(self, base: Step, function: str) -> Iterator[tuple[Key, Candidate, Project]]:
        replay = None if base is self._start else base.real or base.quick
        journal = replay.journal if replay else self._real_run
        executed = cache(partial(self._unseen.executed, self._calls, base.version))
        if lockstep.is_joined():
            executed()  # One rank alone could not make these calls later.
        for candidate in self._proposer.candidates(journal, executed):
            assert isinstance(candidate.edit, Edit)
            words, subjects = str(candidate.edit), candidate.subjects
            # Two lines may read alike, but the same argument is never wrapped twice.
            is_repeat = any(each.edit == words for each in base.edits)
            if (is_repeat and not isinstance(candidate.edit, LineEdit)) or (
                function and candidate.function != function
            ):
                continue
            try:
                for index, project in enumerate(candidate.edit.apply(base.version.project)):
                    key = words, subjects, index
                    self._require_local(project.changes[len(base.version.project.changes) :])
                    if key not in self._harmful and project.texts != base.version.project.texts:
                        yield key, candidate, project
            except Unproven as unproven:
                self._rejected.setdefault((words, subjects, 0), candidate.attempt(str(unproven)))

    def _require_local(self, new: tuple[Change, ...]) -> None:
        """A setting holds for every function, and some do change results."""
        if self._skipped and any(isinstance(each, Statement) and each.is_flag for each in new):
            name = next(iter(self._skipped))
            raise Unproven(f"It would also affect `{name}`, whose calls could not be replayed.")

    def _screened(self, project: Project, base: Step, candidate: Candidate) -> Step:
        self._trials.screen_original(self._start)
        if (known := self._tried.get(_key(project))) is None:
            try:
                with lockstep.together():
                    version = Version(self._program, project)
                    known = Step(version, (*base.edits, candidate.attempt()))
                    known.inputs_compared = base.inputs_compared
                    known.is_unprobed = base.is_unprobed or candidate.edit.may_change_results
                    candidate.edit.vet(self._trials.screen(known))
            except Unswappable as error:
                known = Unproven(f"It cannot be tried on the running program: {error}.")
            except Unproven as unproven:
                known = unproven
            self._tried[_key(project)] = known
        if isinstance(known, Unproven):
            raise known
        return known

    def _no_gain(self, best: Step, step: Step, candidate: Candidate) -> str:
        # A recompile that only the backend causes does not show without it.
        is_unseen = best.counts.subjects.isdisjoint(candidate.subjects)
        is_single = len(step.edits) == len(best.edits) + 1
        if step.real is None and is_unseen and is_single:
            return ""
        return step.counts.no_gain_over(best.counts)

    def _proven(self, best: Step, step: Step) -> Step:
        """Raises `Unproven`. The cheaper tests come first."""
        if step.is_unprobed:
            step.inputs_compared = self._unseen.compare(self._calls, step.version)
            step.is_unprobed = False
        self._trials.measure_original(self._start)
        self._trials.measure(step)
        assert best.real and step.real
        reason = Counts.of(step.real.journal).no_gain_over(Counts.of(best.real.journal))
        if not reason:
            step.proof = self._trials.weigh(best, step)
            reason = gains.loss(step.proof, self._is_cut_short)
        if reason:
            step.real.close()
            raise Unproven(reason)
        return step


def _key(project: Project) -> object:
    return tuple(project.texts.values())
