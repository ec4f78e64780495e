"""Edits that were tried on a program, and what running them showed."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Advice:
    """A remedy as data. Each of its `fields` is a JSON value, and an attribute too."""

    #: Such as `mark_dynamic`.
    kind: str
    fields: dict[str, Any] = field(default_factory=dict, hash=False)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("fields", ()):
            raise AttributeError(f"this remedy has no field {name!r}")
        return self.fields[name]


@dataclass(frozen=True, slots=True)
class Proof:
    """The measurements that show a patch is safe and what it gains.

    The program ran from cold caches with and without the patch, and gave the same results. Each
    pair is (before, after).
    """

    graphs: tuple[int, int]
    """The number of compiled graphs."""
    breaks: tuple[int, int]
    """The number of graph breaks."""
    compile_seconds: tuple[float, float]
    """The total compile time."""
    call_seconds: tuple[float | None, float | None]
    """The time of an average call that compiles nothing, or `None` if there was no such call."""
    calls_compared: int
    """The number of captured calls whose results were compared."""
    is_slower: bool = False
    """Whether the patch makes a call slower by more than the measurement noise."""
    calls: int = 0
    """The number of calls that the program made."""
    seconds_saved: float | None = None
    """The time saved on compiling and those calls. It is negative only within the noise."""
    is_tie: bool = False
    """Whether the time saved is within the measurement noise."""
    break_even: int | None = None
    """If calls are slower, the number of calls up to which the patch saves time. If compiling is
    slower, the number from which it does. Otherwise `None`.
    """
    inputs_compared: int = 0
    """The number of extra inputs, unseen by the program, that were compared in eager mode."""
    compared: tuple[str, ...] = ()
    """What was compared, such as `results` and `gradients`."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """One edit that was considered."""

    edit: str
    #: What it was meant to fix, as in `Finding.subjects`.
    subjects: tuple[str, ...] = ()
    #: Why it was not kept. Empty if it was.
    objection: str = ""
    #: True if it is what the finding advised, and not another way to the same end.
    was_advised: bool = False
    #: The edit as data.
    remedy: Advice | None = None


@dataclass(frozen=True, slots=True)
class Repair:
    """The outcome of looking for fixes. The patch holds every edit that was kept."""

    attempts: tuple[Attempt, ...] = ()
    patch: str | None = None
    proof: Proof | None = None
    #: The subjects of the findings that the patch removes.
    mended: tuple[str, ...] = ()
    #: For a notebook, a cell that gives the live objects the edits.
    cell: str = ""
    #: Why there is no patch, or why the search ended early.
    note: str = ""
    #: Each function whose calls could not be replayed, with the reason.
    skipped: tuple[tuple[str, str], ...] = ()
