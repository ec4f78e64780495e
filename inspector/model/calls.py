"""Calls, and a log that holds a repeated call in sixteen bytes."""

import operator
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import groupby, repeat
from typing import NamedTuple, overload

from inspector.model.causes import Cause, CauseKind
from inspector.model.compilation import Compilation
from inspector.model.source import Location


class Outcome(StrEnum):
    ERROR = "error"
    RECOMPILE = "recompile"
    COMPILE = "compile"
    HIT = "hit"
    EAGER = "eager"

    @property
    def builds(self) -> bool:
        return self in (Outcome.COMPILE, Outcome.RECOMPILE)


@dataclass(frozen=True, slots=True)
class Call:
    """One outermost call of a compiled callable."""

    function: str
    outcome: Outcome
    causes: list[Cause] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    seconds: float = 0.0
    #: The exception's type and message, if the call raised.
    error: str = ""
    rank: int | None = None
    #: In seconds since the epoch, or 0 if that is not known.
    started: float = field(default=0.0, compare=False)
    #: The user's innermost line on the way to the exception.
    raised_at: Location | None = None

    @property
    def is_launch_time(self) -> bool:
        """Whether `seconds` ends when the kernels are queued, as on a GPU, and not when done."""
        devices = {name for each in self.compilations for name in each.device.split(", ")}
        return bool(devices - {"cpu", "meta", ""})


class Forecast(NamedTuple):
    """What a call would do, told without making it."""

    #: None if that cannot be told.
    outcome: Outcome | None
    causes: list[Cause]

    @classmethod
    def of(cls, causes: list[Cause]) -> "Forecast":
        if causes and causes[0].kind == CauseKind.UNKNOWN:
            return cls(None, causes)
        return cls(Outcome.RECOMPILE if causes else Outcome.HIT, causes)


@dataclass(slots=True)
class Run:
    """Calls of one function that differ only in duration, with no compile of it in between."""

    call: Call
    #: The position in the log of the first of them.
    first: int
    #: This run's position among the runs, shifted as it stands in a log entry.
    tag: int
    count: int = 0
    ticks: int = 0
    #: False once the function compiled again: later calls belong to a new run.
    open: bool = True

    @property
    def seconds(self) -> float:
        return (self.ticks << _TICK_BITS) / 1e9


class Stretch(NamedTuple):
    """Calls of one run that came one after another, from the first's start to the last's end."""

    run: Run
    calls: int
    started: float
    seconds: float


# A log entry is a run's index above a duration in units of 128 ns: room for 67 million runs,
# and for calls of nine hours. The call's start, in microseconds since the epoch, follows it.
_DURATION_BITS = 38
_TICK_BITS = 7
_LONGEST = (1 << _DURATION_BITS) - 1


class CallLog(Sequence[Call]):
    """The calls in order. Views read `runs`, whose length does not grow with repeats."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._entries = array("Q")
        self._open: dict[tuple[str, int | None], dict[object, Run]] = {}
        self._lock = threading.RLock()

    @classmethod
    def of(cls, runs: Iterable[Call], order: Iterable[tuple[int, int, int]]) -> "CallLog":
        """A finished log, from each run's call and what `order` gave."""
        log = cls()
        log.runs = [Run(call, 0, n << _DURATION_BITS, open=False) for n, call in enumerate(runs)]
        for position, (index, nanoseconds, started) in enumerate(order):
            run = log.runs[index]
            if not run.count:
                run.first = position
            log.repeat(run, nanoseconds, started)
        return log

    def add(self, call: Call) -> Run:
        """Logs a call. While the returned run is open, `repeat` logs more like it."""
        with self._lock:
            lane = self._open.setdefault((call.function, call.rank), {})
            builds = call.outcome.builds
            if builds:
                for earlier in lane.values():
                    earlier.open = False
                lane.clear()
            key = (call.outcome, tuple(call.causes), tuple(call.compilations), call.error)
            run = lane.get(key)
            if run is None:
                run = Run(call, len(self), len(self.runs) << _DURATION_BITS, open=not builds)
                self.runs.append(run)
                if run.open:
                    lane[key] = run
            self.repeat(run, round(call.seconds * 1e9), round(call.started * 1e6))
            return run

    def repeat(self, run: Run, nanoseconds: int, started: int = 0) -> None:
        # Python switches threads and raises interrupts only at calls, and this has just one.
        ticks = nanoseconds >> _TICK_BITS
        run.count += 1
        run.ticks += ticks
        self._entries.fromlist([run.tag | (ticks if ticks < _LONGEST else _LONGEST), started])

    def order(self, last: int = 0, first: int = 0) -> Iterator[tuple[int, int, int]]:
        """Each call as the index of its run, its nanoseconds, and its start in microseconds.

        With `last`, only that many of the newest. With `first`, those from that position on.
        """
        entries = self._entries[-2 * last or 2 * first :]
        for entry, started in zip(entries[::2], entries[1::2], strict=True):
            yield entry >> _DURATION_BITS, (entry & _LONGEST) << _TICK_BITS, started

    def stretches(self, most: int) -> Iterator[Stretch]:
        """Those of the first `most` calls."""
        entries = self._entries[: 2 * most]
        indices = map(operator.rshift, entries[::2], repeat(_DURATION_BITS))
        first = 0
        for index, group in groupby(indices):
            last = first + len(list(group)) - 1
            started = entries[2 * first + 1]
            ended = entries[2 * last + 1] + ((entries[2 * last] & _LONGEST) << _TICK_BITS) / 1e3
            seconds = max(ended - started, 0) / 1e6
            yield Stretch(self.runs[index], last - first + 1, started / 1e6, seconds)
            first = last + 1

    def _call(self, position: int) -> Call:
        entry, started = self._entries[2 * position : 2 * position + 2]
        seconds = ((entry & _LONGEST) << _TICK_BITS) / 1e9
        call = self.runs[entry >> _DURATION_BITS].call
        return replace(call, seconds=seconds, started=started / 1e6)

    def __len__(self) -> int:
        return len(self._entries) // 2

    @overload
    def __getitem__(self, index: int) -> Call: ...
    @overload
    def __getitem__(self, index: slice) -> list[Call]: ...
    def __getitem__(self, index: int | slice) -> Call | list[Call]:
        at = range(len(self))[index]
        return self._call(at) if isinstance(at, int) else list(map(self._call, at))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self)} calls>"
