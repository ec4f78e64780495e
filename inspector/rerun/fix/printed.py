"""What a program logs, and what it writes to stderr itself."""

import logging
import sys
from collections import defaultdict
from contextlib import redirect_stderr
from typing import Any
from unittest import mock

from inspector.observe import sources
from inspector.observe.patches import Patches


class Printed:
    """Records are kept without the times that handlers add, and reach no handler."""

    def __init__(self) -> None:
        self._parts: dict[str, list[str]] = defaultdict(list)

    def install(self, patches: Patches) -> None:
        parts, hand_on = self._parts, logging.Logger.callHandlers

        def keep(logger: logging.Logger, record: logging.LogRecord) -> None:
            # Torch's own messages are about the compiles, which an edit is meant to change.
            if record.name.partition(".")[0] == "torch":
                # The recording itself listens to torch's structured trace, which is below this.
                if record.levelno < logging.INFO:
                    hand_on(logger, record)
            elif record.levelno >= logging.WARNING or sources.is_editable(record.pathname):
                parts["the log"].append(f"{record.levelname} {record.getMessage()}\n")

        patches.enter_context(mock.patch.object(logging.Logger, "callHandlers", keep))
        patches.enter_context(redirect_stderr(_Stderr(sys.stderr, parts["stderr"])))

    def texts(self) -> dict[str, str]:
        return {name: "".join(parts) for name, parts in self._parts.items()}


class _Stderr:
    """Warnings and progress bars go there too, and differ from run to run."""

    def __init__(self, stream: Any, parts: list[str]) -> None:
        self._stream, self._parts = stream, parts

    def write(self, text: str) -> Any:
        # Python itself writes with no frame, as for an error in an exit handler.
        if (caller := sys._getframe().f_back) and sources.is_editable(caller.f_code.co_filename):
            self._parts.append(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
