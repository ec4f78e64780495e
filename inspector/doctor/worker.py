"""A process for the probes, so that one which crashes or hangs cannot end the report."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class Crashed(Exception):
    """The process ended without an answer. The message is its signal or its status."""


class Worker:
    """Runs functions one at a time. A crash or a `TimeoutError` costs only that call."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        if self._process is None:
            self._start()
        try:
            self._pipe.send((function, args))
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(2)
            ending = _ending(self._process.exitcode)
            self.stop()
            raise Crashed(ending) from None
        self.stop()
        raise TimeoutError

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        self._process = process
        theirs.close()

    def stop(self, grace: float = 0) -> None:
        """Ends the process and the compilers that it started, after `grace` seconds to clean up."""
        if (process := self._process) is None:
            return
        self._process = None
        self._pipe.close()
        try:
            process.join(grace)
        finally:
            if sys.platform != "win32":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join(2)


def _ending(code: int | None) -> str:
    with suppress(ValueError):
        if code is not None and code < 0:
            return signal.Signals(-code).name
    return f"status {code}"


def _serve(pipe: Connection) -> None:
    if sys.platform != "win32":
        os.setsid()
    # What the compilers print has paths in it, and would spoil the JSON.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    with suppress(EOFError):
        while True:
            function, args = pipe.recv()
            pipe.send(function(*args))
