"""This process's part in a run: its recording, and handing the run on to its children."""

import atexit
import json
import os
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from inspector.errors import InspectorError
from inspector.model import Journal
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.recording import record
from inspector.runner.autosave import Autosave
from inspector.storage import children, files, ranks
from inspector.storage.growing import GrowingFile

#: `startup/sitecustomize.py` looks for this too.
_VARIABLE = "INSPECTOR_RUN"
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class _Job:
    target: str
    #: Those of `record`.
    options: dict[str, bool]
    #: Tells this run's files from those that an earlier run left.
    id: str


class _Process:
    def __init__(self, job: _Job, *, is_main: bool, is_forked: bool = False) -> None:
        self.job, self._is_main, self._is_forked = job, is_main, is_forked
        self._stack = ExitStack()
        self.journal = self._stack.enter_context(record(**job.options))._journal
        self._environment = {} if is_main else {"process": str(os.getpid())}
        target = Path(job.target)
        self.file = GrowingFile(target if is_main else children.new_file(target), job.id)
        self.autosave = Autosave(self.journal, self._update, self._warn)
        self._beside_eager: Any = None
        self.has_children = self._is_finished = self._is_begun = False
        if not is_forked:
            # A worker of a data loader compiles nothing, and needs no thread.
            patches = self._stack.enter_context(Patches())
            for compiler in ("torch._dynamo", "pytensor"):
                patches.when_imported(compiler, self.autosave.start)
            if job.options["profile"]:
                patches.when_imported("torch._dynamo", lambda: self._time_eager(patches))

    def _time_eager(self, patches: Patches) -> None:
        with hub.contained("Timing eager mode"):
            from inspector.profiling.job import BesideEager

            self._beside_eager = patches.enter_context(BesideEager(self.journal))

    @property
    def _is_wanted(self) -> bool:
        """Most children, such as inductor's workers, have nothing to tell and leave no file."""
        return self._is_main or bool(self.journal.calls or self.journal.compilations)

    def _update(self) -> None:
        if self._beside_eager:
            self._beside_eager.look()
        if not self._is_wanted:
            return
        if not (self._is_main or self._is_begun):
            self._is_begun = True
            self.file.path.parent.mkdir(exist_ok=True)
            if self._is_forked and (util := sys.modules.get("multiprocessing.util")):
                # Such a worker leaves by `os._exit`, which runs no exit handlers.
                util.Finalize(None, finish, exitpriority=-sys.maxsize)
        # A launcher may start one process for each node, which then starts the ranks.
        self._environment = ranks.launched() | self._environment | ranks.joined()
        self.file.update(self.journal, self._environment)

    def _warn(self, error: Exception) -> None:
        is_ours = isinstance(error, InspectorError)
        problem = error if is_ours else f"cannot save {self.file.path}: {files.cause(error)}"
        say(f"{problem}. The program goes on, and the save is tried again as it runs and ends.")

    def finish(self) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        seconds = time.time() - self.journal.began
        self.autosave.save()
        self.autosave.stop()
        self._stack.close()
        if self._beside_eager and self.journal.compilations:
            with hub.contained("Splitting the job's time"):
                self.journal.job = self._beside_eager.job(seconds)
        if self._is_main:
            with children.collected(Path(self.job.target), self.job.id) as documents:
                self.has_children = bool(documents)
                self.file.finish(self.journal, self._environment, documents)
        elif self._is_wanted:
            self.file.finish(self.journal, self._environment, {})


#: This process comes last. Those that it was forked from stay, since letting go would close them.
_lineage: list[_Process] = []


def start_main(target: Path, options: dict[str, bool]) -> None:
    job = _Job(str(target), options, os.urandom(8).hex())
    children.discard(target)
    os.environ[_VARIABLE] = json.dumps(asdict(job))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.getenv("PYTHONPATH")]))
    _start(_Process(job, is_main=True))
    # From now on the file cannot be taken for that of an earlier run.
    _lineage[-1].autosave.save()


def start_child(job: str) -> None:
    """Joins the run that started this Python, unless it is itself `inspector run`."""
    if not _lineage:
        atexit.register(finish)
        _start(_Process(_Job(**json.loads(job)), is_main=False))


def _start(process: _Process) -> None:
    _lineage.append(process)
    if hasattr(os, "register_at_fork"):
        # A child must not begin with a lock that a save was holding.
        os.register_at_fork(
            before=lambda: _lineage[-1].autosave.lock.acquire(),
            after_in_parent=lambda: _lineage[-1].autosave.lock.release(),
            after_in_child=_start_forked,
        )


def _start_forked() -> None:
    with hub.contained("Recording a forked process"):
        _lineage.append(_Process(_lineage[-1].job, is_main=False, is_forked=True))


def journal() -> Journal:
    return _lineage[-1].journal


def saved_path() -> Path:
    return _lineage[-1].file.path


def has_children() -> bool:
    return _lineage[-1].has_children


def finish() -> bool:
    """Closes the recording, and says whether it was saved."""
    try:
        _lineage[-1].finish()
    except InspectorError as error:
        say(str(error))
        return False
    return True


def say(message: str) -> None:
    """Writes past `sys.stderr`, which the program may have closed or replaced."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"inspector: {message}\n"))
