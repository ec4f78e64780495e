"""The file that a run saves to, claimed so that no other run and no earlier recording is lost."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from inspector.errors import InspectorError
from inspector.storage import children, files, ranks
from inspector.views import wording

#: A recording of no calls is smaller than this, so a larger one need not be read to find out.
_LARGEST_EMPTY_BYTES = 4096


class Output:
    """`path` is the wanted file, or one with a number if another run is writing that one."""

    def __init__(self, option: str | None, name: str) -> None:
        self._rank = ranks.launched().get("rank")
        self._has_backup = False
        names = self._names(self._given(option, name))
        self.wanted = self.path = next(names)
        _check(self.wanted)
        try:
            while not self._lock():
                self.path = next(each for each in names if not os.path.lexists(each))
            # Through a link, so that the link stays one.
            self._file = Path(os.path.realpath(self.path))
            self.backup = self._file.with_name(self._file.name + files.BACKUP_SUFFIX)
            self._set_earlier_aside()
        except OSError as error:
            raise InspectorError(f"cannot save {self.path}: {error}") from error

    def _given(self, option: str | None, name: str) -> Path:
        path = Path(os.path.abspath(os.path.expanduser(option or ".")))
        names_folder = (option or "").endswith(("/", os.sep)) or (self._rank and not path.suffix)
        return path / (name + ranks.SUFFIX) if path.is_dir() or names_folder else path

    def _names(self, given: Path) -> Iterator[Path]:
        for path in itertools.chain([given], files.numbered(given)):
            yield path if self._rank is None else ranks.file_of_rank(path, self._rank)

    def _lock(self) -> bool:
        self._claim = FileLock(self.path.with_name(f".{self.path.name}.lock"), thread_local=False)
        try:
            self._claim.acquire(timeout=0)
        except Timeout:
            return False
        return True

    def _set_earlier_aside(self) -> None:
        if _holds_anything(self.path):
            files.require_recording_or_nothing(self.backup)
            os.replace(self._file, self.backup)
            children.move(self.path, self.backup)
            self._has_backup = True

    def restore_earlier(self) -> bool:
        """For a run that has nothing to save. False if no earlier recording is back in place."""
        # Other ranks may have compiled, and a folder must not mix two runs.
        if self._has_backup and self._rank is None and files.is_recording_or_nothing(self.path):
            with suppress(OSError):
                os.replace(self.backup, self._file)
                children.move(self.backup, self.path)
                self._has_backup = False
                return True
        return False

    def close(self, *, keep_backup: bool) -> bool:
        """Frees the name, and says whether the earlier recording is in `backup`."""
        with suppress(OSError):
            if self._has_backup and not keep_backup:
                self.backup.unlink()
                children.discard(self.backup)
            os.unlink(self._claim.lock_file)
        return self._has_backup and keep_backup


def _check(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InspectorError(f"cannot save {path}: cannot make its folder ({error})") from error
    if not os.access(path.parent, os.W_OK):
        raise InspectorError(f"cannot save {path}: its folder is not writable")
    if path.exists() and not path.is_file():
        raise InspectorError(f"cannot save {path}: it is not a regular file")
    files.require_recording_or_nothing(path)


def _holds_anything(path: Path) -> bool:
    if not path.exists() or not path.stat().st_size:
        return False
    with suppress(InspectorError):
        is_large = path.stat().st_size > _LARGEST_EMPTY_BYTES
        return is_large or not wording.is_empty(files.open_path(path))
    return True
