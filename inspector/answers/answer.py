"""The result of a command, before it is printed as text or as JSON."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from inspector.errors import InspectorError

#: Goes up when a key is removed or changes its meaning. Adding a key or a kind keeps it.
SCHEMA_VERSION = 1
ERROR, INTERRUPTED = 2, 130


class ProblemKind(StrEnum):
    #: An option is missing, unknown or has a bad value.
    USAGE = "usage"
    #: A file, a folder or a device cannot be used.
    BAD_INPUT = "bad_input"
    #: The user's program raised an exception, or exited with a code other than 0.
    PROGRAM_FAILED = "program_failed"
    #: The process ended without an answer: by a signal, a crash in native code or `os._exit`.
    KILLED = "killed"
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"
    #: A bug in this package.
    INTERNAL = "internal"


@dataclass(frozen=True)
class Problem:
    kind: ProblemKind
    message: str


class CommandError(InspectorError):
    """An error with a kind for the JSON output. Any other `InspectorError` is `bad_input`."""

    def __init__(self, kind: ProblemKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Action(StrEnum):
    SHOW = "show"
    SHOW_ALL = "show_all"
    DASHBOARD = "dashboard"
    RUN = "run"
    FIX = "fix"
    APPLY = "apply"
    CHECK = "check"
    PROFILE = "profile"
    TUNE = "tune"
    DOCTOR = "doctor"
    HELP = "help"


@dataclass(frozen=True)
class Step:
    """A suggested command."""

    action: Action
    #: Such as `To apply it`.
    purpose: str
    argv: tuple[str, ...]

    @property
    def command(self) -> str:
        return shlex.join(self.argv)

    def __str__(self) -> str:
        return f"{self.purpose}: {self.command}"


@dataclass(frozen=True)
class Answer:
    text: str = ""
    #: Gives the command's own JSON keys. They can be large, so only `--json` asks for them.
    data: Callable[[], dict[str, Any]] = dict
    steps: Sequence[Step] = ()
    exit_code: int = 0
    problem: Problem | None = None

    @classmethod
    def failed(cls, kind: ProblemKind, message: str, steps: Sequence[Step] = ()) -> "Answer":
        code = INTERRUPTED if kind == ProblemKind.INTERRUPTED else ERROR
        return cls(steps=steps, exit_code=code, problem=Problem(kind, message))

    def document(self, command: str | None) -> dict[str, Any]:
        head = {
            "schema_version": SCHEMA_VERSION,
            "command": command,
            "exit_code": self.exit_code,
            "error": self.problem and asdict(self.problem),
            "next": [asdict(step) | {"command": step.command} for step in self.steps],
        }
        return {key: _finite(value) for key, value in (head | self.data()).items()}

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [self.text, "\n".join(map(str, self.steps))]))


def _finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
