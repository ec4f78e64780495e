"""Keeps the ranks of a job in step while they experiment, so that none waits for ever.

Ranks meet in the job's store: to share a value, at both ends of a `together` block, and before
each collective. A rank that finds another at a different place leaves the innermost block, and
there all of them raise. So a collective starts only if every rank is about to start it.
In a single process, each function here gives back what it was given.
"""

import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from inspector.analysis.units import duration
from inspector.errors import InspectorError
from inspector.observe.values import error_text

T = TypeVar("T")

#: How long the first rank to begin an experiment waits for the others.
JOIN_SECONDS = 120.0
#: After that, one may be compiling. This is gloo's own limit.
_MEETING_SECONDS = 1800.0
_END = "the end of a step"


class RankError(Exception):
    """Stands on every rank for what one of them raised."""


class OutOfStep(InspectorError):
    """The ranks do not do the same thing."""


class Communicates(InspectorError):
    """A call that one rank made by itself came to a collective, which was not started."""


class _Leave(BaseException):
    """Takes a rank to the end of the block, past the user's `except Exception`."""


@dataclass
class _Session:
    store: Any
    rank: int
    size: int
    #: A call that does not communicate may be tried by one rank alone, which then meets nobody.
    is_joined: bool = False
    is_gated: bool = True
    #: The other ranks go on with the job, so no collective may start.
    is_solo: bool = False
    #: True while this rank must not be interrupted, since the others count on it.
    is_busy: bool = False
    #: Why the innermost block cannot go on, and why no rank can be met any more.
    broken: str = ""
    lost: str = ""


_session: _Session | None = None
_meetings = 0
_visits: Counter[str] = Counter()


@contextmanager
def session(*, at_once: bool = False, is_patient: bool = False) -> Iterator[None]:
    """An experiment. The ranks join it `at_once`, or else at its first collective.

    With `is_patient`, all are known to come, though one may first have much else to do.
    """
    global _session
    if _session or not has_several_ranks():
        yield
        return
    from inspector.compat.torch import collectives

    job = sys.modules["torch"].distributed
    own = _session = _Session(collectives.store(), job.get_rank(), job.get_world_size())
    own.is_joined = is_patient
    try:
        with ExitStack() as stack:
            stack.callback(_part, own)
            stack.enter_context(collectives.gated(_gate))
            stack.enter_context(together())
            if at_once:
                _meet(own, "the start")
            yield
    finally:
        _session = None


@contextmanager
def solo() -> Iterator[None]:
    """An experiment of one rank in a running job. It raises `Communicates` at a collective."""
    global _session
    if _session or not has_several_ranks():
        yield
        return
    from inspector.compat.torch import collectives

    own = _session = _Session(None, 0, 1, is_solo=True)
    try:
        with collectives.gated(_gate):
            yield
    except (_Leave, Exception):
        if not own.broken:
            raise
    finally:
        _session = None
    if own.broken:
        raise Communicates(own.broken)


def have_all_come(place: str, seconds: float) -> bool:
    """Whether every rank comes to `place` within about `seconds`. All get the same answer.

    The store keeps the first answer, so a rank that comes late does not wait at all.
    """
    from inspector.compat.torch import collectives

    store, size = collectives.store(), sys.modules["torch"].distributed.get_world_size()
    _visits[place] += 1
    key = f"inspector/{place}/{_visits[place]}"
    answer, count = f"{key}/answer", store.add(key, 1)
    if count > size:
        return False  # The store has outlived a restart of the job.
    try:
        if count < size:
            _wait(store, [answer], seconds)
    finally:
        given = store.compare_set(answer, "", "yes" if count == size else "no")
    return bool(given == b"yes")


def has_several_ranks() -> bool:
    job = sys.modules.get("torch.distributed")
    return bool(job and job.is_available() and job.is_initialized() and job.get_world_size() > 1)


def is_joined() -> bool:
    return bool(_session and _session.is_joined)


def holds_up_others() -> bool:
    """Whether other ranks wait for this experiment, in it or in their job."""
    return bool(_session and (_session.is_joined or _session.is_solo))


def is_busy() -> bool:
    """Whether an interrupt now would leave another rank waiting in a collective."""
    return bool(_session and _session.is_joined and (_session.is_busy or not _session.is_gated))


def gathered(value: T, what: str = "a decision") -> list[T]:
    """The value of each rank. `what` names the place, which must be the same for all."""
    return _meet(_session, what, value) if _session and _session.is_joined else [value]


def largest(value: Any) -> Any:
    return max(gathered(value, "a measurement"))


def smallest(value: Any) -> Any:
    return min(gathered(value, "a check of the time budget"))


def reason(own: str) -> str:
    """The first rank's clause that is not empty, with that rank's number unless all have one."""
    reasons = gathered(own, "a comparison")
    rank = next((rank for rank, each in enumerate(reasons) if each), 0)
    return reasons[rank] if all(reasons) or not any(reasons) else f"{reasons[rank]} on rank {rank}"


def common(items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    """Those whose key every rank has, in the order of the first rank."""
    if not is_joined():
        return list(items)
    own: dict[Hashable, list[T]] = {}
    keys = []
    for item in items:
        alike = own.setdefault(key(item), [])
        keys.append((key(item), len(alike)))
        alike.append(item)
    first, *others = gathered(keys, "a choice of trials")
    return [own[name][n] for name, n in first if all((name, n) in each for each in others)]


class together:
    """A block that all ranks leave in the same way: if it raises on one, it raises on all."""

    def __enter__(self) -> None:
        gathered(None, "the start of a step")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        own = _session
        if own is None or not (own.is_joined or own.lost):
            return
        is_failure = error is not None and not isinstance(error, _Leave)
        message = _END, (_portable(error, own.rank) if error and is_failure else None, own.broken)
        messages: list[Any] = [("", (None, ""))]
        # Each other rank comes here after at most one more meeting.
        while not own.lost and any(place != _END for place, _ in messages):
            messages = _exchange(own, message)
        own.broken = ""
        if own.lost and isinstance(error, KeyboardInterrupt):
            return
        if own.lost:
            raise OutOfStep(own.lost) from None
        errors = {rank: each for rank, (_, (each, _)) in enumerate(messages) if each is not None}
        if errors:
            # Ctrl-C and a time limit come before any error.
            rank = min(errors, key=lambda rank: isinstance(errors[rank], Exception))
            is_alike = len(errors) == own.size and type(errors[own.rank]) is type(errors[rank])
            if not (is_alike and isinstance(errors[rank], RankError)):
                raise errors[rank] from error
        elif broken := next((each for _, (_, each) in messages if each), ""):
            raise OutOfStep(broken) from None


@contextmanager
def ungated() -> Iterator[None]:
    """For timing calls that have run before, since a meeting would count as part of the call."""
    if (own := _session) is None:
        yield
        return
    before, own.is_gated = own.is_gated, False
    try:
        yield
    finally:
        own.is_gated = before


@contextmanager
def alone() -> Iterator[None]:
    """For a run without a collective, which one rank may make while the others do not."""
    global _session
    before, _session = _session, None
    try:
        yield
    finally:
        _session = before


def _gate(name: str, start: Callable[[], T]) -> T:
    own = _session
    if own and own.is_solo:
        own.broken = f"it reaches {name}"
        raise _Leave
    if own is None or not own.is_gated:
        return start()
    own.is_busy = True
    try:
        _meet(own, name)
        return start()
    finally:
        own.is_busy = False


def _meet(own: _Session, place: str, value: Any = None) -> list[Any]:
    if own.broken or own.lost:
        raise _Leave
    before, own.is_busy = own.is_busy, True
    try:
        messages = _exchange(own, (place, value))
        for rank, (other, _) in enumerate(messages):
            if other != messages[0][0] and not own.broken:
                own.broken = (
                    f"the ranks are out of step: rank 0 reached {messages[0][0]}, and rank {rank} "
                    f"reached {other}"
                )
    finally:
        own.is_busy = before
    if own.broken or own.lost:
        raise _Leave
    return [each for _, each in messages]


def _exchange(own: _Session, message: Any) -> list[Any]:
    """Gives every rank's message, or none if a rank does not come."""
    global _meetings
    keys = [_key(_meetings, rank) for rank in range(own.size)]
    own.store.set(keys[own.rank], pickle.dumps(message))
    seconds = _MEETING_SECONDS if own.is_joined else JOIN_SECONDS
    is_met = False
    try:
        is_met = _wait(own.store, keys, seconds)
    finally:
        if not is_met:
            own.store.delete_key(keys[own.rank])
            own.lost = "the wait for the other ranks was interrupted"
    if not is_met:
        absent = [rank for rank, key in enumerate(keys) if not own.store.check([key])]
        rank = next((each for each in absent if each != own.rank), "?")
        own.lost = (
            f"rank {rank} did not join in {duration(seconds)}. Every rank must make the same call"
        )
        return []
    messages = [pickle.loads(each) for each in own.store.multi_get(keys)]
    # Whoever has come to this meeting has read the one before.
    if _meetings:
        own.store.delete_key(_key(_meetings - 1, own.rank))
    _meetings, own.is_joined = _meetings + 1, True
    return messages


def _key(meeting: object, rank: int) -> str:
    return f"inspector/{meeting}/{rank}"


def _wait(store: Any, keys: list[str], seconds: float) -> bool:
    """The store's own wait ignores signals, and logs an error when it ends in vain."""
    began = time.monotonic()
    while not store.check(keys):
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(min(waited / 10, 0.02))
    return True


def _part(own: _Session) -> None:
    """The store may live in rank 0's process, which must not end while another rank reads it."""
    if own.is_joined and not own.lost:
        keys = [_key(f"{_meetings}-left", rank) for rank in range(1, own.size)]
        if own.rank:
            own.store.set(keys[own.rank - 1], b"")
        elif _wait(own.store, keys, JOIN_SECONDS):
            for key in keys:
                own.store.delete_key(key)


def _portable(error: BaseException, rank: int) -> BaseException:
    """Ours keep their class, since the searches act on it."""
    is_ours = type(error).__module__.startswith("inspector.")
    if is_ours or isinstance(error, KeyboardInterrupt):
        with suppress(Exception):
            return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    return RankError(f"rank {rank} raised {error_text(error, lines=1)}")
