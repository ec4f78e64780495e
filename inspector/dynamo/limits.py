"""Causes for calls past the recompile limit, for which dynamo emits no event."""

import threading
import weakref
from collections import Counter
from collections.abc import Sized
from dataclasses import replace
from types import CodeType, FrameType

from inspector.compat.torch import callables, entries, frames, private
from inspector.dynamo.guards.repeats import Repeats
from inspector.model import Cause, Limit, LimitKind
from inspector.observe import hub

#: Finding causes can cost a millisecond, which a fast eager function should not pay for ever.
EXPLAINED_CALLS = 1000


# Dynamo never compiles such code again, whatever the limit becomes, so this outlives recordings.
_refused: dict[int, tuple[weakref.ref[CodeType], Limit, list[weakref.ref[CodeType]]]] = {}


class LimitWatch:
    def __init__(self) -> None:
        #: The ids of the code with a full cache whose calls are still given causes. While there
        #: is none, calls need no look at their start.
        self.watched: set[int] = set()
        self._explained: Counter[int] = Counter()
        self._repeats, self._limits = Repeats(), (0, 0)
        self._thread, self._limit = threading.get_ident(), 0

    def look_for_full_caches(self) -> None:
        self._limit = in_force(LimitKind.CONFIG)
        limits = _usual_limits()
        self.watched |= {id(c) for c in entries.compiled_codes() if is_full(c, limits=limits)}
        hub.ask_for_slow_path(LimitWatch, bool(self.watched))

    def _watch(self, code: CodeType) -> None:
        if self._explained[id(code)] < EXPLAINED_CALLS:
            self.watched.add(id(code))
            hub.ask_for_slow_path(LimitWatch, True)

    def refuse(self, code: CodeType, limit: Limit) -> None:
        is_elsewhere = threading.get_ident() != self._thread and limit.kind == LimitKind.CONFIG
        if is_elsewhere and self._limit != limit.limit:
            limit = replace(limit, on_other_thread=self._limit)
        self._watch(code)
        key = id(code)
        held = [weakref.ref(each.code) for each in entries.cache_entries(code) if each.code]
        _refused[key] = weakref.ref(code, lambda _: _refused.pop(key, None)), limit, held
        hub.add_limit(limit)

    def ran_eagerly(self, callee: object, call: hub.OpenCall) -> None:
        first = callables.first_frame(callee)
        if first and (limit := _refusal(first[0].__code__)):
            now = 0 if limit.kind == LimitKind.OWN else in_force(limit.kind)
            raised_to = now if now > limit.limit and not limit.on_other_thread else 0
            causes = tuple(call.causes)
            hub.add_limit(
                replace(limit, function=call.function, causes=causes, raised_to=raised_to)
            )

    def update(self, callee: object) -> None:
        first = callables.first_frame(callee)
        if first is not None and is_full(first[0].__code__):
            self._watch(first[0].__code__)

    def foresee(self, wrapper: FrameType) -> list[Cause] | None:
        """A call may change the values that make it miss, so they are read before it runs."""
        with hub.contained("Explaining eager calls"):
            return self._foresee(wrapper)
        return None

    def _foresee(self, wrapper: FrameType) -> list[Cause] | None:
        callee = frames.callee_of(wrapper)
        if (first := callables.first_frame(callee)) is None:
            return None
        code = first[0].__code__
        if self._explained[key := id(code)] >= EXPLAINED_CALLS:
            return None
        if (limits := _usual_limits()) != self._limits:
            # The next miss must not pass for a repeat, since it tells of the raised limit.
            self._repeats, self._limits = Repeats(), limits
        held = entries.generated_codes(code)
        if not is_full(code, held, limits) or not (frame := frames.starting_frame(wrapper)):
            return None
        self._explained[key] += 1
        if self._explained[key] == EXPLAINED_CALLS:
            self.watched.discard(key)
            hub.ask_for_slow_path(LimitWatch, bool(self.watched))
            hub.note(
                f"Only the first {EXPLAINED_CALLS} calls of {callables.display_name(callee)} "
                "after the recompile limit are given causes."
            )
        return self._repeats.causes(frame, held)


def in_force(kind: LimitKind) -> int:
    """On this thread."""
    setting = (
        private.accumulated_limit if kind == LimitKind.ACCUMULATED else private.recompile_limit
    )
    return int(setting.get())


def _refusal(code: CodeType) -> Limit | None:
    """A reset lifts it, and shows in that the entries of that time are gone."""
    _, limit, held = _refused.get(id(code), (None, None, []))
    now = [each.code for each in entries.cache_entries(code)] if limit else []
    return limit if any(each() is code for each in held for code in now if code) else None


def _usual_limits() -> tuple[int, int]:
    return in_force(LimitKind.CONFIG), in_force(LimitKind.ACCUMULATED)


def is_full(
    code: CodeType, held: Sized | None = None, limits: tuple[int, int] | None = None
) -> bool:
    """`held` are the entries that count, if not all do."""
    lowest = max(min(limits or _usual_limits()), 1)
    count = entries.count_entries(code) if held is None else len(held)
    return count >= lowest or _refusal(code) is not None
