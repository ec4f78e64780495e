"""Causes for calls past the recompile limit, for which dynamo emits no event."""

from collections import Counter
from types import CodeType, FrameType

import torch

from inspector.dynamo import causes, entries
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
        first = entries.first_frame(callee)
        self.reached = self.reached or (first is not None and _is_full(first[0].__code__))

    def foresee(self, wrapper: FrameType) -> list[Cause] | None:
        """A call may change the values that make it miss, so they are read before it runs."""
        with hub.contained("Explaining eager calls"):
            callee = wrapper.f_locals["fn"]
            first = entries.first_frame(callee)
            if first is None or self._explained[key := id(first[0].__code__)] >= EXPLAINED_CALLS:
                return None
            if _is_full(first[0].__code__) and (frame := starting_frame(wrapper)):
                self._explained[key] += 1
                if self._explained[key] == EXPLAINED_CALLS:
                    hub.note(
                        f"Only the first {EXPLAINED_CALLS} calls of {entries.display_name(callee)} "
                        "after the recompile limit are given causes."
                    )
                return causes.nearest(frame, entries.cache_entries(frame.code)).causes
        return None


def starting_frame(wrapper: FrameType) -> causes.Frame | None:
    """The first frame of the call that torch.compile's wrapper is making."""
    variables = wrapper.f_locals
    first = entries.first_frame(variables["fn"])
    if first is None:
        return None
    function, bound = first
    try:
        values = entries.bind(function, (*bound, *variables["args"]), variables["kwargs"])
    except TypeError:
        return None  # The call itself raises the same.
    backend = entries.backend_of(variables["callback"])
    return causes.Frame(function.__code__, values, function.__globals__, backend, wrapper)


def _is_full(code: CodeType) -> bool:
    return len(entries.cache_entries(code)) >= max(int(torch._dynamo.config.recompile_limit), 1)
