"""Runs a program as Python would, and says at its end what was recorded."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path

from inspector import program
from inspector.analysis.findings import findings, toolchain
from inspector.answers import next_steps
from inspector.answers.answer import ERROR, INTERRUPTED, Answer, Problem, ProblemKind, Step
from inspector.answers.printer import Printer
from inspector.errors import InspectorError
from inspector.model import Finding, Journal
from inspector.observe import hub
from inspector.recording import note_missing_tool
from inspector.runner import process
from inspector.runner.output import Output
from inspector.storage import files, ranks
from inspector.storage.summary import summary
from inspector.views import report, wording


class Command:
    """Making one checks the arguments, so that nothing fails after hours of work."""

    def __init__(
        self, name: str, printer: Printer, *, is_module: bool, output: str | None, **options: bool
    ) -> None:
        """`options` are those of `record`."""
        self._name, self._is_module, self._options = name, is_module, options
        self._home = program.enter(name, is_module)
        if output and not is_module and os.path.isfile(output) and os.path.samefile(output, name):
            raise InspectorError(f"cannot save {output}: it is the script")
        self._output = Output(output, name if is_module else Path(self._home).stem)
        self._folder, self._process = Path.cwd(), os.getpid()
        self._printer = printer
        self._arguments: list[str] = []
        self._exit_code = 0
        self._problem: Problem | None = None

    def run(self, arguments: list[str]) -> None:
        """Lets through whatever the program raises, so that Python ends it in its own way."""
        sys.argv = ["-m" if self._is_module else self._name, *arguments]
        self._arguments = arguments
        # Handlers run in reverse, so ours comes after the program's threads and handlers.
        atexit.register(self._finish)
        if self._output.path != self._output.wanted:
            process.say(
                f"another run is writing {self._output.wanted}, so this one writes "
                f"{self._output.path}"
            )
        process.start_main(self._output.path, self._options)
        if self._printer.as_json:
            self._printer.announce(self._shown(self._output.path))
        try:
            program.execute(self._home, self._is_module)
        except SystemExit as ending:
            if ending.code not in (None, 0):
                self._exit_code = ending.code if isinstance(ending.code, int) else 1
                self._fail(f"exited with {ending.code!r}")
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self._exit_code = INTERRUPTED
                self._fail("was interrupted", ProblemKind.INTERRUPTED)
            else:
                self._exit_code = 1
                self._fail(f"raised {type(error).__name__}; its traceback is on stderr")
            note_missing_tool(process.journal(), error)
            program.hide_our_frames()
            raise

    def _fail(self, what: str, kind: ProblemKind = ProblemKind.PROGRAM_FAILED) -> None:
        self._problem = Problem(kind, f"{self._name} {what}")

    def _finish(self) -> None:
        is_saved = process.finish()
        if os.getpid() != self._process:
            return
        output, has_succeeded = self._output, self._problem is None
        is_empty = wording.is_empty(process.journal()) and not process.has_children()
        saved = process.saved_path() if is_saved else None
        if (is_empty or not output.path.exists()) and output.restore_earlier():
            process.say(f"nothing was saved, so {output.path} is still the earlier recording")
            saved = None
        elif saved:
            process.say(f"saved {saved}")
        if output.close(keep_backup=is_empty or not (is_saved and has_succeeded)):
            process.say(f"the earlier recording is kept as {output.backup}")
        if has_succeeded and not is_saved:
            self._exit_code = ERROR
            self._fail("finished, but its recording could not be saved", ProblemKind.BAD_INPUT)
        with hub.contained("Writing the summary"):
            self._sum_up(saved)
        if has_succeeded and not is_saved:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            os._exit(ERROR)
        if self._problem and self._problem.kind == ProblemKind.INTERRUPTED:
            # Python forgets that it must die of SIGINT whenever a string is run, as imports do.
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")

    def _sum_up(self, saved: Path | None) -> None:
        journal = files.open_path(saved) if saved and process.has_children() else process.journal()
        job, found = ranks.launched(), findings(journal)
        steps = self._steps(journal, found, saved)
        if self._printer.as_json:
            data = {"recording": saved and self._shown(saved)} | summary(journal, found)
            answer = Answer("", lambda: data, steps, self._exit_code, self._problem)
            self._printer.print_json(answer.document("run"))
        elif job.get("rank", "0") == "0":
            scope = [f"This summary is for rank 0 of {job['world_size']} ranks."] if job else []
            for line in [*scope, *report.brief(journal, found), *steps]:
                process.say(str(line))

    def _steps(self, journal: Journal, found: list[Finding], saved: Path | None) -> list[Step]:
        if saved and ranks.launched():
            whole = ranks.file_of_job(saved)
            if not whole.exists():
                return [next_steps.show(self._shown(whole), "To see the report of all ranks")]
        if any(finding.kind == toolchain.KIND for finding in found):
            return [next_steps.doctor()]
        if wording.is_empty(journal) or not saved:
            return [] if self._problem else [next_steps.doctor()]
        steps = [next_steps.show(self._shown(saved), "To see the full report")]
        if self._problem or any(finding.kind == "mismatch" for finding in found):
            return steps
        given = next_steps.Program(self._name, self._arguments, self._folder, self._is_module)
        # `fix` and `tune` see only torch.compile, and only in the script's own process.
        uses_torch = "torch._dynamo" in sys.modules and not process.has_children()
        # These lead from `fix` through `--check` and `tune` to `--profile`, and never in a circle.
        if self._options["profile"] or not uses_torch:
            return steps
        if self._options["check"]:
            return steps + given.tune() if given.can_be_patched else steps
        is_fixable = any(finding.subjects and not finding.accepts for finding in found)
        return steps + (given.fix() if is_fixable and given.can_be_patched else given.check())

    def _shown(self, path: Path) -> str:
        """Relative to the folder that the command was started in, if it is below that."""
        return str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path)
