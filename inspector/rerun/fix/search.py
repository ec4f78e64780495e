"""Tries edits one after another, and keeps those that a run proves."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from inspector.analysis.units import counted
from inspector.errors import InspectorError
from inspector.model import Attempt, Proof, Repair
from inspector.rerun.fix import transcript
from inspector.rerun.fix.edits.base import LineEdit, Project
from inspector.rerun.fix.runs import Candidate, Run

MOST_RUNS = 30
#: How many edits in a row may gain nothing, as long as each removes what it aimed at.
_LOOKAHEAD = 3
# Times from separate runs differ by this much for no reason.
_NOISE = 1.25


#: An edit in words, what it is meant to mend, and the number of the way in which it is made.
_Variant = tuple[str, tuple[str, ...], int]


class Unprovable(InspectorError):
    """The program as it is gives nothing to compare an edit with."""


class Program(Protocol):
    #: Such as `train.py` or `the cell`.
    name: str
    #: Whether a run reuses the binaries of kernels that an earlier run built.
    shares_binaries: bool

    def run(self, project: Project, edited: Project) -> Run:
        """Runs `project` from cold caches, taking the steps that running `edited` takes."""

    def steps(self, edited: Project) -> object:
        """Equal for edits after which the same statements must run."""


@dataclass(frozen=True)
class _Version:
    project: Project
    run: Run
    #: The edits that led to it.
    edits: tuple[Attempt, ...] = ()


@dataclass
class _Reference:
    """Two runs of the unedited program."""

    first: Run
    second: Run

    def objection(self, run: Run) -> str:
        old, new = self.first.transcript, run.transcript
        ignored = transcript.unsteady(old, self.second.transcript)
        if run.failure:
            return f"With it, the program {run.failure}."
        if found := (
            transcript.first_difference(old, new)
            or transcript.variable_difference(old, new, ignored)
            or transcript.file_difference(old, self.second.transcript, new)
        ):
            return f"It changes what the program does: {found}."
        return ""


@dataclass
class Search:
    program: Program
    original: Project
    #: Is told of each run before it starts.
    say: Callable[[str], None]
    runs: int = 0
    _references: dict[object, _Reference] = field(default_factory=dict)
    _tried: dict[object, Run] = field(default_factory=dict)
    _rejected: dict[_Variant, Attempt] = field(default_factory=dict)
    _harmful: set[_Variant] = field(default_factory=set)

    def repair(self, first: Run | None = None) -> tuple[Repair, Project, Run]:
        """The outcome without its patch, the edited source, and the unedited program's run."""
        start = _Version(self.original, self._reference(self.original, first).first)
        best = start
        while better := self._improve(best, best, 0):
            best = better
        kept = {each.edit for each in best.edits}
        rejected = dict.fromkeys(each for each in self._rejected.values() if each.edit not in kept)
        note = f"The search stopped after {MOST_RUNS} runs." * (self.runs >= MOST_RUNS)
        repair = Repair((*best.edits, *rejected), note=note)
        if best is start:
            note = f"{_why_not(start.run, bool(rejected))} {note}".strip()
            return replace(repair, note=note), best.project, start.run
        mended = start.run.subjects - best.run.subjects
        mended |= {subject for each in best.edits for subject in each.subjects}
        proof = _proof(self._reference(best.project), best.run)
        before, after = proof.compile_seconds
        # The unedited program's second run built no binaries, so the edit gets a second run too.
        if self.program.shares_binaries and after > before * _NOISE:
            again = self._run(best.project, best.project, "with the fix again, to time it.")
            if not again.failure:
                proof = _proof(self._reference(best.project), _faster(best.run, again))
        return replace(repair, proof=proof, mended=tuple(sorted(mended))), best.project, start.run

    def _run(self, project: Project, edited: Project, why: str) -> Run:
        self.runs += 1
        self.say(f"Run {self.runs}: {why}")
        return self.program.run(project, edited)

    def _reference(self, edited: Project, first: Run | None = None) -> _Reference:
        steps, name = self.program.steps(edited), self.program.name
        if steps not in self._references:
            self.runs += first is not None
            first = first or self._run(self.original, edited, "as it is.")
            if first.failure:
                raise Unprovable(f"{name} {first.failure}")
            second = first
            if first.transcript.calls:
                second = self._run(self.original, edited, "as it is, to see that it repeats.")
            if second.failure:
                raise Unprovable(f"on its second run, {name} {second.failure}")
            if found := transcript.first_difference(first.transcript, second.transcript):
                raise Unprovable(
                    f"{name} differs between two runs with the same seeds and no edit, so no "
                    f"edit can be proven: {found}"
                )
            self._references[steps] = _Reference(first, second)
        return self._references[steps]

    def _improve(self, best: _Version, base: _Version, depth: int) -> _Version | None:
        """An edit of `base` that does better than `best`. Single edits are tried before chains."""
        leads: dict[tuple[str, ...], _Version] = {}
        for key, candidate, project in self._variants(base):
            attempt = Attempt(key[0], candidate.subjects, "", candidate.is_advised)
            if (run := self._trial(project, key[0])) is None:
                break
            try:
                reference = self._reference(project)
                objection = reference.objection(run)
            except Unprovable as error:
                objection = f"It needs earlier cells to run again, and then {error}."
            version = _Version(project, run, (*base.edits, attempt))
            if objection:
                self._harmful.add(key)
            else:
                objection = _shortfall(best.run if best.edits else reference.first, run)
                if not objection:
                    return version
                if not run.subjects.issuperset(candidate.subjects):
                    leads.setdefault(candidate.subjects, _only_for(version, candidate.function))
            self._rejected.setdefault(key, replace(attempt, objection=objection))
        for lead in leads.values() if depth < _LOOKAHEAD else ():
            if found := self._improve(best, lead, depth + 1):
                return found
        return None

    def _variants(self, base: _Version) -> Iterator[tuple[_Variant, Candidate, Project]]:
        for candidate in base.run.candidates:
            for index, project in enumerate(candidate.edit.apply(base.project)):
                key = str(candidate.edit), candidate.subjects, index
                # Two lines may read alike, but the same argument is never wrapped twice.
                is_repeat = any((each.edit, each.subjects) == key[:2] for each in base.edits)
                is_repeat = is_repeat and not isinstance(candidate.edit, LineEdit)
                if not (key in self._harmful or is_repeat or project.texts == base.project.texts):
                    yield key, candidate, project

    def _trial(self, project: Project, edit: str) -> Run | None:
        key = _key(project)
        if key not in self._tried and self.runs < MOST_RUNS:
            self._tried[key] = self._run(project, project, edit)
        return self._tried.get(key)


def _key(project: Project) -> object:
    return tuple(project.texts.values())


def _only_for(version: _Version, function: str) -> _Version:
    """A gain in another function would not be owed to this edit."""
    own = [each for each in version.run.candidates if each.function == function]
    return replace(version, run=replace(version.run, candidates=own))


def _shortfall(old: Run, new: Run) -> str:
    """Why `new` is no gain. Empty if it is one."""
    if new.eager_calls > old.eager_calls or new.uncompiled > old.uncompiled:
        return "With it, less of the program is compiled."
    # Code that ran eagerly had no graphs, and needs some.
    compiles_more = new.uncompiled < old.uncompiled
    has_fewer = new.graphs < old.graphs or new.breaks < old.breaks
    if has_fewer and new.breaks <= old.breaks and (new.graphs <= old.graphs or compiles_more):
        return ""
    left = f"{counted(new.graphs, 'graph')} and {counted(new.breaks, 'break')}"
    return f"It gains nothing: it leaves {left}, against {old.graphs} and {old.breaks}."


def _why_not(run: Run, has_rejected: bool) -> str:
    if not run.transcript.calls:
        return "No function made by `torch.compile` was called."
    if has_rejected:
        return "No edit that was tried could be kept."
    if not run.subjects:
        return "There is no recompile and no graph break to remove."
    if all(each.accepts for each in run.findings if each.subjects):
        return "Each graph is needed, or has no known fix."
    return "No edit of your own source is known for these findings."


def _faster(run: Run, again: Run) -> Run:
    """The first, with the better of each time."""
    calls = {name: min(s, again.call_seconds.get(name, s)) for name, s in run.call_seconds.items()}
    compiling = min(run.compile_seconds, again.compile_seconds)
    return replace(run, compile_seconds=compiling, call_seconds=calls)


def _proof(reference: _Reference, new: Run) -> Proof:
    old, calls = reference.first, Counter(each.function for each in new.transcript.calls)
    both = [name for name in old.call_seconds if name in new.call_seconds]

    def steady(run: Run) -> float | None:
        timed = {n: s for n, s in run.call_seconds.items() if n in both or not both}
        weight = sum(calls[name] for name in timed)
        return sum(calls[n] * seconds for n, seconds in timed.items()) / weight if weight else None

    before = sorted(filter(None, map(steady, (old, reference.second))))
    after = steady(new)
    return Proof(
        (old.graphs, new.graphs),
        (old.breaks, new.breaks),
        (min(old.compile_seconds, reference.second.compile_seconds), new.compile_seconds),
        (before[0] if before else None, after),
        len(new.transcript.calls),
        is_slower=bool(both and after and after > before[-1] * _NOISE),
    )
