"""A journal as Chrome's trace JSON, which Perfetto opens: calls and compiles on one time axis."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from inspector.analysis import timeline
from inspector.model import Compilation, Journal

#: Past this many calls, those in a row that are alike become one event.
_MOST_CALLS = 100_000

Event = dict[str, Any]


def to_json(journal: Journal) -> bytes:
    compilations = [each for each in journal.compilations if not journal.is_earlier(each)]
    tracks = _Tracks()
    events = [*_calls(journal, tracks), *(e for c in compilations for e in _phases(c, tracks))]
    # A time that is not known is 0, and such events stand at the start.
    origin = min((each["ts"] for each in events if each["ts"] > 1e12), default=0)
    for each in events:
        each["ts"] -= origin * (each["ts"] >= origin)
    return json.dumps({"traceEvents": [*tracks.names, *events], "displayTimeUnit": "ms"}).encode()


class _Tracks:
    """Events on one track must nest, so those of other threads get tracks of their own."""

    def __init__(self) -> None:
        self.names: list[Event] = []
        self._busy: dict[tuple[int, str], dict[int, int]] = {}

    def place(self, kind: str, rank: int | None, start: int, end: int) -> Event:
        process = rank or 0
        if not any(known == process for known, _ in self._busy):
            self._name("process", process, 0, "inspector" if rank is None else f"rank {rank}")
        ends = self._busy.setdefault((process, kind), {})
        track = next((each for each, until in ends.items() if until <= start), None)
        if track is None:
            track = len(self.names)
            self._name("thread", process, track, kind)
        ends[track] = end
        return {"pid": process, "tid": track}

    def _name(self, what: str, pid: int, tid: int, name: str) -> None:
        self.names.append(
            {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}
        )


def _event(name: str, category: str, start: int, end: int, track: Event, **args: object) -> Event:
    timed = {"ph": "X", "name": name, "cat": category, "ts": start, "dur": end - start}
    return {**timed, **track, "args": {key: value for key, value in args.items() if value}}


def _calls(journal: Journal, tracks: _Tracks) -> Iterator[Event]:
    is_long = len(journal.calls) > _MOST_CALLS
    ordered = enumerate(journal.calls.order())
    for _, group in groupby(ordered, lambda each: each[1][0] if is_long else each[0]):
        alike = [entry for _, entry in group]
        call, start = journal.calls.runs[alike[0][0]].call, alike[0][2]
        end = max(alike[-1][2] + alike[-1][1] // 1000, start)
        track = tracks.place("calls", call.rank, start, end)
        told = {"causes": list(map(str, call.causes)), "error": call.error}
        told |= {"outcome": call.outcome}
        yield _event(call.function, "call", start, end, track, calls=len(alike), **told)


def _phases(compilation: Compilation, tracks: _Tracks) -> Iterator[Event]:
    """The outermost phases have the category `compile`, and add up to the compilation."""
    track: Event = {}
    for span, depth in timeline.nested(compilation):
        start, end = round(span.started * 1e6), round((span.started + span.seconds) * 1e6)
        name = timeline.meaning(span.name)
        if not depth:
            track = tracks.place("compiles", compilation.rank, start, end)
            name = f"{name}: {compilation.id} {compilation.function}"
        category = "phase" if depth else "compile"
        yield _event(name, category, start, end, track, phase=span.name, id=compilation.id)
