"""Causes for calls past the recompile limit, for which dynamo emits no event."""

from collections import Counter
from types import CodeType, FrameType

from inspector.compat.torch import callables, entries, frames, private
from inspector.dynamo.guards import comparison
from inspector.model import Cause
from inspector.observe import hub

#: Finding causes costs about a millisecond, which a fast eager function should not pay for ever.
EXPLAINED_CALLS = 1000


class LimitWatch:
    def __init__(self) -> None:
        #: True once any code has a full cache. Until then, calls need no look at their start.
        self.reached = False
        self._explained: Counter[int] = Counter()

    def look_for_full_caches(self) -> None:
        self.reached = any(map(_is_full, entries.compiled_codes()))

    def update(self, callee: object) -> None:
        first = callables.first_frame(callee)
        self.reached = self.reached or (first is not None and _is_full(first[0].__code__))

    def foresee(self, wrapper: FrameType) -> list[Cause] | None:
        """A call may change the values that make it miss, so they are read before it runs."""
        with hub.contained("Explaining eager calls"):
            callee = frames.callee_of(wrapper)
            first = callables.first_frame(callee)
            if first is None or self._explained[key := id(first[0].__code__)] >= EXPLAINED_CALLS:
                return None
            if _is_full(first[0].__code__) and (frame := frames.starting_frame(wrapper)):
                self._explained[key] += 1
                if self._explained[key] == EXPLAINED_CALLS:
                    hub.note(
                        f"Only the first {EXPLAINED_CALLS} calls of "
                        f"{callables.display_name(callee)} "
                        "after the recompile limit are given causes."
                    )
                return comparison.nearest_entry(frame, entries.cache_entries(frame.code)).causes
        return None


def _is_full(code: CodeType) -> bool:
    return entries.count_entries(code) >= max(int(private.recompile_limit.get()), 1)
