"""The edits that are worth trying for each break and each recompile of a run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pkgutil import iter_modules

from inspector.analysis.findings.recompiles import remedy_of
from inspector.analysis.findings.roots import Group, by_root
from inspector.analysis.remedies.base import Change, Remedy
from inspector.analysis.remedies.breaks import BreakRemedy
from inspector.fixing import edits, sites
from inspector.fixing.edits.edit import Edit, Line, Problem
from inspector.fixing.source import Project
from inspector.model import Advice, Attempt, Journal, Use
from inspector.rerun.capture import CapturedCall

for _module in iter_modules(edits.__path__):
    import_module(f"{edits.__name__}.{_module.name}")


#: An edit in words, what it is meant to fix, and the number of the way in which it is made.
Key = tuple[str, tuple[str, ...], int]


@dataclass(frozen=True)
class Borrowed:
    """What a rank needs to know of an edit that only other ranks proposed."""

    words: str
    data: Advice
    may_change_results: bool

    def vet(self, replayed: Journal) -> None:
        """Those ranks do that."""

    def __str__(self) -> str:
        return self.words


@dataclass(frozen=True)
class Candidate:
    edit: Edit | Borrowed
    #: What it is meant to fix, as in `Finding.subjects`, and the function that has it.
    subjects: tuple[str, ...]
    function: str
    is_advised: bool

    def attempt(self, objection: str = "") -> Attempt:
        return Attempt(str(self.edit), self.subjects, objection, self.is_advised, self.edit.data)


class Proposer:
    def __init__(
        self,
        project: Project,
        calls: Sequence[CapturedCall],
        places: sites.Places,
        prefers_live: bool,
    ) -> None:
        """With `prefers_live`, the edits that can reach a notebook's objects come first."""
        self._calls, self._prefers_live = calls, prefers_live
        self._compile_sites = sites.compile_sites(project, places)
        self._call_sites = {
            function: tuple(sites.call_sites(project, self._calls_of(function)))
            for function in {each.function for each in calls}
        }

    def _calls_of(self, function: str) -> list[CapturedCall]:
        return [each for each in self._calls if each.function == function]

    def candidates(
        self, journal: Journal, executed: Callable[[], Collection[Line]]
    ) -> list[Candidate]:
        found: dict[Edit, Candidate] = {}
        for subject, problem in self._problems(journal, executed):
            for edit, is_advised in sorted(_proposed(problem), key=self._rank):
                known = found.setdefault(edit, Candidate(edit, (), problem.function, is_advised))
                found[edit] = replace(known, subjects=(*known.subjects, subject))
        return list(found.values())

    def _rank(self, proposal: tuple[Edit, bool]) -> tuple[bool, ...]:
        edit, is_advised = proposal
        is_out_of_reach = self._prefers_live and not edit.reaches_live_objects
        return edit.is_last_resort, edit.may_change_results, is_out_of_reach, not is_advised

    def _problems(
        self, journal: Journal, executed: Callable[[], Collection[Line]]
    ) -> Iterator[tuple[str, Problem]]:
        """Breaks come first, since the code that they split off brings recompiles of its own."""

        def problem(remedy: Remedy, function: str) -> Problem:
            calls = self._calls_of(function)
            backends = {id(each.backend) for each in calls}
            compiled = tuple(each for each in self._compile_sites if each.backends & backends)
            called = self._call_sites[function]
            return Problem(remedy, journal, function, calls, called, compiled, executed)

        for site in journal.breaks:
            if not site.internal and site.function in self._call_sites:
                found = problem(BreakRemedy.of(site, journal, False), site.function)
                yield site.subject, replace(found, site=site)
        # An unbacked size covers every value, and so spares the other edits for that size.
        groups = sorted(by_root(journal), key=lambda each: each.history[0].use != Use.ZERO_OR_ONE)
        changes = [(remedy_of(each), Change(each.history, each.compilations[0])) for each in groups]
        for group, (remedy, change) in zip(groups, changes, strict=True):
            if (function := _called(journal, group)) in self._call_sites:
                pairs = zip(groups, changes, strict=True)
                alike = [pair for each, pair in pairs if each.function == group.function]
                yield group.subject, replace(problem(remedy, function), change=change, alike=alike)


def _proposed(problem: Problem) -> Iterator[tuple[Edit, bool]]:
    for kind in Edit.known:
        is_advised = isinstance(problem.remedy, kind.carries_out)
        if is_advised or isinstance(problem.remedy, kind.another_way):
            yield from ((edit, is_advised) for edit in kind.proposed(problem))


def _called(journal: Journal, group: Group) -> str:
    calls = (run.call for run in journal.calls.runs)
    return next((c.function for c in calls if group.compilations[0] in c.compilations), "")
