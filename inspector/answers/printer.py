"""Prints a command's answer, and keeps the program's own output out of the JSON."""

import io
import json
import os
import sys
from contextlib import suppress
from typing import IO, Any

from inspector.answers.answer import Answer
from inspector.storage import ranks


class Printer:
    def __init__(self, command: str | None, *, as_json: bool) -> None:
        self.command, self.as_json = command, as_json
        # The program may replace `sys.stdout` and `sys.stderr`.
        self._out: IO[str] = sys.stdout
        self._err: IO[str] = sys.stderr
        self._process = os.getpid()
        self._is_diverted = False

    def divert(self, target: IO[str]) -> None:
        """Writes the JSON to `target`, and sends all else that goes to stdout to stderr.

        This lasts until the process ends, so it covers exit handlers, C code and child processes.
        """
        self._out, self._process, self._is_diverted = target, os.getpid(), True
        os.dup2(2, 1)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)

    def announce(self, recording: str) -> None:
        """Gives the supervisor the recording's path, in case this process dies."""
        if hasattr(os, "fork"):
            self.print_json({"recording": recording})

    def print(self, answer: Answer) -> int:
        """Prints the answer, and returns its exit code."""
        if self.as_json:
            self.print_json(answer.document(self.command))
        elif answer.text:
            self._write(str(answer))
        if answer.problem and not answer.text:
            with suppress(OSError, ValueError):
                print(f"inspector: {answer.problem.message}", file=self._err, flush=True)
        return answer.exit_code

    def print_json(self, document: dict[str, Any]) -> None:
        # A process that the program forked must not add a second document.
        if os.getpid() == self._process and (self._is_diverted or self._speaks_for_job()):
            # The supervisor takes the last line.
            indent = None if self._is_diverted else 2
            self._write(json.dumps(document, indent=indent, allow_nan=False))

    def _speaks_for_job(self) -> bool:
        runs_program = self.command in ("run", "fix", "tune")
        return not runs_program or ranks.launched().get("rank", "0") == "0"

    def _write(self, text: str) -> None:
        if isinstance(self._out, io.TextIOWrapper):
            # A terminal's code page may lack a letter of the user's names.
            self._out.reconfigure(errors="backslashreplace")
        try:
            print(text, file=self._out, flush=True)
        except BrokenPipeError:
            # The reader, such as `head`, has enough. Python would complain again when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._out.fileno())
