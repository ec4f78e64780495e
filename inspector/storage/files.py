"""Saving a journal, and opening whatever a path holds."""

import codecs
import gzip
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from inspector.analysis.profiles import profiles
from inspector.errors import InspectorError
from inspector.model import Journal
from inspector.observe import limits
from inspector.observe.limits import Foreign, Unreadable, size_text
from inspector.storage import children, document, ranks
from inspector.storage.merge import merge
from inspector.storage.streams import first_bytes, progress_bar, size_of

#: Ends the name of a recording that a later run has taken the place of.
BACKUP_SUFFIX = ".bak"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive",
    b"BZh9": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
}


def save(
    journal: Journal,
    path: str | os.PathLike[str],
    environment: dict[str, str] | None = None,
    marks: document.Document | None = None,
) -> None:
    def packed() -> bytes:
        knows_ranks = journal.origin == "log" or {"rank", "ranks"} & journal.environment.keys()
        known = environment or ({} if knows_ranks else ranks.joined() or ranks.launched())
        timed = profiles(journal, with_limits=True) if journal.samples else journal.profiles
        text = document.dumps(document.Writer().whole(journal, known, timed, marks or {}))
        if len(text) > limits.RECORDING_BYTES:
            raise OSError(
                f"it would exceed the limit of {size_text(limits.RECORDING_BYTES)} unpacked; "
                "lower Inspector.max_compilations"
            )
        return gzip.compress(text, compresslevel=6, mtime=0)

    require_recording_or_nothing(path)
    write(path, packed, "save")


def is_recording_or_nothing(path: Path) -> bool:
    """Whether a recording may take the place of what is there."""
    start = _start_of(path)
    return not start or document.looks_like_json(start)


def require_recording_or_nothing(path: str | os.PathLike[str]) -> None:
    if not is_recording_or_nothing(given := _as_path(path)):
        raise _in_the_way("save", given, "a recording")


def require_same_kind(path: str | os.PathLike[str], kind: str, *starts: bytes) -> None:
    """Refuses to have a file replaced unless it is empty, or begins as one of this kind does."""
    start = _start_of(given := _as_path(path))
    if start and not start.startswith(starts):
        raise _in_the_way("write", given, kind)


def _start_of(path: Path) -> bytes:
    """Empty for what holds no data. `write` names the cause if a path cannot be written."""
    if not os.path.isfile(path):
        return b""
    with suppress(OSError), path.open("rb") as file:
        return first_bytes(file).removeprefix(codecs.BOM_UTF8).lstrip(b"\0")
    return b"unreadable"


def _in_the_way(verb: str, path: Path, kind: str) -> InspectorError:
    return InspectorError(
        f"cannot {verb} {_shown(path)}: it exists and is not {kind}; "
        "choose another name, or delete it first"
    )


def numbered(path: Path) -> Iterator[Path]:
    """`run-2.inspector`, `run-3.inspector` and so on."""
    return (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def write(path: str | os.PathLike[str], content: Callable[[], bytes], verb: str) -> None:
    """Writes a file whole or not at all. A bad path is refused before `content` is worked out."""
    given = _as_path(path)
    # Through a link, so that the link stays one.
    target = Path(os.path.realpath(given))
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is a folder" if target.is_dir() else "it is not a regular file")
        if not target.parent.is_dir():
            raise OSError(f"there is no folder to hold it: {_shown(target.parent)} does not exist")
        _replace(target, content())
    except OSError as error:
        raise InspectorError(f"cannot {verb} {_shown(given)}: {cause(error)}") from error


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".inspector-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def open_path(path: str | os.PathLike[str]) -> Journal:
    """Reads a recording, a log, or a folder of either. The content decides, not the name."""
    source = _as_path(path)
    try:
        if source.is_dir():
            return _open_folder(source)
        if not source.exists() and (siblings := ranks.files_of_ranks(source)):
            return _open_all(source.parent, siblings)
        with progress_bar(size_of(source)) as progress:
            return merge(_read(source, progress))
    except (Unreadable, OSError) as error:
        raise InspectorError(f"cannot open {_shown(source)}: {cause(error)}") from error


def _read(path: Path, progress: Any) -> list[Journal]:
    """One journal for each process that wrote to the file."""
    with path.open("rb") as file:
        content = document.content_of(file, progress)
        head = content.head
        if not head:
            raise Unreadable("it is cut off") if content.cut else Foreign("it is empty")
        if document.looks_like_json(head):
            found = document.parse(content)
            later = children.beside(path, found["run"]) if "run" in found else {}
            return document.journals(found, later)
        for magic, kind in _OTHER_FORMATS.items():
            if content.magic.startswith(magic):
                raise Foreign(f"it is {kind}, not a recording or a TORCH_TRACE log")
        if content.magic[257:262] == b"ustar":
            raise Foreign("it is a tar archive; unpack it and open the folder")
        from inspector.torch_trace.log.reader import read_log

        return read_log(content, head, lambda: content.cut)


def _open_folder(folder: Path) -> Journal:
    """Takes the files in the folder or, if none is ours, those one level down, as one per node."""
    entries = _visible(folder)
    with suppress(Foreign):
        return _open_all(folder, [each for each in entries if each.is_file()])
    inner = [each for entry in entries if entry.is_dir() for each in _visible(entry)]
    return _open_all(folder, [each for each in inner if each.is_file()])


def _visible(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir())
    return [each for each in entries if each.name[0] != "." and each.suffix != BACKUP_SUFFIX]


def _open_all(folder: Path, paths: list[Path]) -> Journal:
    parts: list[Journal] = []
    problems = []
    named: list[tuple[Journal, str]] = []
    with progress_bar(sum(map(size_of, paths))) as progress:
        for path in paths:
            name = _shown(path.relative_to(folder))
            rank = ranks.rank_in_name(name)
            try:
                found = _read(path, progress)
            except (Unreadable, OSError) as error:
                # One rank's broken file must not hide the other ranks.
                ours = path.suffix == ranks.SUFFIX or (rank is not None and not size_of(path))
                if ours or not isinstance(error, Foreign):
                    problems.append(f"{name}: {cause(error)}")
                continue
            if rank is not None and len(found) == 1 and "ranks" not in found[0].environment:
                found[0].environment.setdefault("rank", str(rank))
                named.append((found[0], str(rank)))
            parts += found
    # Files that were gathered from separate runs may each say that they are rank 0.
    if len({rank for _, rank in named}) > len({part.environment["rank"] for part, _ in named}):
        for part, rank_of_file in named:
            part.environment["rank"] = rank_of_file
    if not parts:
        raise Unreadable(problems[0]) if problems else Foreign(_NOTHING_IN_FOLDER)
    recordings = [part for part in parts if part.origin != "log"]
    journal = merge(recordings or parts)
    if recordings and len(recordings) < len(parts):
        journal.note("The folder's logs were left out, since its recordings hold more.")
    for problem in problems:
        journal.note(f"Left out {problem}.")
    return journal


_NOTHING_IN_FOLDER = "the folder holds no recording and no TORCH_TRACE log"


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InspectorError(f"expected a path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise InspectorError(f"{text!r} is not a path")
    return Path(os.path.expanduser(text))


def _shown(path: Path) -> str:
    """The path on one line."""
    return str(path) if str(path).isprintable() else repr(str(path))


def cause(error: Exception) -> str:
    reason = error.strerror if isinstance(error, OSError) else None
    return reason[0].lower() + reason[1:] if reason else str(error)
