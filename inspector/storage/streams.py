"""A file's content in chunks, unpacked and as UTF-8, with a progress bar once it takes long."""

import codecs
import gzip
import time
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from itertools import chain
from pathlib import Path
from typing import Any

from inspector.storage import limits
from inspector.storage.limits import Unreadable, size_text

CHUNK_BYTES = 1 << 18
PATIENCE_SECONDS = 0.5


class Progress:
    """Counts bytes read. It draws in a terminal or a notebook, and never into a pipe."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._began = time.monotonic()
        self._bar: Any = None

    def advance(self, size: int) -> None:
        self._done += size
        if self._bar is not None:
            self._bar.update(size)
        elif time.monotonic() - self._began >= PATIENCE_SECONDS:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                desc="Reading",
                total=self._total or None,
                initial=self._done,
                unit="B",
                unit_scale=True,
                leave=False,
                disable=None,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Counted:
    """Counts what is read from a file, since a pipe cannot tell its position."""

    def __init__(self, file: BufferedIOBase, progress: Progress) -> None:
        self._file = file
        self._progress = progress
        self.count = 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.count += len(data)
        self._progress.advance(len(data))
        return data


class Content:
    """Iterate once. `head` is the start of the text; `cut` is set if its packing ended early."""

    def __init__(self, file: Any, progress: Progress) -> None:
        self.cut = False
        self.limit = limits.LOG_BYTES
        self._packed = _Counted(file, progress)
        self._chunks = _as_utf8(self._unpacked(gzipped=file.peek(2)[:2] == b"\x1f\x8b"))
        self.head = next(self._chunks, b"")

    def __iter__(self) -> Iterator[bytes]:
        return chain([self.head], self._chunks)

    def _unpacked(self, gzipped: bool) -> Generator[bytes, None, None]:
        packed: Any = self._packed
        read = gzip.GzipFile(fileobj=packed, mode="rb").read1 if gzipped else packed.read
        size = 0
        while True:
            # `read1` hands over all that precedes a cut, where `read` would lose its last chunk.
            chunk = bytearray()
            try:
                while len(chunk) < CHUNK_BYTES and (piece := read(CHUNK_BYTES)):
                    chunk += piece
            except EOFError:
                self.cut = True
            except (gzip.BadGzipFile, zlib.error) as error:
                raise Unreadable(f"its compressed data is damaged ({error})") from error
            size += len(chunk)
            self._check(size)
            if chunk:
                yield bytes(chunk)
            if self.cut or not chunk:
                return

    def _check(self, size: int) -> None:
        if size > self.limit:
            raise Unreadable(f"it is larger unpacked than the limit of {size_text(self.limit)}")
        if size > max(limits.EXPANSION_FREE_BYTES, limits.EXPANSION * self._packed.count):
            raise Unreadable(
                f"it unpacks past the limit of {limits.EXPANSION} times its compressed size"
            )


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    # PowerShell's `>` writes UTF-16.
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        decoder = codecs.getincrementaldecoder("utf-16")("replace")
        for chunk in chain([first], chunks):
            yield decoder.decode(chunk).encode()
    else:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks


@contextmanager
def opened(path: Path, progress: Progress) -> Iterator[Content]:
    with path.open("rb") as file:
        yield Content(file, progress)


def size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
