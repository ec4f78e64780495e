"""Finds the records of a `TORCH_TRACE` log among whatever else a job wrote around them.

A record is a header line that ends in JSON, then its payload, each line of it behind a tab.
The header holds the payload's MD5, which tells a whole payload from a cut or a padded one.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from inspector.observe import limits
from inspector.observe.limits import Unreadable, size_text

_HEADER = re.compile(
    rb"V\d{4} \d\d:\d\d:\d\d\.\d+ +(\d+) [^\]\n]{1,1000}\] "
    rb'(?=\{"(?:(?:artifact|graph_dump)": \{"name": ")?([^"\n]{1,200})")'
)
_CUT_HEADER = re.compile(rb"(?:^|[\s:\]])V(?:\d{0,4}|\d{4} [\d:.]*(?: [^\]]*(?:\](?: \{.*)?)?)?)$")
_UNINDENTED = re.compile(rb"\n(?!\t)")
_DIGEST = re.compile(rb'"has_payload": "([0-9a-f]{32})"\}\s*$')
# Labels that torch, torchrun --tee, srun --label and mpirun --tag-output put before each line.
_LABEL = re.compile(rb"\[(rank|default|trainer|worker|\d+,) ?(\d{1,7})\]|^ *()(\d{1,7}): ?$")
_END_OF_PROGRAM = re.compile(rb"\nRange constraints: \{.*\}\s*$")
_LONGEST_PREFIX = 200


class Record:
    """Nothing is parsed until asked for, since most records are of no use to us."""

    __slots__ = ("_metadata", "label", "name", "pieces", "process", "size")

    def __init__(self, name: str, metadata: bytes, process: bytes, label: "Label") -> None:
        #: The kind of record, or the name of the artifact.
        self.name = name
        self.process = process
        self.label = label
        self._metadata = metadata
        #: Runs of payload lines, each line with the newline and the tab before it.
        self.pieces: list[bytes] = []
        self.size = 0

    def add(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.size += len(piece)
        if self.size > limits.PAYLOAD_BYTES:
            limit = size_text(limits.PAYLOAD_BYTES)
            raise Unreadable(f"one of its records is larger than the limit of {limit}")

    def metadata(self) -> Any:
        return limits.parse_json(self._metadata)

    def payload(self) -> str:
        return self._payload()[0].decode(errors="replace").replace("\r\n", "\n")

    def is_whole(self) -> bool:
        try:
            self.metadata()
            text, checked = self._payload()
            # An edited payload fails its check, but a program and JSON show their own ends.
            has_ended = checked or bool(_END_OF_PROGRAM.search(text[-10_000:]))
            return has_ended or isinstance(limits.parse_json(text), dict | list)
        except ValueError:
            return False

    def _payload(self) -> tuple[bytes, bool]:
        """A payload that fails its check is still returned: people edit paths out of logs."""
        text = b"".join(self.pieces).replace(b"\n\t", b"\n")[1:]
        digest = _DIGEST.search(self._metadata[-80:])
        if digest is None:
            return b"", True
        wanted = digest[1].decode()
        if _md5(text).hexdigest() == wanted:
            return text, True
        # Other output that begins with a tab looks like more of the payload.
        running, end = _md5(b""), 0
        for line in text.split(b"\n"):
            running.update(line)
            end += len(line) + 1
            if running.hexdigest() == wanted:
                return text[: end - 1], True
            running.update(b"\n")
        return text, False


def _md5(data: bytes) -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)


#: What kind of label a line bears, such as `rank`, and its number. None for a bare line.
Label = tuple[bytes, int] | None


class Scanner:
    """Iterates over the records. Afterwards `cut` says whether the last one was incomplete."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self.cut = False
        self._chunks = chunks
        self._tail = b""
        #: Ranks that share a stream interleave line by line, so each has a record under way.
        self._open: dict[Label, Record] = {}
        self._forms: set[bytes] = set()
        self._labels: dict[bytes, Label] = {}

    def __iter__(self) -> Iterator[Record]:
        current: Record | None = None
        for block in self._blocks():
            payload_mark = b"\t" if self._forms else b"\n\t"
            if b'] {"' not in block and not (self._open and payload_mark in block):
                continue
            for segment in _UNINDENTED.split(block):
                end = segment.find(b"\n")
                line = segment if end < 0 else segment[:end]
                if (self._forms or line[:1] == b"[") and self._continues(line):
                    pass
                elif header := _HEADER.search(line):
                    label = self._header_label(line[: header.start()])
                    yield from self._ended_by(label, header[1])
                    name = header[2].decode(errors="replace")
                    current = Record(name, line[header.end() :], header[1], label)
                    self._open[label] = current
                if end >= 0 and current is not None:
                    current.add(segment[end:])
        self.cut = bool(self._open and self._tail and _CUT_HEADER.search(self._tail[:2000]))
        for record in self._open.values():
            if record.is_whole():
                # A final newline is all that may be missing.
                self.cut = self.cut and not _HEADER.search(self._tail)
                yield record
            else:
                self.cut, self._tail = True, b""

    def _ended_by(self, label: Label, process: bytes) -> Iterator[Record]:
        """Torch labels a process's lines only once it has joined its group."""
        for other in (None,) if label else tuple(self._open):
            if other in self._open and self._open[other].process == process:
                yield self._open.pop(other)
        if label in self._open:
            yield self._open.pop(label)

    def _continues(self, line: bytes) -> bool:
        """Takes a payload line that bears the same kind of prefix as the headers."""
        tab = line.find(b"\t", 0, _LONGEST_PREFIX)
        if tab <= 0:
            return False
        prefix = line[:tab]
        is_known = prefix in self._labels or _form(prefix) in self._forms
        if not (is_known or _LABEL.fullmatch(prefix.rstrip(b": "))):
            return False
        # Labels may begin in the middle of a record.
        self._forms.add(_form(prefix))
        if record := self._open.get(self._label(prefix)) or self._open.get(None):
            record.add(b"\n" + line[tab:])
        return True

    def _header_label(self, prefix: bytes) -> Label:
        if not prefix or len(prefix) > _LONGEST_PREFIX:
            return None
        if prefix not in self._labels and len(self._forms) < 1000:
            self._forms.add(_form(prefix))
        return self._label(prefix)

    def _label(self, prefix: bytes) -> Label:
        if prefix not in self._labels:
            if len(self._labels) > 10_000:
                self._labels.clear()  # Time stamps make every prefix new.
            found = _LABEL.search(prefix)
            self._labels[prefix] = found and (found[1] or b"", int(found[2] or found[4]))
        return self._labels[prefix]

    def _blocks(self) -> Iterator[bytes]:
        """Whole lines, each with a newline before it and none after."""
        pending: list[bytes] = []
        size = 0
        for number, chunk in enumerate(self._chunks):
            if number == 0:
                newline = b"\r" if b"\n" not in chunk and b"\rV" in chunk else b"\n"
            if newline == b"\r":
                chunk = chunk.replace(b"\r", b"\n")
            first = chunk.find(b"\n")
            if size + (len(chunk) if first < 0 else first) > limits.LINE_BYTES:
                limit = size_text(limits.LINE_BYTES)
                raise Unreadable(f"one of its lines is longer than the limit of {limit}")
            if first < 0:
                pending.append(chunk)
                size += len(chunk)
                continue
            lines, _, rest = chunk.rpartition(b"\n")
            yield _unix(b"".join([b"\n", *pending, lines]))
            pending, size = [rest], len(rest)
        self._tail = _unix(b"".join(pending))
        yield b"\n" + self._tail


def _unix(block: bytes) -> bytes:
    if b"\r" not in block:
        return block
    return block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").rstrip(b"\r")


def _form(prefix: bytes) -> bytes:
    """A prefix without what varies from line to line."""
    return prefix.translate(None, b"0123456789 ")
