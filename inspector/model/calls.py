"""Calls, and a log that holds a repeated call in three integers."""

import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple, overload

from inspector.model.causes import Cause, CauseKind
from inspector.model.compilation import Compilation
from inspector.model.source import Location


class Outcome(StrEnum):
    """What a call did. The first that applies is used, and each compares equal to its string.

    Attributes:
        ERROR: The call raised an exception.
        RECOMPILE: A graph was built for code that already had one.
        COMPILE: A graph was built. This includes the first graph of each built-in module, although
            torch calls all of them through one shared function.
        HIT: A cached graph ran.
        EAGER: No compiled graph ran.
    """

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
    """One outermost call of a compiled function or module, however many graphs it runs."""

    function: str
    """The name of the function or module."""
    outcome: Outcome
    """The first that applies of `error`, `recompile`, `compile`, `hit` and `eager`."""
    causes: list[Cause] = field(default_factory=list)
    """Why the call missed the cache."""
    compilations: list[Compilation] = field(default_factory=list)
    """The graphs that the call built or ran."""
    seconds: float = 0.0
    """How long the call took, including any compile."""
    error: str = ""
    """The exception's type and message, if the call raised."""
    rank: int | None = None
    """The rank of the process, in a distributed job."""
    started: float = field(default=0.0, compare=False)
    """The start time in seconds since the epoch, or 0 if it is not known."""
    raised_at: Location | None = None
    """The innermost line of your code in the exception's traceback."""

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
    #: This run's position among the runs.
    index: int
    #: These two are brought up to date each time the log is asked for its runs.
    count: int = 0
    nanoseconds: int = 0
    #: False once the function compiled again: later calls belong to a new run.
    open: bool = True

    @property
    def seconds(self) -> float:
        return self.nanoseconds / 1e9


class Stretch(NamedTuple):
    """Calls of one run that came one after another, from the first's start to the last's end."""

    run: Run
    calls: int
    started: float
    seconds: float


#: Takes one log entry: a run's index, the call's end in nanoseconds since the epoch, and its
#: duration in nanoseconds.
Appender = Callable[[list[int]], None]
_WIDTH = 3
# Python fills an array of longs faster than one of long longs, but on Windows a long is too short.
_TYPE = "L" if array("L").itemsize == 8 else "Q"
# Twice this many seconds still fit an entry. Only a damaged log gives more.
_LONGEST = 9e9


class CallLog(Sequence[Call]):
    """The calls in order. Views read `runs`, whose length does not grow with repeats."""

    def __init__(self) -> None:
        self._runs: list[Run] = []
        self._entries = array(_TYPE)
        #: How many items of the entries the runs have counted.
        self._counted = 0
        self._open: dict[tuple[str, int | None], dict[object, Run]] = {}
        self._lock = threading.RLock()

    @classmethod
    def of(cls, runs: Iterable[Call], order: Iterable[tuple[int, int, int]]) -> "CallLog":
        """A finished log, from each run's call and what `order` gave."""
        log = cls()
        log._runs = [Run(call, -1, index, open=False) for index, call in enumerate(runs)]
        for position, (index, nanoseconds, started) in enumerate(order):
            run = log._runs[index]
            if run.first < 0:
                run.first = position
            log.repeat(run, nanoseconds, started)
        return log

    @property
    def runs(self) -> list[Run]:
        while self._counted < len(self._entries):
            for index, first, end in self._spans(self._counted, len(self._entries)):
                nanoseconds = sum(self._entries[first + 2 : end : _WIDTH])
                # Python switches threads and raises interrupts only at calls and at a loop's end.
                if self._counted != first:
                    break
                run, self._counted = self._runs[index], end
                run.count += (end - first) // _WIDTH
                run.nanoseconds += nanoseconds
        return self._runs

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
                run = Run(call, len(self), len(self._runs), open=not builds)
                self._runs.append(run)
                if run.open:
                    lane[key] = run
            seconds, started = min(call.seconds, _LONGEST), min(call.started, _LONGEST)
            self.repeat(run, round(seconds * 1e9), round(started * 1e6))
            return run

    def repeat(self, run: Run, nanoseconds: int, started: int = 0) -> None:
        """`started` is in microseconds since the epoch."""
        self._entries.fromlist([run.index, started * 1000 + nanoseconds, nanoseconds])

    def appender(self, run: Run) -> Appender | None:
        """What logs more calls of this run at less cost than `repeat`, if this log allows it."""
        return self._entries.fromlist

    def order(self, last: int = 0, first: int = 0) -> Iterator[tuple[int, int, int]]:
        """Each call as the index of its run, its nanoseconds, and its start in microseconds.

        With `last`, only that many of the newest. With `first`, those from that position on.
        """
        items = iter(self._entries[_WIDTH * (-last or first) :])
        for index, ended, nanoseconds in zip(items, items, items, strict=True):
            yield index, nanoseconds, (ended - nanoseconds) // 1000

    def last_positions(self) -> dict[int, int]:
        """By the index of each run, the position of its latest call."""
        indices = self._entries[::_WIDTH]
        return dict(zip(indices, range(len(indices)), strict=True))

    def stretches(self, most: int) -> Iterator[Stretch]:
        """Those of the first `most` calls."""
        runs, entries = self.runs, self._entries
        for index, first, end in self._spans(0, _WIDTH * most):
            started = entries[first + 1] - entries[first + 2]
            seconds = max(entries[end - 2] - started, 0) / 1e9
            yield Stretch(runs[index], (end - first) // _WIDTH, started // 1000 / 1e6, seconds)

    def _spans(self, first: int, last: int) -> Iterator[tuple[int, int, int]]:
        """For neighbouring entries of one run: its index, and where their items begin and end."""
        for index, group in groupby(self._entries[first:last:_WIDTH]):
            end = first + _WIDTH * len(list(group))
            yield index, first, end
            first = end

    def _call(self, position: int) -> Call:
        index, ended, nanoseconds = self._entries[_WIDTH * position : _WIDTH * (position + 1)]
        started = (ended - nanoseconds) // 1000 / 1e6
        return replace(self._runs[index].call, seconds=nanoseconds / 1e9, started=started)

    def __len__(self) -> int:
        return len(self._entries) // _WIDTH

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
