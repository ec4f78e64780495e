"""Which earlier cache entry a call is told against, and its causes without repeats."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from inspector.model import Cause, CauseKind, Part

Entry = TypeVar("Entry")
_OF_TENSORS = ("shape", "rank", "stride", "dtype", "device", "requires_grad", "inference_mode")


@dataclass
class Miss(Generic[Entry]):
    """How a call compares with one entry."""

    entry: Entry
    causes: list[Cause]
    #: True if some of the entry's conditions could not be judged, so that there may be more.
    uncertain: bool = False

    @property
    def distance(self) -> float:
        # Another type or object counts for more, since it hides whatever changed inside it.
        hiding = sum(cause.kind in (CauseKind.TYPE, CauseKind.IDENTITY) for cause in self.causes)
        return len(self.causes) + 0.5 * hiding + 0.25 * self.uncertain


def nearest(misses: Iterable[Miss[Entry]], *, may_hit: bool = False) -> Miss[Entry] | None:
    """The entry with the fewest changes. Give the most recently used first, since it wins a tie."""
    seen = []
    for miss in misses:
        seen.append(miss)
        if miss.distance == (0 if may_hit else 1):
            break
    if len(seen) == 1:
        return seen[0]
    # If the call is known to have missed, an entry without causes only hides them from us.
    return min(seen, key=lambda miss: (not (may_hit or miss.causes), miss.distance), default=None)


def fold(causes: Iterable[Cause]) -> list[Cause]:
    """Drops repeats, and makes one cause of the same change to many attributes of one object."""
    groups: dict[object, list[Cause]] = {}
    causes = list(causes)
    told_whole = {c.name for c in causes if c.kind == CauseKind.CONTAINER and c.part != Part.MEMBER}
    tensors = {(c.kind, c.path.name, c.path.steps) for c in causes if c.kind in _OF_TENSORS}
    for cause in causes:
        if cause.part == Part.MEMBER and cause.name in told_whole:
            continue
        # The tensors inside a subclass, and the base of a view, change with it.
        if cause.path.steps and (cause.kind, cause.path.name, cause.path.steps[:-1]) in tensors:
            continue
        group = groups.setdefault(_family(cause), [])
        if all(known.name != cause.name for known in group):
            group.append(cause)
    folded = []
    for group in groups.values():
        if len(group) < 3 and not is_training_flag(group[0]):
            folded += group
        else:
            first = min(group, key=lambda cause: len(cause.path.steps))
            folded.append(first.along_with(c.path for c in group if c is not first))
    return folded


def is_training_flag(cause: Cause) -> bool:
    return cause.path.leaf == "training" and isinstance(cause.new, bool)


def _family(cause: Cause) -> object:
    change = (cause.kind, cause.aspect, cause.before, cause.after)
    if is_training_flag(cause):
        return change, "training"
    if cause.path.steps:
        # Flags that happen to flip together are still separate decisions.
        return change, cause.path.name, cause.path.leaf if cause.kind == CauseKind.VALUE else ""
    return cause.change
