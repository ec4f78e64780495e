"""`inspector fix`: a patch for a script and the modules beside it, and its proof."""

import itertools
import os
import pickle
import shlex
import signal
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from inspector.errors import InspectorError
from inspector.fixing import child, processes
from inspector.rerun.fix import patch
from inspector.rerun.fix.edits.base import Project
from inspector.rerun.fix.runs import Run
from inspector.rerun.fix.search import Search
from inspector.storage import files
from inspector.views.repairs import report

# Not `-m`, which would leave our own module as `__main__` for the program's workers to import.
_CHILD = "from inspector.fixing.child import main; main()"


@dataclass
class Script:
    name: str
    arguments: list[str]
    most_calls: int | None
    #: The seconds that a run may go without a compiled call.
    patience: float
    _original: Project | None = None
    shares_binaries = False

    def steps(self, edited: Project) -> object:
        return None

    def first_run(self) -> tuple[Project, Run]:
        """Only a run tells which files belong to the program."""
        main, began = os.path.abspath(self.name), time.monotonic()
        texts = {main: Path(main).read_bytes()}
        run = self.run(Project(texts, main), Project(texts, main))
        texts |= {f: Path(f).read_bytes() for f in run.files if _in_project(f) and f != main}
        self._original = Project(texts, main)
        # An edit can make a loop endless, and this bounds it by calls and by time.
        self.most_calls = self.most_calls or len(run.transcript.calls) + 1
        self.patience = min(self.patience, 30 + 10 * (time.monotonic() - began))
        return self._original, run

    def run(self, project: Project, edited: Project) -> Run:
        before = (self._original or project).texts
        changed = {os.path.realpath(f): t for f, t in project.texts.items() if t != before[f]}
        request = child.Request(self.name, self.arguments, changed, self.most_calls)
        with tempfile.TemporaryDirectory(prefix="inspector-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / child.REQUEST).write_bytes(pickle.dumps(request))
            (folder / child.CALLS).touch()
            status, hang = self._start(folder)
            if hang:
                return Run(f"hangs, and was ended: {hang}")
            if status or not (folder / child.RESULT).exists():
                said = (folder / child.STDERR).read_text(errors="replace").strip().splitlines()
                return Run(": ".join([f"ends early, with status {status}", *said[-1:]]))
            run: Run = pickle.loads((folder / child.RESULT).read_bytes())
            return run

    def _start(self, folder: Path) -> tuple[int | None, str]:
        environment = {"PYTHONHASHSEED": "0", **os.environ}
        # An empty disk cache for each run, so that compile times can be compared.
        environment |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
        environment.pop("TORCH_TRACE", None)
        with (
            (folder / child.STDOUT).open("wb") as stdout,
            (folder / child.STDERR).open("wb") as stderr,
            tqdm(total=self.most_calls, unit=" calls", leave=False, delay=2, disable=None) as bar,
        ):

            def progress() -> int:
                bar.update((calls := (folder / child.CALLS).stat().st_size) - bar.n)
                return calls

            command = [sys.executable, "-c", _CHILD, str(folder)]
            streams = {"stdout": stdout, "stderr": stderr}
            return processes.supervise(command, progress, self.patience, env=environment, **streams)


def fix(script: Script, output: str | None) -> int:
    _check(script.name)
    target = _target(script.name, output)
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            # As an exception, so that the child is ended and its folder removed.
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    _say(
        f"This runs {script.name} several times, in child processes, with its side effects each "
        "time. No source file is changed."
    )
    _say("Run 1: as it is.")
    original, first = script.first_run()
    repair, edited, run = Search(script, original, _say).repair(first)
    diff = patch.unified(original, edited, _relative)
    if any(Path(file).read_bytes() != text for file, text in original.texts.items()):
        raise InspectorError("a source file changed during the runs, so nothing is proven")
    repair = replace(repair, patch=diff.decode(errors="backslashreplace") or None)
    print(report(repair, run.findings), flush=True)
    if diff:
        files.write(target, lambda: diff, "write")
        print(f"\nTo apply it: git apply {shlex.quote(target)}")
    return 0


def _check(script: str) -> None:
    if not os.path.exists(script):
        raise InspectorError(f"cannot fix {script}: there is no such file")
    if not os.path.isfile(script) or script.endswith(".pyc") or zipfile.is_zipfile(script):
        raise InspectorError(f"cannot fix {script}: it is no Python source file")
    if script.endswith(".ipynb"):
        raise InspectorError(f"cannot fix {script}: in a notebook, use %%inspect --fix")
    if not _in_project(script):
        raise InspectorError(
            f"cannot fix {script}: a patch applies only below the current folder, so run this "
            "from the project's"
        )


def _target(script: str, output: str | None) -> str:
    """It fails now, rather than after all the runs."""
    if output is None:
        stem = Path(script).stem
        names = (f"{stem}{f'-{n}' * (n > 1)}.patch" for n in itertools.count(1))
        output = next(name for name in names if not os.path.lexists(name))
    path = Path(output).expanduser()
    if path.suffix == ".py" or (path.exists() and path.samefile(script)):
        raise InspectorError(f"cannot write {output}: that is a source file")
    if path.is_dir():
        raise InspectorError(f"cannot write {output}: it is a folder")
    if not os.access(path.resolve().parent, os.W_OK):
        raise InspectorError(f"cannot write {output}: its folder is missing or not writable")
    files.require_same_kind(path, "a patch", b"diff ", b"--- ")
    return output


def _in_project(file: str) -> bool:
    path = Path(file).resolve()
    return path.is_relative_to(Path.cwd().resolve()) and path.suffix not in (".pyc", ".so", ".pyd")


def _relative(file: str) -> str:
    return Path(file).resolve().relative_to(Path.cwd().resolve()).as_posix()


def _say(message: str) -> None:
    print(f"inspector: {message}", file=sys.stderr, flush=True)
