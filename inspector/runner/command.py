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
from inspector.runner.output import Output
from inspector.storage import files
from inspector.views import wording


class Command:
    """Making one checks the arguments, so that nothing fails after hours of work."""

    def __init__(self, name: str, *, is_module: bool, output: str | None, **options: bool) -> None:
        """`options` are those of `record`."""
        self._name, self._is_module, self._options = name, is_module, options
        self._home = program.enter(name, is_module)
        if output and not is_module and os.path.isfile(output) and os.path.samefile(output, name):
            raise InspectorError(f"cannot save {output}: it is the script")
        self._output = Output(output, name if is_module else Path(self._home).stem)
        self._folder, self._process = Path.cwd(), os.getpid()
        self._has_succeeded = self._is_interrupted = False

    def run(self, arguments: list[str]) -> None:
        """Lets through whatever the program raises, so that Python ends it in its own way."""
        sys.argv = ["-m" if self._is_module else self._name, *arguments]
        # Handlers run in reverse, so ours comes after the program's threads and handlers.
        atexit.register(self._finish)
        if self._output.path != self._output.wanted:
            process.say(
                f"another run is writing {self._output.wanted}, so this one writes "
                f"{self._output.path}"
            )
        process.start_main(self._output.path, self._options)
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
        output = self._output
        is_empty = wording.is_empty(process.journal()) and not process.has_children()
        if (is_empty or not output.path.exists()) and output.restore_earlier():
            process.say(f"nothing was saved, so {output.path} is still the earlier recording")
        elif is_saved:
            process.say(f"saved {process.saved_path()}")
        if output.close(keep_backup=is_empty or not (is_saved and self._has_succeeded)):
            process.say(f"the earlier recording is kept as {output.backup}")
        if is_saved:
            with hub.contained("Summing up"):
                self._sum_up(process.saved_path())
        elif self._has_succeeded:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            os._exit(2)
        if self._is_interrupted:
            # Python forgets that it must die of SIGINT whenever a string is run, as imports do.
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")

    def _sum_up(self, saved: Path) -> None:
        journal = files.open_path(saved) if process.has_children() else process.journal()
        for line in _summary(journal):
            process.say(line)
        if not wording.is_empty(journal):
            path = saved.relative_to(self._folder) if saved.is_relative_to(self._folder) else saved
            dashes = "-- " * str(path).startswith("-")
            process.say(f"to see all of it: inspector show {dashes}{shlex.quote(str(path))}")


def _summary(journal: Journal) -> list[str]:
    if wording.is_empty(journal):
        return ["No compiled function was called."]
    found = findings(journal)
    first = [f"finding 1 of {len(found)}: {each.message}" for each in found[:1]]
    job = [wording.job_split(journal.job), wording.job_verdict(journal.job)] if journal.job else []
    return [wording.totals(journal), *job, *first]
