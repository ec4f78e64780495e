"""Locations that keep their text, read while the file or the cell is still as it ran."""

import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import PurePath
from types import CodeType, FrameType

from inspector.model import Caller, Location
from inspector.observe.cells import cell_number

# On Windows the standard library is in `Lib` or `lib`, with no version in the path.
_STANDARD_LIBRARY = re.compile(
    r"^<frozen |(/lib(64)?/python3\.\d+t?"
    r"|^\w:(?i:/.*(python|conda|forge|/envs/)[^/]*(/[\d.]+(/x64)?)?/lib))"
    r"/(?!(site|dist)-packages/)"
)
# FX and inductor write these, and run them as the user's graphs.
_GENERATED = re.compile(r"^<eval_with_key>|[/\\]c[a-z2-7]{51}\.py$")


def locate(file: str, line: int) -> Location:
    return Location(file, line, linecache.getline(file, line).strip(), cell_number(file))


def read(files: Iterable[str]) -> dict[str, list[str]]:
    """The lines of each file that has any. They are linecache's own lists, so cost no memory."""
    return {file: lines for file in files if (lines := linecache.getlines(file))}


@cache
def in_package(file: str, *packages: str) -> bool:
    """Whether a file is part of one of these installed packages, here or on another machine."""
    parts = PurePath(file.replace("\\", "/")).parts
    if any(
        parent in ("site-packages", "dist-packages", "pytorch") and child in packages
        for parent, child in pairwise(parts)
    ):
        return True
    homes = (getattr(sys.modules.get(name), "__file__", None) for name in packages)
    return any(home and PurePath(file).is_relative_to(PurePath(home).parent) for home in homes)


@cache
def library_of(file: str) -> str:
    """The installed package that a file is part of, or nothing."""
    steps = pairwise(PurePath(file.replace("\\", "/")).parts)
    found = [child for parent, child in steps if parent in ("site-packages", "dist-packages")]
    return found[-1].removesuffix(".py") if found else "torch" * in_package(file, "torch")


def is_installed(file: str) -> bool:
    return bool(library_of(file))


def users_frame(stack: Sequence[tuple[str, int]]) -> tuple[str, int] | None:
    """The innermost frame that is neither torch's nor Python's own; failing that, the innermost."""
    outside = [frame for frame in stack if is_users(frame[0])]
    return (outside or stack)[-1] if stack else None


@cache
def is_users(file: str) -> bool:
    """Whether a file is part of the user's program. A model from a library is."""
    is_standard = _STANDARD_LIBRARY.search(file.replace("\\", "/"))
    return not (in_package(file, "torch", "inspector") or is_standard)


def is_editable(file: str) -> bool:
    """Whether advice may ask for a change to this file."""
    return is_users(file) and not (is_installed(file) or _GENERATED.search(file))


def editable_frame(stack: Sequence[tuple[str, int]]) -> tuple[str, int] | None:
    """The innermost frame that the user can edit; failing that, `users_frame`."""
    return next((each for each in reversed(stack) if is_editable(each[0])), users_frame(stack))


def caller_of(stack: Iterable[tuple[str, int, str]]) -> Caller:
    """From the file, line and name of each frame around a call, innermost first."""
    library = entry = ""
    for file, line, name in stack:
        if is_editable(file):
            return Caller(locate(file, line), library, entry)
        # A nested function is a decorator's wrapper, which only hands the arguments on.
        if is_users(file) and "<locals>" not in name:
            library, entry = library_of(file), name
    return Caller(None, library, entry)


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """A running frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def passed_through(error: BaseException) -> list[tuple[str, int]]:
    """The file and line of each frame in an exception's traceback, outermost first."""
    return [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]


def lines_of(code: CodeType) -> set[tuple[str, int | None]]:
    return {(code.co_filename, line) for _, _, line in code.co_lines()}
