"""What an edit is, and how it registers for the remedies that it carries out."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, dataclass_transform

from inspector.analysis.remedies.base import Change, Remedy, advice_of
from inspector.fixing.sites import CallSite, CompileSite
from inspector.fixing.source import Project
from inspector.model import Advice, Break, Journal, Location
from inspector.observe.privacy import shorten
from inspector.rerun.capture import CapturedCall

Line = tuple[str, int]


class Unproven(Exception):
    """An edit stays a suggestion. The message is the reason, as a sentence."""


@dataclass(frozen=True)
class Problem:
    """A graph break, or the recompiles that have one root, with all that an edit needs to know."""

    remedy: Remedy
    journal: Journal
    #: The compiled callable whose calls meet it, and those calls.
    function: str
    calls: Sequence[CapturedCall]
    call_sites: tuple[CallSite, ...]
    compile_sites: tuple[CompileSite, ...]
    #: Gives the lines that all captured calls run in eager mode.
    executed: Callable[[], Collection[Line]]
    site: Break | None = None
    change: Change | None = None
    #: The other recompiles of the function too, each with its remedy.
    alike: Sequence[tuple[Remedy, Change]] = ()


@dataclass_transform(frozen_default=True)
class Edit:
    """A subclass gives its `wording`, in which its fields stand in braces after `self.`.

    Its class keywords name the remedies that it `carries_out`, and those that it is
    `another_way` for.
    """

    wording: ClassVar[str]
    #: True if it could change a result, and so must also agree on inputs that the run never saw.
    may_change_results: ClassVar[bool] = False
    #: False if it changes the statements around a call, which no cell can do for a live model.
    reaches_live_objects: ClassVar[bool] = True
    #: True if it only softens a problem or slows each call, and so comes after the others.
    is_last_resort: ClassVar[bool] = False
    carries_out: ClassVar[tuple[type[Remedy], ...]]
    another_way: ClassVar[tuple[type[Remedy], ...]]
    known: ClassVar[list[type["Edit"]]] = []

    def __init_subclass__(
        cls, carries_out: Sequence[type[Remedy]] = (), another_way: Sequence[type[Remedy]] = ()
    ) -> None:
        dataclass(frozen=True)(cls)
        cls.carries_out, cls.another_way = tuple(carries_out), tuple(another_way)
        cls.known.append(cls)

    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        """The edits of this kind that may remove a problem, the best first."""
        raise NotImplementedError

    def apply(self, project: Project) -> Iterator[Project]:
        """Each way to make the edit, the best first. It may raise `Unproven`."""
        raise NotImplementedError

    def vet(self, replayed: Journal) -> None:
        """Raises `Unproven` if the replay with this edit shows that other inputs may fail."""

    @property
    def data(self) -> Advice:
        own: Any = self
        return advice_of(self, [each.name for each in fields(own) if each.repr])

    def __str__(self) -> str:
        return self.wording.format(self=self)


class LineEdit(Edit):
    """An edit of the user's line that breaks the graph."""

    at: Location
    may_change_results = True

    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        if problem.site and problem.site.origin and not problem.site.library:
            yield cls(problem.site.origin)

    @property
    def line(self) -> str:
        """By its text, since the edits before this one have changed its number."""
        return f"`{shorten(self.at.code.removesuffix(':'), 60)}` in {self.at.label}"
