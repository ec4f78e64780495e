"""The recordings of a program's child processes, which lie beside its own until it ends."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from inspector.observe.limits import Unreadable
from inspector.storage import document
from inspector.storage.document import Document
from inspector.storage.ranks import SUFFIX
from inspector.storage.streams import progress_bar, size_of


def _folder(target: Path) -> Path:
    return target.with_name(f".{target.name}.children")


def _files(target: Path) -> list[Path]:
    return sorted(_folder(target).glob(f"[0-9]*-[0-9]*{SUFFIX}"))


def new_file(target: Path) -> Path:
    """Names sort by the time of the start, and stay apart when a process id comes again."""
    return _folder(target) / f"{time.time_ns()}-{os.getpid()}{SUFFIX}"


def beside(target: Path, run: object) -> dict[str, Document]:
    """By file name. One that cannot be read becomes a recording that says so."""
    found = {}
    for path in _files(target):
        try:
            with path.open("rb") as file, progress_bar(size_of(path)) as progress:
                child = document.parse(document.content_of(file, progress))
        except FileNotFoundError:
            continue  # The program has just ended, and taken it into its own file.
        except (Unreadable, OSError) as error:
            child = document.of_note(f"A child process is left out: {error}.") | {"run": run}
        if child.get("run") == run:
            found[path.stem] = child
    return found


@contextmanager
def collected(target: Path, run: str) -> Iterator[dict[str, Document]]:
    """Gives the documents, and then deletes their files, but for those that may still grow."""
    alive = {path.stem for path in _files(target) if _is_alive(path.stem.partition("-")[2])}
    found = beside(target, run)
    yield found
    _delete(target, [path for path in _files(target) if path.stem in found.keys() - alive])


def _is_alive(process: str) -> bool:
    try:
        return psutil.Process(int(process)).status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError):
        return False


def discard(target: Path) -> None:
    """Deletes what an earlier run left."""
    _delete(target, _files(target))


def move(target: Path, other: Path) -> None:
    """Has them lie beside `other`, in place of those that it had."""
    discard(other)
    with suppress(OSError):
        _folder(target).rename(_folder(other))


def _delete(target: Path, paths: list[Path]) -> None:
    with suppress(OSError):
        for path in paths:
            path.unlink()
        _folder(target).rmdir()
