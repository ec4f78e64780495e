"""The open recordings. Observers are installed once, and write to all of them through here."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Protocol

from inspector.model import (
    Break,
    Call,
    Cause,
    Compilation,
    Finding,
    Hazard,
    Journal,
    Limit,
    Location,
    Outcome,
    Skip,
)
from inspector.model.calls import Run
from inspector.model.compilation import Detail, Step
from inspector.observe.patches import Patches
from inspector.observe.privacy import remember_environment
from inspector.observe.upstream import MissingUpstream
from inspector.observe.values import error_text
from inspector.settings import settings

#: The open recordings. Replaced whole, never changed, so that readers need no lock.
journals: tuple[Journal, ...] = ()
#: Each is called when `journals` has been replaced.
on_change: list[Callable[[], None]] = []
#: Whatever needs a look at the start of each call, on any thread. One set, so that a repeated hit
#: pays for one check.
slow_path: set[object] = set()
#: Tests turn this on, so that a fault in a hook raises instead of becoming a note.
strict = False

_lock = threading.RLock()
_patches = Patches()
_ids: Counter[str] = Counter()
#: The notes about features that are off, which a recording that opens later needs too.
_turned_off: dict[str, None] = {}


class Frontend(Protocol):
    """A library that generated the code being compiled, and knows the user's names for it."""

    def adopt(self, compilation: Compilation) -> None:
        """Adds its own stages. Called once for each compilation, after dynamo's steps."""

    def translate_cause(self, cause: Cause) -> Cause: ...

    def translate_break(self, site: Break, stack: list[tuple[str, int]]) -> Break:
        """`stack` holds the file and line of each frame at the break, outermost first."""


@dataclass(slots=True)
class OpenCall:
    """What is known so far about the outermost compiled call on a thread."""

    function: str = ""
    frontend: Frontend | None = None
    outcome: Outcome = Outcome.EAGER
    causes: list[Cause] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    raised_at: Location | None = None
    #: Whether `call` opened it, around any calls of torch.compile, and so will log it.
    is_enclosing: bool = False

    def ran(self, compilation: Compilation) -> None:
        self.add(compilation, Outcome.HIT)
        keep(compilation)

    def built(self, compilation: Compilation) -> None:
        """Counts as a recompile if the compilation has causes."""
        self.add(compilation, Outcome.RECOMPILE if compilation.causes else Outcome.COMPILE)
        self.blame(compilation.causes)
        keep(compilation)

    def failed(self, compilation: Compilation) -> None:
        """Keeps the stages of a compile that gave no graph, and leaves the outcome alone."""
        self.add(compilation, Outcome.EAGER)
        self.blame(compilation.causes)
        keep(compilation)

    def blame(self, causes: Iterable[Cause]) -> None:
        # Frames after a graph break meet the same change again, on another line.
        for cause in causes:
            if all(cause.change != known.change for known in self.causes):
                self.causes.append(cause)

    def add(self, compilation: Compilation, outcome: Outcome) -> None:
        if compilation not in self.compilations:
            self.compilations.append(compilation)
        self.outcome = min(self.outcome, outcome, key=list(Outcome).index)

    def finished(self, started: float, seconds: float, error: str) -> Call:
        outcome = Outcome.ERROR if error else self.outcome
        call = Call(self.function, outcome, self.causes, self.compilations, seconds, error)
        return replace(call, started=started, raised_at=self.raised_at)


class ThreadState:
    __slots__ = ("began", "call", "keeps_passes", "muted", "wrapper")

    def __init__(self) -> None:
        self.call: OpenCall | None = None
        #: The frame of the outermost torch.compile wrapper, or a function that finds it. A plain
        #: hit needs neither that frame nor an `OpenCall`, and is cheaper without them.
        self.wrapper: FrameType | Callable[[], FrameType | None] | None = None
        self.muted = self.keeps_passes = False
        #: The `perf_counter_ns` at which the latest call began.
        self.began = 0

    @property
    def frame(self) -> FrameType | None:
        if callable(self.wrapper):
            self.wrapper = self.wrapper()
        return self.wrapper


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


local = _Local()


def _set_journals(*opened: Journal) -> None:
    global journals
    journals = opened
    for listener in on_change:
        listener()


def start(journal: Journal, install: Callable[[Patches], None]) -> None:
    """Opens a recording. `install` puts the observers in place if it is the only one."""
    remember_environment()
    with _lock:
        first = not journals
        if not first:
            journal.environment.update(journals[0].environment)
            journal.notes += _turned_off
        journal.live, journal.began = True, time.time()
        _set_journals(*journals, journal)
        if first:
            try:
                install(_patches)
            except BaseException:
                stop(journal)
                raise


def stop(journal: Journal) -> None:
    with _lock:
        try:
            if journals == (journal,):
                _patches.close()
                _ids.clear()
                _turned_off.clear()
        finally:
            _set_journals(*(other for other in journals if other is not journal))
            journal.live = False
            journal.compiling.clear()


def _forget_in_child() -> None:
    """A forked worker cannot hand its calls back, so it runs without hooks."""
    global journals, _lock
    _lock = threading.RLock()
    journals = ()
    _patches.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def listening() -> bool:
    return bool(journals) and not local.state.muted


def wants_passes() -> bool:
    return (listening() or local.state.keeps_passes) and any(journal.passes for journal in journals)


def ask_for_slow_path(asker: object, is_needed: bool) -> None:
    (slow_path.add if is_needed else slow_path.discard)(asker)


@contextmanager
def muted(keeps_passes: bool = False) -> Iterator[None]:
    """Keeps what this thread compiles and calls out of every recording.

    `keeps_passes` is for a compile whose stages the caller gathers itself.
    """
    state, asker = local.state, object()
    before = state.muted, state.keeps_passes
    state.muted, state.keeps_passes = True, keeps_passes and listening()
    try:
        slow_path.add(asker)
        yield
    finally:
        state.muted, state.keeps_passes = before
        slow_path.discard(asker)


@contextmanager
def only(journal: Journal) -> Iterator[None]:
    """Keeps what happens out of the other open recordings."""
    with _lock:
        others = [each for each in journals if each is not journal]
        _set_journals(journal)
    try:
        yield
    finally:
        with _lock:
            _set_journals(*others, *journals)


class contained:
    """Turns a fault of ours into a note, so that it is never the user's crash.

    Hooks enter it for every node and every traced call, and a generator would cost them more.
    """

    def __init__(self, feature: str) -> None:
        self._feature = feature

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool | None:
        if strict or not isinstance(error, Exception):
            return None
        if isinstance(error, MissingUpstream):
            note(text := f"{self._feature} is off: {error}.")
            _turned_off[text] = None
        else:
            reason = error_text(error, lines=1)
            note(f"{self._feature} failed, so something may be missing: {reason}")
        return True


def defer(compilation: Compilation, feature: str, step: Step) -> None:
    """Adds a step that runs when someone looks. A fault in it costs only a note."""

    def contained_step(detail: Detail) -> None:
        try:
            step(detail)
        except Exception as error:
            if strict:
                raise
            detail.notes.append(f"{feature} failed: {error_text(error, lines=1)}")

    compilation._add_step(contained_step)


def current() -> OpenCall | None:
    """The call that this thread is in."""
    state = local.state
    if state.call is None and state.frame is not None:
        state.call = OpenCall()
    return state.call


@contextmanager
def call(function: str, frontend: Frontend | None = None) -> Iterator[OpenCall]:
    """Records the block as one call, or as a part of the call that is already open."""
    state = local.state
    if not listening():
        yield OpenCall(function, frontend)
    elif outer := current():
        inner_of, outer.frontend = outer.frontend, frontend
        try:
            yield outer
        finally:
            outer.frontend = inner_of
    else:
        opened = OpenCall(function, frontend, is_enclosing=True)
        began = state.began = time.perf_counter_ns()
        error = ""
        try:
            slow_path.add(state)
            state.call = opened
            yield opened
        except BaseException as raised:
            error = error_text(raised)
            raise
        finally:
            state.call = state.wrapper = None
            slow_path.discard(state)
            with contained("Logging a call"):
                log(opened, began, time.perf_counter_ns() - began, error)


def log(opened: OpenCall, began: int, nanoseconds: int, error: str) -> list[tuple[Journal, Run]]:
    """`began` is a `perf_counter_ns`. The call may have ended well before it is logged."""
    started = time.time() - (time.perf_counter_ns() - began) / 1e9
    finished = opened.finished(started, nanoseconds / 1e9, error)
    for compilation in opened.compilations:
        keep(compilation)
    return [(journal, journal.calls.add(finished)) for journal in journals]


def unique_id(wanted: str) -> str:
    """Ids start again after `torch._dynamo.reset()`, but must stay apart in a recording."""
    with _lock:
        _ids[wanted] += 1
        return wanted if _ids[wanted] == 1 else f"{wanted}.{_ids[wanted]}"


def keep(compilation: Compilation) -> None:
    """Adds a compilation to the open recordings, and drops the oldest detail past the cap."""
    if not listening():
        return
    with _lock:
        for journal in journals:
            if compilation in journal.compilations:
                continue
            remember_environment()
            journal.compilations.append(compilation)
            cap = settings.max_compilations
            for oldest in journal.compilations[:-cap]:
                if not oldest.dropped:
                    oldest._without_detail()
                    note(
                        f"Only the newest {cap} compilations keep their graphs and guards. "
                        "To keep more, raise Inspector.max_compilations."
                    )


@contextmanager
def compiling(function: str) -> Iterator[None]:
    """Tells live views what is being compiled."""
    watching = journals if listening() else ()
    try:
        for journal in watching:
            journal.compiling[function] = time.monotonic()
        yield
    finally:
        for journal in watching:
            journal.compiling.pop(function, None)


def note(text: str) -> None:
    for journal in journals:
        journal.note(text)


def report(finding: Finding) -> None:
    if listening():
        for journal in journals:
            journal.report(finding)


def add_break(site: Break) -> None:
    for journal in journals:
        journal.add_break(site)


def add_skip(skip: Skip) -> None:
    for journal in journals:
        journal.add_skip(skip)


def add_hazard(hazard: Hazard) -> None:
    for journal in journals:
        journal.add_hazard(hazard)


def add_limit(limit: Limit) -> None:
    for journal in journals:
        journal.add_limit(limit)
