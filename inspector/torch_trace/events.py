"""One record of torch's structured trace, whether it came from a live process or from a log."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

#: Torch marks the start and the end of each phase of a compile with such an event.
PHASE = "chromium_event"
#: A symbol was replaced by a number.
SPECIALIZED = "symbolic_shape_specialization"
_WITH_STACK = ("create_symbol", "guard_added_fast", SPECIALIZED)
_PHASE = re.compile(r'"name": "([^"]*)",\s*"ts": ([\d.]{1,20})')

#: Gives the file name behind a number in a stack.
Files = Callable[[int], str | None]


@dataclass(slots=True)
class Event:
    #: The kind of record, or the name of the artifact.
    name: str
    #: What the record says in its header. For a phase, its name and whether it begins.
    data: Any
    payload: str
    #: In seconds since the epoch.
    time: float
    #: Torch's id, `frame/count`. It is empty outside dynamo's compiles.
    compile_id: str = ""
    attempt: int = 0
    rank: int | None = None
    #: The frames that logged it, as torch writes them. Most events with an id have none.
    stack: Any = ()

    @classmethod
    def of(cls, name: str, metadata: dict[str, Any], payload: str, time: float) -> "Event | None":
        """`time` is the source's best knowledge. A phase brings its own."""
        event = cls(name, metadata.get(name), payload, time, attempt=metadata.get("attempt") or 0)
        # From torch 2.16 an export has an id, and so only its symbols' records bring a stack.
        holder = event.data if name in _WITH_STACK and "stack" not in metadata else metadata
        event.stack = holder.get("stack") or ()
        if name == PHASE:
            # Most of such a payload is torch's settings, so parsing it whole would be slow.
            found, mark = _PHASE.search(payload, 0, 500), payload.rpartition('"ph": "')[2][:1]
            if found is None or mark not in ("B", "E"):
                return None
            event.data, event.time = (found[1], mark == "B"), float(found[2]) / 1e6
        if metadata.get("frame_id") is not None:
            event.compile_id = (
                f"{count(metadata['frame_id'])}/{count(metadata['frame_compile_id'])}"
            )
            if (autograd := metadata.get("compiled_autograd_id")) is not None:
                event.compile_id = f"!{count(autograd)}/{event.compile_id}"
        event.rank = None if metadata.get("rank") is None else count(metadata["rank"])
        return event


def name_of(metadata: dict[str, Any]) -> str:
    kind = next(iter(metadata))
    return str(metadata[kind]["name"]) if kind in ("artifact", "graph_dump") else kind


def stack_of(written: Any, file_of: Files) -> dict[tuple[str, int], str]:
    """The code at each file and line of a stack, outermost first."""
    return {
        (file_of(each["filename"]) or "", count(each["line"])): str(each.get("loc") or "")
        for each in written
    }


def count(value: Any) -> int:
    """A log may be damaged, so its numbers are checked."""
    if type(value) is not int or not 0 <= value < 10**7:
        raise ValueError("not a count")
    return value
