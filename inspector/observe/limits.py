"""How much a file may ask of us, and JSON parsing that keeps to it."""

import json
from typing import Any

from inspector.errors import InspectorError

MIB = 1 << 20

#: The unpacked size of a recording, which is parsed in one piece.
RECORDING_BYTES = 1024 * MIB
#: The unpacked size of one log, which is streamed.
LOG_BYTES = 32 * 1024 * MIB
#: One line of a log, and one record's payload.
LINE_BYTES = 32 * MIB
PAYLOAD_BYTES = 256 * MIB
#: Real files unpack to at most about 50 times their size. Small ones may do as they like.
EXPANSION = 200
EXPANSION_FREE_BYTES = 64 * MIB
#: Levels of JSON arrays and objects. Real files have fewer than 12.
NESTING = 100


class Unreadable(InspectorError):
    """What is wrong with a file, as a clause. The caller adds the file's name."""


class Foreign(Unreadable):
    """The file is empty or of another kind, so a folder's reader passes over it."""


def size_text(size: int) -> str:
    for unit, name in ((1024 * MIB, "GiB"), (MIB, "MiB")):
        if size >= unit:
            return f"{size // unit} {name}"
    return f"{size} bytes"


_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def _too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= NESTING:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_ONE_BRACKET, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    # Each round takes off the innermost level.
    for depth in range(NESTING + 1):
        if b"[" * (NESTING + 1 - depth) in brackets:
            return True
        if b"[]" not in brackets:
            break
        brackets = brackets.replace(b"[]", b"")
    return False


def parse_json(text: bytes) -> Any:
    """Raises `ValueError` for bad JSON. Depth is checked first: the parser recurses in C."""
    if _too_deep(text):
        raise Unreadable(f"its JSON is nested deeper than the limit of {NESTING} levels")
    return json.loads(text)
