"""Keeps a search quiet, and lets Ctrl-C or a time limit end it with the user's state put back."""

import gc
import logging
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from types import FrameType
from typing import Any
from unittest.mock import patch

from inspector.compat.torch import private
from inspector.observe import sources
from inspector.rerun import lockstep

#: A time limit that had to wait, or that the compiler swallowed, is raised again after this long.
_RETRY_SECONDS = 0.2
#: A clean-up that is overdue and waits at one place for this long is stopped too.
_STUCK_SECONDS = 2.0


class OutOfTime(BaseException):
    """No `Exception`, so that neither the compiler nor the user's code takes it for a failure."""


class Interrupts:
    def __init__(self) -> None:
        self._is_interrupted = False

    def check(self) -> None:
        """Raises for a Ctrl-C that had to wait, or that the compiler swallowed."""
        if self._is_interrupted:
            raise KeyboardInterrupt

    @contextmanager
    def searching(self) -> Iterator[None]:
        thread, emit = threading.get_ident(), logging.StreamHandler.emit
        outer = set(sources.frames(sys._getframe()))

        def quiet_emit(handler: logging.Handler, record: logging.LogRecord) -> None:
            # The autotuner logs each kernel that does not fit, from threads of its own.
            if threading.get_ident() != thread and not record.name.endswith(".select_algorithm"):
                emit(handler, record)

        def on_interrupt(_: int, frame: FrameType | None) -> None:
            self._is_interrupted = True
            if not _is_restoring(frame, outer):
                raise KeyboardInterrupt

        private.skip_with_callees(on_interrupt)
        private.skip_with_callees(quiet_emit)
        with ExitStack() as stack:
            # A full collection takes as long as a small compile, and would be charged to it.
            gc.freeze()
            stack.callback(gc.unfreeze)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(patch.object(logging.StreamHandler, "emit", quiet_emit))
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGINT, on_interrupt)
                stack.callback(signal.signal, signal.SIGINT, before)
            yield


@contextmanager
def limited(seconds: float) -> Iterator[None]:
    """Raises `OutOfTime` in a block that runs longer. Only the main thread, on Unix, can be."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGALRM"):
        yield
        return

    def on_alarm(_: int, frame: FrameType | None) -> None:
        places.append((id(frame), frame.f_lasti) if frame else None)
        is_ours = frame and frame.f_globals.get("__name__", "").startswith("inspector.")
        # A clean-up may wait for ever, as for a pool of compilers that was left half stopped.
        is_stuck = places.count(places[-1]) == places.maxlen and not is_ours
        # While one is on its way out, another would cut short the `finally` blocks.
        if is_stuck or not (_is_restoring(frame, outer) or isinstance(sys.exception(), OutOfTime)):
            places.clear()
            raise OutOfTime

    def unraisable(event: Any, report: Any = sys.unraisablehook) -> None:
        """It met a finalizer, and will be raised again."""
        if event.exc_type is not OutOfTime:
            report(event)

    places: deque[object] = deque(maxlen=round(_STUCK_SECONDS / _RETRY_SECONDS))
    private.skip_with_callees(on_alarm)
    outer = set(sources.frames(sys._getframe()))
    began, handler = perf_counter(), signal.signal(signal.SIGALRM, on_alarm)
    left, interval = signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3), _RETRY_SECONDS)
    try:
        with patch.object(sys, "unraisablehook", unraisable):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if left:
            signal.setitimer(signal.ITIMER_REAL, max(left - perf_counter() + began, 1e-3), interval)


def _is_restoring(frame: FrameType | None, outer: set[FrameType]) -> bool:
    """Whether state is swapped, a module imported or a rank met: none can stop halfway."""
    if lockstep.is_busy():
        return True
    names = ("__enter__", "__exit__", "_find_and_load")
    return any(each.f_code.co_name in names for each in sources.frames(frame) if each not in outer)
