"""When a running program's recording is saved. It takes no signal, and shows no thread."""

import _thread
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from inspector.errors import InspectorError
from inspector.model import CallLog, Journal
from inspector.model.calls import Appender, Run

_PERIOD_SECONDS = 1.0
#: This many of each kind of call are saved before they return. Later repeats wait for the thread.
_SAVED_AT_ONCE = 20
#: After a save that failed, none is tried for this many times as long as that one took.
_PAUSE = 50


class Autosave:
    def __init__(
        self, journal: Journal, save: Callable[[], None], warn: Callable[[Exception], None]
    ) -> None:
        """`warn` hears of the first save that could not be written."""
        self.lock = threading.RLock()
        self._save, self._warn = save, warn
        self._is_started = self._is_stopped = self._is_saving = self._has_warned = False
        self._paused_until = 0.0
        journal.calls = _WatchedLog(self)

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            # `threading` would list it, and a program that joins all threads would wait forever.
            # Python starts no thread while it exits.
            with suppress(RuntimeError):
                _thread.start_new_thread(self._repeat, ())

    def save(self) -> None:
        with self.lock:
            # A signal's handler can make a compiled call in the middle of a save.
            began = time.monotonic()
            if self._is_stopped or self._is_saving or began < self._paused_until:
                return
            self._is_saving = True
            try:
                self._save()
            except Exception as error:
                # The next save starts the file anew, which takes as long as the recording is large.
                now = time.monotonic()
                self._paused_until = now + _PAUSE * (now - began)
                if isinstance(error, OSError | InspectorError) and not self._has_warned:
                    self._has_warned = True
                    self._warn(error)
            finally:
                self._is_saving = False

    def stop(self) -> None:
        with self.lock:
            self._is_stopped = True

    def _repeat(self) -> None:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self._is_stopped:
            time.sleep(_PERIOD_SECONDS)
            self.save()


class _WatchedLog(CallLog):
    def __init__(self, autosave: Autosave) -> None:
        super().__init__()
        self._autosave = autosave

    def appender(self, run: Run) -> Appender | None:
        return super().appender(run) if self._has_many(run) else None

    def _has_many(self, run: Run) -> bool:
        # A count is never too high, and asking for the runs brings it up to date.
        return run.count > _SAVED_AT_ONCE or self.runs[run.index].count > _SAVED_AT_ONCE

    def repeat(self, run: Run, nanoseconds: int, started: int = 0) -> None:
        CallLog.repeat(self, run, nanoseconds, started)
        if not self._has_many(run):
            self._autosave.save()
            self._autosave.start()
