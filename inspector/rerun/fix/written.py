"""The text files that a program writes, such as a table of its losses."""

import gc
import io
import os
from contextlib import suppress
from itertools import islice
from typing import Any

# A checkpoint's bytes change with any rounding, so only files named as text are compared.
_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".json", ".jsonl", ".yaml", ".yml", ".md")
_MOST_LINES = 10_000


class Written:
    def __init__(self) -> None:
        #: By path, the byte at which this run's part begins.
        self._starts: dict[str, int] = {}

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """For `sys.addaudithook`, which hears of a file before it is opened."""
        if event != "open" or isinstance(arguments[0], int):
            return
        name, flags = os.fsdecode(arguments[0]), arguments[2]
        if name.endswith(_SUFFIXES) and flags & (os.O_WRONLY | os.O_RDWR):
            path = os.path.abspath(name)
            if flags & os.O_APPEND and os.path.exists(path):
                self._starts.setdefault(path, os.path.getsize(path))
            else:
                self._starts[path] = 0

    def texts(self) -> dict[str, str]:
        # Many programs leave their log open until Python exits.
        for each in gc.get_objects() if self._starts else ():
            if type(each) is io.TextIOWrapper:
                with suppress(OSError, ValueError):
                    each.flush()
        found = {}
        for path in filter(os.path.isfile, list(self._starts)):
            with suppress(OSError), open(path, "rb") as file:
                file.seek(self._starts[path])
                found[path] = b"".join(islice(file, _MOST_LINES)).decode(errors="backslashreplace")
        return found
