"""The file of a recording that is still open. Each update adds only what is new."""

import gzip
import time
from pathlib import Path

from inspector.analysis.profiles import profiles
from inspector.model import Journal, Profile
from inspector.observe.limits import MIB
from inspector.storage import files
from inspector.storage.document import Document, Writer, dumps
from inspector.storage.ranks import SUFFIX
from inspector.storage.streams import size_of

#: Working out profiles takes long, and they change little.
_PROFILE_SECONDS = 30
#: A file whose updates outweigh both this and its first line is written anew.
_MOST_BYTES = 64 * MIB


class GrowingFile:
    def __init__(self, path: Path, run: str) -> None:
        self.path, self._run = path, run
        self._writer: Writer | None = None
        self._size = self._room = 0
        self._profiles: list[Profile] = []
        self._profiled = time.monotonic()

    def update(self, journal: Journal, environment: dict[str, str]) -> None:
        # After a fault or an interrupt, nothing is known of what the file holds.
        writer, self._writer = self._writer, None
        if time.monotonic() > self._profiled + _PROFILE_SECONDS:
            self._profiles, self._profiled = profiles(journal), time.monotonic()
        marks = {"unfinished": list(journal.compiling), "run": self._run}
        if writer is None or self._room < 0 or size_of(self.path) != self._size:
            self._give_way()
            writer = Writer()
            line = dumps(writer.whole(journal, environment, self._profiles, marks)) + b"\n"
            packed = _packed(line)
            files.write(self.path, lambda: packed, "save")
            self._size, self._room = len(packed), max(len(line), _MOST_BYTES)
        elif changes := writer.changes(journal, environment, self._profiles, marks):
            line = dumps(changes) + b"\n"
            # Opened each time, since the program may close a descriptor and reuse its number.
            with self.path.open("ab") as file:
                self._size += file.write(_packed(line))
            self._room -= len(line)
        self._writer = writer

    def finish(
        self, journal: Journal, environment: dict[str, str], children: dict[str, Document]
    ) -> None:
        """Replaces the updates with one document."""
        marks = {"run": self._run} | ({"children": children} if children else {})
        self._give_way()
        files.save(journal, self.path, environment, marks)

    def _give_way(self) -> None:
        """Moves on to another name if the program has put a file of its own under this one."""
        # An empty file may be one that the program is about to write, once ours has been there.
        is_emptied = self._size and self.path.exists() and not size_of(self.path)
        if is_emptied or not files.is_recording_or_nothing(self.path):
            names = files.numbered(self.path.with_suffix(SUFFIX))
            self.path = next(each for each in names if not each.exists())


def _packed(line: bytes) -> bytes:
    return gzip.compress(line, compresslevel=1, mtime=0)
