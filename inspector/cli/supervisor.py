"""With `--json`, runs the user's program in a child process, so that a crash gets an answer too."""

import ctypes
import json
import os
import signal
import sys
import tempfile
from contextlib import suppress
from typing import Any

from inspector.answers.answer import Answer, Problem, ProblemKind
from inspector.answers.printer import Printer
from inspector.errors import InspectorError
from inspector.storage import files
from inspector.storage.summary import summary

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG = 1


def supervise(printer: Printer) -> int | None:
    """Forks. The child gets None and goes on. The parent prints the JSON and gets the exit code."""
    if not hasattr(os, "fork"):
        printer.divert(os.fdopen(os.dup(1), "w"))
        return None
    # The child keeps it open until it exits.
    answers = tempfile.TemporaryFile("w+")  # noqa: SIM115
    sys.stdout.flush()
    child = os.fork()
    if not child:
        if sys.platform == "linux":
            # SIGKILL cannot be forwarded, and must not leave the program running.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        printer.divert(answers)
        return None
    with answers:
        status = _wait(child)
        answers.seek(0)
        document: dict[str, Any] = {}
        for line in answers:
            with suppress(ValueError):
                document = json.loads(line)
    if "schema_version" not in document:
        document = _cut_off(status, document.get("recording")).document(printer.command)
    elif status and not (document["error"] or document["exit_code"]):
        document["error"] = _cut_off(status, None).document(printer.command)["error"]
    code = 128 - status if status < 0 else status
    if printer.command != "run" and document["error"] and not code:
        code = 2
    printer.print_json(document | {"exit_code": code})
    return code


def _wait(child: int) -> int:
    """The child's exit code, or minus the signal that ended it."""

    def forward(number: int, _: object) -> None:
        # A terminal sends Ctrl-C to both processes.
        if not (number == signal.SIGINT and _is_in_foreground()):
            with suppress(ProcessLookupError):
                os.kill(child, number)

    for name in _FORWARDED:
        signal.signal(getattr(signal, name), forward)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _is_in_foreground() -> bool:
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


def _cut_off(status: int, recording: str | None) -> Answer:
    """The answer for a process that ended without one, with whatever it had saved."""
    if status < 0:
        message = f"the process was ended by signal {-status} ({signal.strsignal(-status)})"
    else:
        message = f"the process exited with code {status} before the command had finished"
    data = {}
    if recording:
        with suppress(InspectorError):
            data = {"recording": recording} | summary(files.open_path(recording))
    return Answer(data=lambda: data, problem=Problem(ProblemKind.KILLED, message))
