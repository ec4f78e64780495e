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
    """A patch gave the same results from cold caches. Each pair is before and after."""

    graphs: tuple[int, int]
    breaks: tuple[int, int]
    compile_seconds: tuple[float, float]
    #: One call that compiles nothing. None where there was no such call to time.
    call_seconds: tuple[float | None, float | None]
    calls_compared: int
    #: True if that call got slower by more than the noise.
    is_slower: bool = False
    #: The calls that the program made.
    calls: int = 0
    #: The time of compiling and of those calls. Negative only within the noise.
    seconds_saved: float | None = None
    #: True if that is within the noise.
    is_tie: bool = False
    #: If it trades compiling for calls, or calls for compiling: the calls at which they balance.
    break_even: int | None = None
    #: The inputs that the program never saw, and that were compared in eager mode.
    inputs_compared: int = 0
    #: What the calls had to compare, such as `results` and `gradients`.
    compared: tuple[str, ...] = ()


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
