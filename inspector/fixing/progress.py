"""Keeps a search quiet, tells how far it is, and lets Ctrl-C end it safely."""

import gc
import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from types import FrameType
from typing import Any
from unittest.mock import patch

from inspector.compat.torch import private
from inspector.observe import sources


class Progress:
    def __init__(self, say: Callable[[str], None], guess: float) -> None:
        """`guess` is the seconds of a trial, until one has been made."""
        self._say, self._guess = say, guess
        self.trials = 0
        self._began = perf_counter()
        self._is_interrupted = False

    def trying(self, edit: str, more: int) -> None:
        """`more` edits are known that may be tried after this one."""
        self.check()
        each = (perf_counter() - self._began) / self.trials if self.trials else self._guess
        self.trials += 1
        seconds = max(each * (more + 1), 1)
        left = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
        self._say(f"Edit {self.trials} of {self.trials + more}, about {left} left: {edit}")

    def check(self) -> None:
        """Raises for a Ctrl-C that had to wait, or that the compiler swallowed."""
        if self._is_interrupted:
            raise KeyboardInterrupt

    @contextmanager
    def searching(self) -> Iterator[None]:
        thread, emit = threading.get_ident(), logging.StreamHandler.emit

        def quiet_emit(handler: "logging.StreamHandler[Any]", record: logging.LogRecord) -> None:
            if threading.get_ident() != thread:
                emit(handler, record)

        def on_interrupt(_: int, frame: FrameType | None) -> None:
            self._is_interrupted = True
            # In the middle of putting the user's state back, it has to wait.
            if not any(
                f.f_code.co_name in ("__enter__", "__exit__") for f in sources.frames(frame)
            ):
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
