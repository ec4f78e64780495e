"""Edits that were tried on a program, and what running them showed."""

from dataclasses import dataclass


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


@dataclass(frozen=True, slots=True)
class Attempt:
    """One edit that was run."""

    edit: str
    #: What it was meant to mend, as in `Finding.subjects`.
    subjects: tuple[str, ...] = ()
    #: Why it was not kept. Empty if it was.
    objection: str = ""
    #: True if it is what the finding advised, and not another way to the same end.
    was_advised: bool = False


@dataclass(frozen=True, slots=True)
class Repair:
    """The outcome of looking for fixes. The patch holds every edit that was kept."""

    attempts: tuple[Attempt, ...] = ()
    patch: str | None = None
    proof: Proof | None = None
    #: The subjects of the findings that the patch removes.
    mended: tuple[str, ...] = ()
    #: For a notebook, the mended code as one cell.
    cell: str = ""
    #: Why there is no patch, or why the search ended early.
    note: str = ""
