"""The difference between two versions of a project, as `git apply` takes it."""

import difflib
import io
import os
from collections.abc import Callable

from inspector.fixing.source import Project

_NO_NEWLINE = b"\n\\ No newline at end of file\n"


def unified(old: Project, new: Project, name_of: Callable[[str], str]) -> bytes:
    """With no `diff --git` line, since git would then take the paths from the repository's top."""
    lines: list[bytes] = []
    for file, text in old.texts.items():
        sides = (io.BytesIO(each).readlines() for each in (text, new.texts[file]))
        names = (_quoted(f"{side}/{name_of(file)}") for side in "ab")
        lines += difflib.diff_bytes(difflib.unified_diff, *sides, *names)  # type: ignore[arg-type]
    return b"".join(line if line.endswith(b"\n") else line + _NO_NEWLINE for line in lines)


def _quoted(name: str) -> bytes:
    plain = os.fsencode(name)
    if not any(byte < 32 or byte in b'"\\' for byte in plain):
        # Without the tab, other tools would end the name at its first space.
        return plain + b"\t" * (b" " in plain)
    return b'"' + b"".join(b"\\%03o" % byte for byte in plain) + b'"'
