"""What we know about a cache entry, as plain data that outlives the recording that saw it."""

import weakref
from dataclasses import dataclass, field
from types import CodeType

from inspector.compat.torch.entries import Entry
from inspector.dynamo.global_state import GlobalState
from inspector.model import Break, Dispatch, Hazard, Location
from inspector.torch_trace.artifacts import Artifacts


@dataclass(eq=False)
class Captured(Artifacts):
    #: None if the compile was not seen.
    state: GlobalState | None = None
    #: The value that each size or scalar in a condition had at compile time.
    terms: dict[str, float] = field(default_factory=dict)
    #: The functions and objects that guards know only by `id`.
    objects: dict[int, str] = field(default_factory=dict)
    #: By the source of a symbolic size or number: the line that put a condition on it.
    conditions: dict[str, Location] = field(default_factory=dict)
    #: By source: the attributes that a guard compares without printing them.
    states: dict[str, dict[str, str]] = field(default_factory=dict)
    #: By a source that a library reads: the user's own line that leads there.
    entered: dict[str, tuple[str, int]] = field(default_factory=dict)
    breaks: list[Break] = field(default_factory=list)
    dispatches: list[Dispatch] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    #: The object whose method this is.
    instance: "weakref.ref[object] | None" = None
    code: "weakref.ref[CodeType] | None" = None
    transformed: "weakref.ref[CodeType] | None" = None


# An item lasts only as long as some recording holds its compilation.
_remembered: "weakref.WeakValueDictionary[tuple[int, str], Captured]" = (
    weakref.WeakValueDictionary()
)


def remember(
    captured: Captured, code: CodeType, compile_id: str, transformed: CodeType | None
) -> None:
    captured.code, captured.transformed = (
        weakref.ref(code),
        transformed and weakref.ref(transformed),
    )
    _remembered[id(code), compile_id] = captured


def recall(code: CodeType, entry: Entry) -> Captured | None:
    captured = _remembered.get((id(code), entry.id))
    if captured is None or captured.code is None or captured.code() is not code:
        return None
    # Ids start again after a reset. An invalidated entry has no code left to compare.
    same = entry.code is None or (captured.transformed and captured.transformed() is entry.code)
    return captured if same else None
