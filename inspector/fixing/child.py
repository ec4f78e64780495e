"""One run of a script for `inspector fix`, in a process of its own."""

import atexit
import linecache
import os
import pickle
import random
import sys
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inspector import program
from inspector.observe.patches import Patches
from inspector.observe.values import error_text
from inspector.recording import observed
from inspector.rerun.fix.printed import Printed
from inspector.rerun.fix.written import Written

if TYPE_CHECKING:
    from inspector.rerun.fix.watcher import Watcher

REQUEST, RESULT, STDOUT, STDERR, CALLS = "request", "result", "stdout", "stderr", "calls"


@dataclass
class Request:
    script: str
    arguments: list[str]
    #: The edited files by their real paths. They are read from here, and never from the disk.
    edited: dict[str, bytes]
    most_calls: int | None


class _Child:
    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder, os.getpid()
        self._request: Request = pickle.loads((folder / REQUEST).read_bytes())
        self._calls = os.open(folder / CALLS, os.O_WRONLY | os.O_CREAT)
        self._printed, self._written, self._patches = Printed(), Written(), Patches()
        self._watcher: Watcher | None = None
        self._recording = ExitStack()
        self._failure = ""

    def run(self) -> None:
        request = self._request
        # Handlers run in reverse, so ours comes after the program's threads and handlers end. The
        # first finalizer registers one too, which drops dynamo's entries and must come after ours.
        weakref.finalize(self, int)
        atexit.register(self._finish)
        _read_from(request.edited)
        random.seed(0)
        self._printed.install(self._patches)
        sys.addaudithook(self._written.audit)
        self._journal = self._recording.enter_context(observed())
        for name, action in {
            "numpy.random": lambda: sys.modules["numpy.random"].seed(0),
            "torch": lambda: sys.modules["torch"].manual_seed(0),
            "torch._dynamo": self._watch,
        }.items():
            self._patches.when_imported(name, action)
        home = program.enter(request.script, False)
        sys.argv, sys.dont_write_bytecode = [request.script, *request.arguments], True
        try:
            program.execute(home, False)
        except SystemExit as ending:
            if ending.code not in (None, 0):
                self._failure = f"exits with {ending.code!r}"
        except BaseException as error:
            self._failure = f"fails with {error_text(error, lines=1)}{program.where(error)}"

    def _watch(self) -> None:
        from inspector.compat.torch import private
        from inspector.rerun.fix.watcher import Watcher

        private.skip_code(Written.audit.__code__)
        self._watcher = Watcher(self._on_call)
        self._patches.enter_context(self._watcher.watching())

    def _on_call(self, number: int) -> None:
        # Ending as the next call begins takes in the backward pass and the output of the last.
        if number == self._request.most_calls:
            self._finish(at_end=False)
        os.write(self._calls, b".")

    def _finish(self, at_end: bool = True) -> None:
        if os.getpid() != self._process:
            return
        from inspector.rerun.fix.runs import Run

        for stream in (sys.stdout, sys.__stdout__):
            if stream and not stream.closed:
                stream.flush()
        stdout = (self._folder / STDOUT).read_bytes().decode(errors="backslashreplace")
        run = Run(self._failure)
        if self._watcher and not self._failure:
            from inspector.rerun.fix.summary import summarize

            self._watcher.transcript.printed = {"stdout": stdout, **self._printed.texts()}
            self._watcher.transcript.written = self._written.texts()
            self._watcher.read_variables(vars(sys.modules["__main__"]))
            self._patches.close()
            run = summarize(self._journal, self._watcher)
        (self._folder / RESULT).write_bytes(pickle.dumps(run))
        if not at_end:
            os._exit(0)


def _read_from(edited: dict[str, bytes]) -> None:
    get_code, get_data = SourceFileLoader.get_code, SourceFileLoader.get_data

    def data(loader: SourceFileLoader, path: str) -> bytes:
        text = edited.get(os.path.realpath(path)) if edited else None
        if text is None:
            return get_data(loader, path)
        # With no time of change, linecache never goes back to the disk.
        linecache.cache[path] = len(text), None, decode_source(text).splitlines(True), path
        return text

    def code(loader: SourceFileLoader, name: str) -> Any:
        if os.path.realpath(loader.path) in edited:
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        return get_code(loader, name)

    if edited:
        SourceFileLoader.get_data, SourceFileLoader.get_code = data, code  # type: ignore[method-assign,assignment]


def main() -> None:
    _Child(Path(sys.argv[1])).run()
