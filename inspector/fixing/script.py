"""`inspector fix`: runs a script once, and gives a patch for it and the modules beside it."""

import itertools
import os
import signal
import sys
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from inspector import program
from inspector.answers import next_steps
from inspector.answers.answer import INTERRUPTED, Answer, CommandError, Problem, ProblemKind, Step
from inspector.compat.python import running_frame
from inspector.errors import InspectorError
from inspector.model import Journal, Repair
from inspector.observe import sources
from inspector.observe.patches import Patches
from inspector.recording import observed
from inspector.rerun import lockstep
from inspector.storage import files, ranks
from inspector.storage.summary import summary
from inspector.views import search_reports

if TYPE_CHECKING:
    from inspector.fixing.search import Fixed
    from inspector.fixing.source import Project
    from inspector.rerun.capture import Capture

#: The files below the current folder that are read for other uses of a name.
_MOST_OTHER_FILES = 2000
NOTHING_COMPILED = "No function made by `torch.compile` was called."


class _Enough(BaseException):
    """Ends the program as Ctrl-C would, so that its `finally` blocks run."""


class _Stalled(BaseException):
    """The program has made no compiled call for too long."""


class Script:
    """Making one checks the arguments, so that nothing fails after hours of work."""

    _VERB = "fix"

    def __init__(
        self, name: str, output: str | None, most_calls: int | None, timeout: int | None
    ) -> None:
        self._name, self._most_calls, self._timeout = name, most_calls, timeout
        self._folder = Path.cwd().resolve()
        self._check()
        self._program = next_steps.Program(name, [], self._folder, most_calls=most_calls)
        self._output = _patch_file(name, output)
        self._main = os.path.abspath(name)
        self._text = Path(name).read_bytes()
        self._streams = sys.stdout, sys.stderr
        self._capture: Capture | None = None
        self._is_cut_short = False
        #: Keeps the program's process groups for the replays.
        self._job = Patches()
        self._bar = tqdm(
            total=most_calls,
            unit=" calls",
            leave=False,
            delay=2,
            disable=None if most_calls else True,
        )

    def run(self, arguments: list[str]) -> Answer:
        """Runs the script and the search, and writes the patch."""
        self._program = replace(self._program, arguments=arguments)
        process = os.getpid()
        with ExitStack() as own_streams:
            own_streams.enter_context(self._job)
            # Open for the replays too, so that they name each function as the run did.
            with observed() as journal:
                self._run(arguments)
                if os.getpid() != process:
                    return Answer()
                own_streams.enter_context(redirect_stdout(self._streams[0]))
                own_streams.enter_context(redirect_stderr(self._streams[1]))
                if not (lockstep.has_several_ranks() or is_first_rank()):
                    return Answer()  # The ranks do not communicate, so the first searches alone.
                own_streams.enter_context(lockstep.session(at_once=True, is_patient=True))
                self._reshard()
                fixed = self._search(journal)
            return self._finish(journal, fixed)

    def _reshard(self) -> None:
        """A call's past state has the sharded weights, so FSDP must take them for that too."""
        if self._capture:
            from inspector.compat.torch.distributed import Sharding

            Sharding(each for call in self._capture.calls for each in call.state.modules).reshard()

    def _keep_groups(self) -> None:
        from inspector.compat.torch.collectives import groups_kept

        self._job.enter_context(groups_kept())

    def _run(self, arguments: list[str]) -> None:
        home = program.enter(self._name, False)
        sys.argv = [self._name, *arguments]
        try:
            with Patches() as patches, self._bar, self._watchdog():
                self._before_script(patches)
                program.execute(home, False)
                _wait_for_threads()
        except _Stalled:
            message = f"{self._name} was stopped: it made no compiled call for {self._timeout} s"
            raise CommandError(ProblemKind.TIMEOUT, message) from None
        except SystemExit as ending:
            if ending.code not in (None, 0) and not self._is_cut_short:
                message = f"{self._name} exited with {ending.code!r}"
                raise CommandError(ProblemKind.PROGRAM_FAILED, message) from None
        except BaseException as error:
            # A framework may have raised an error of its own in the place of ours.
            if self._is_cut_short:
                return
            program.hide_our_frames()
            sys.excepthook(type(error), error, error.__traceback__)
            if isinstance(error, KeyboardInterrupt):
                raise
            message = f"{self._name} failed, so the search did not start"
            raise CommandError(ProblemKind.PROGRAM_FAILED, message) from None

    def _before_script(self, patches: Patches) -> None:
        patches.when_imported("torch", self._keep_groups)
        patches.when_imported("torch._dynamo", lambda: self._watch(patches))

    def _watch(self, patches: Patches) -> None:
        self._capture = self._new_capture()
        patches.enter_context(self._capture.watching())

    def _new_capture(self) -> "Capture":
        from inspector.rerun.capture import Capture

        return Capture(self._on_call)

    def _on_call(self, number: int) -> None:
        # Ending as the next call begins takes in the backward pass and the output of the last.
        if number == self._most_calls:
            self._is_cut_short = True
            raise _Enough
        self._bar.update()
        if self._timeout:
            signal.alarm(self._timeout)

    @contextmanager
    def _watchdog(self) -> Iterator[None]:
        def stall(*_: object) -> None:
            raise _Stalled

        with ExitStack() as stack:
            if self._timeout:
                stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, stall))
                stack.callback(signal.alarm, 0)
                signal.alarm(self._timeout)
            yield

    def _search(self, journal: Journal, seconds: float | None = None) -> "Fixed | None":
        """None if the program never loaded torch's compiler."""
        if self._capture is None:
            return None
        from inspector.fixing.search import Search

        places = {key: made[1:] for key, made in self._capture.compiled_at.items()}
        search = Search(
            self._project(), self._capture, journal, places, say, is_cut_short=self._is_cut_short
        )
        return search.run(seconds)

    def _finish(self, journal: Journal, fixed: "Fixed | None") -> Answer:
        repair = fixed.repair if fixed else Repair(note=NOTHING_COMPILED)
        diff = self._difference(fixed.original, fixed.edited) if fixed else b""
        journal.repair = replace(repair, patch=diff.decode(errors="backslashreplace") or None)
        text = search_reports.of_fix(journal, journal.repair)
        otherwise = self._program.tune() if journal.calls else [next_steps.doctor()]
        return self._answer(journal, text, diff, otherwise, bool(fixed and fixed.was_interrupted))

    def _answer(
        self,
        journal: Journal,
        text: str,
        diff: bytes,
        otherwise: list[Step],
        was_interrupted: bool,
        recording: str | None = None,
    ) -> Answer:
        """Writes the patch. `otherwise` are the commands to suggest if there is none."""
        code = INTERRUPTED if was_interrupted else 0
        if not is_first_rank():
            return Answer(exit_code=code)
        steps = otherwise
        if diff:
            files.write(self._folder / Path(self._output).expanduser(), lambda: diff, "write")
            steps = [next_steps.apply(self._output)]
            if not self._is_cut_short:
                steps += self._program.check("Then, to check the patched program")
        written = {"patch_file": self._output if diff else None, "recording": recording}
        problem = Problem(ProblemKind.INTERRUPTED, "interrupted") if was_interrupted else None
        # The blank line sets the report apart from the program's output.
        return Answer(f"\n{text}", lambda: written | summary(journal), steps, code, problem)

    def _difference(self, original: "Project", edited: "Project") -> bytes:
        from inspector.fixing import patch

        changed = [file for file, text in original.texts.items() if text != edited.texts[file]]
        if any(Path(file).read_bytes() != original.texts[file] for file in changed):
            raise InspectorError("a source file changed during the search, so no patch is written")
        return patch.unified(original, edited, self._relative)

    def _project(self) -> "Project":
        from inspector.fixing.source import Project

        modules = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
        loaded = {file for each in modules if isinstance(file := each.get("__file__"), str)}
        own = sorted(file for file in loaded - {self._main} if self._is_editable(file))
        texts = {self._main: self._text} | {file: Path(file).read_bytes() for file in own}
        # A file that did not run can still use what those define.
        stems = [Path(file).stem.encode() for file in texts]
        others = {}
        for path in itertools.islice(_python_files(self._folder), _MOST_OTHER_FILES):
            with suppress(OSError):
                text = path.read_bytes()
                if str(path) not in texts and any(stem in text for stem in stems):
                    others[str(path)] = text
        return Project(texts, self._main, others=others)

    def _is_editable(self, file: str) -> bool:
        is_source = file.endswith(".py") and os.path.isfile(file) and sources.is_editable(file)
        return is_source and Path(file).resolve().is_relative_to(self._folder)

    def _relative(self, file: str) -> str:
        return Path(file).resolve().relative_to(self._folder).as_posix()

    def _check(self) -> None:
        script = self._name
        if not os.path.exists(script):
            raise InspectorError(f"cannot {self._VERB} {script}: there is no such file")
        if not os.path.isfile(script) or script.endswith(".pyc") or zipfile.is_zipfile(script):
            raise InspectorError(f"cannot {self._VERB} {script}: it is not a Python source file")
        if script.endswith(".ipynb"):
            raise InspectorError(
                f"cannot {self._VERB} {script}: in a notebook, use %%inspect --{self._VERB}"
            )
        if not Path(script).resolve().is_relative_to(self._folder):
            raise InspectorError(
                f"cannot {self._VERB} {script}: a patch applies only below the current folder, "
                "so run this command from the project's top folder"
            )


def _python_files(top: Path) -> Iterator[Path]:
    for folder, inner, names in itertools.islice(os.walk(top), _MOST_OTHER_FILES):
        inner[:] = [each for each in inner if each[0] != "." and not each.endswith("-packages")]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _wait_for_threads() -> None:
    """Waits for the threads that run the user's code, as Python does before it exits."""
    for thread in threading.enumerate():
        while not thread.daemon and thread is not threading.current_thread():
            thread.join(0.05)
            stack = sources.frames(running_frame(thread))
            if not any(sources.is_editable(each.f_code.co_filename) for each in stack):
                break


def _patch_file(script: str, output: str | None) -> str:
    """Checks that the patch can be written, before the program starts."""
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


def say(message: str) -> None:
    if is_first_rank():
        print(f"inspector: {message}", file=sys.stderr, flush=True)


def is_first_rank() -> bool:
    """It reports and writes for the whole job."""
    return (ranks.joined() or ranks.launched()).get("rank", "0") == "0"
