"""A file's content in chunks, unpacked and as UTF-8, with a progress bar once it takes long."""

import codecs
import gzip
import json
import zlib
from collections.abc import Generator, Iterator
from contextlib import suppress
from io import BufferedIOBase, BufferedReader
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from inspector.observe import limits
from inspector.observe.limits import Unreadable, size_text

CHUNK_BYTES = 1 << 18
PATIENCE_SECONDS = 0.5
_START_BYTES = 80


def _as_cp1252(error: Any) -> tuple[str, int]:
    """On Windows torch writes its log in the locale's code page."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("inspector.cp1252", _as_cp1252)


def progress_bar(total: int) -> Any:
    """Counts bytes read. It draws in a terminal or a notebook, and never into a pipe."""
    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False, "disable": None}
    return tqdm(desc="Reading", total=total or None, delay=PATIENCE_SECONDS, **options)


def first_bytes(file: BufferedReader) -> bytes:
    """The start of a file, unpacked. Nothing is consumed."""
    start = file.peek(_START_BYTES)
    with suppress(zlib.error):
        return zlib.decompressobj(wbits=31).decompress(start, _START_BYTES)
    return start


class _Counted:
    """Counts what is read from a file, since a pipe cannot tell its position."""

    def __init__(self, file: BufferedIOBase, progress: Any) -> None:
        self._file = file
        self._progress = progress
        self.count = 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.count += len(data)
        self._progress.update(len(data))
        return data


class Content:
    """Iterate once. `head` is the start of the text; `cut` is set if its packing ended early."""

    def __init__(self, file: Any, progress: Any) -> None:
        self.cut = False
        self.limit = limits.LOG_BYTES
        self._packed = _Counted(file, progress)
        chunks = self._unpacked(gzipped=file.peek(2)[:2] == b"\x1f\x8b")
        #: The first bytes as they are, which tell an archive.
        self.magic = next(chunks, b"")
        # Log rotation leaves zeros at the start, which would pass for UTF-32.
        encoding = json.detect_encoding(self.magic.lstrip(b"\0"))
        text = codecs.iterdecode(chain([self.magic], chunks), encoding, "inspector.cp1252")
        self._chunks = map(str.encode, text)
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


def size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
