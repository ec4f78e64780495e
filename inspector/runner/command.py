"""Runs a program as Python would, and says at its end what was recorded."""

import atexit
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from inspector import program
from inspector.analysis.findings import findings
from inspector.errors import InspectorError
from inspector.model import Journal
from inspector.observe import hub
from inspector.recording import note_missing_tool
from inspector.runner import process
from inspector.storage import files, ranks
from inspector.views import wording


class Command:
    """Making one checks the arguments, so that nothing fails after hours of work."""

    def __init__(self, name: str, *, is_module: bool, output: str | None, profile: bool) -> None:
        self._name, self._is_module, self._profile = name, is_module, profile
        self._home = program.enter(name, is_module)
        self._target = _target(output, name if is_module else Path(self._home).stem)
        if not is_module and self._target.exists() and self._target.samefile(name):
            raise InspectorError(f"cannot save {self._target}: it is the script")
        self._folder, self._process = Path.cwd(), os.getpid()
        self._has_succeeded = self._is_interrupted = False

    def run(self, arguments: list[str]) -> None:
        """Lets through whatever the program raises, so that Python ends it in its own way."""
        sys.argv = ["-m" if self._is_module else self._name, *arguments]
        # Handlers run in reverse, so ours comes after the program's threads and handlers.
        atexit.register(self._finish)
        process.start_main(self._target, self._profile)
        try:
            program.execute(self._home, self._is_module)
            self._has_succeeded = True
        except SystemExit as ending:
            self._has_succeeded = ending.code in (None, 0)
            raise
        except BaseException as error:
            self._is_interrupted = isinstance(error, KeyboardInterrupt)
            note_missing_tool(process.journal(), error)
            program.hide_our_frames()
            raise

    def _finish(self) -> None:
        is_saved = process.finish()
        if os.getpid() != self._process:
            return
        if is_saved:
            process.say(f"saved {self._target}")
            with hub.contained("Summing up"):
                self._sum_up()
        elif self._has_succeeded:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            os._exit(2)
        if self._is_interrupted:
            # Python forgets that it must die of SIGINT whenever a string is run, as imports do.
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")

    def _sum_up(self) -> None:
        journal = files.open_path(self._target) if process.has_children() else process.journal()
        for line in _summary(journal):
            process.say(line)
        if not wording.is_empty(journal):
            inside = self._target.is_relative_to(self._folder)
            path = self._target.relative_to(self._folder) if inside else self._target
            dashes = "-- " * str(path).startswith("-")
            process.say(f"to see all of it: inspector show {dashes}{shlex.quote(str(path))}")


def _summary(journal: Journal) -> list[str]:
    if wording.is_empty(journal):
        return ["No compiled function was called."]
    found = findings(journal)
    first = [f"finding 1 of {len(found)}: {each.message}" for each in found[:1]]
    return [wording.totals(journal), *first]


def _target(output: str | None, name: str) -> Path:
    rank = ranks.launched().get("rank")
    path = Path(os.path.abspath(os.path.expanduser(output or ".")))
    names_folder = (output or "").endswith(("/", os.sep)) or (rank is not None and not path.suffix)
    if path.is_dir() or names_folder:
        path /= name + ranks.SUFFIX
    if rank is not None:
        path = ranks.file_of_rank(path, rank)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InspectorError(f"cannot save {path}: cannot make its folder ({error})") from error
    if not os.access(path.parent, os.W_OK):
        raise InspectorError(f"cannot save {path}: its folder is not writable")
    if path.exists() and not path.is_file():
        raise InspectorError(f"cannot save {path}: it is not a regular file")
    return path
