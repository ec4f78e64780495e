"""`inspector tune`: runs a script once, and gives a patch with its fixes and its best settings."""

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from inspector.errors import InspectorError
from inspector.fixing.script import NOTHING_COMPILED, Script, is_first_rank, say
from inspector.model import Journal
from inspector.observe.patches import Patches
from inspector.storage import files
from inspector.storage.summary import summary
from inspector.tuning.goal import GENERATION, Goal
from inspector.views import tunings

if TYPE_CHECKING:
    from inspector.fixing.search import Fixed
    from inspector.rerun.capture import Capture
    from inspector.tuning.capture import WholeCapture


class TunedScript(Script):
    _VERB = "tune"
    _SOUGHT = "setting"

    def __init__(
        self,
        name: str,
        patch: str | None,
        most_calls: int | None,
        timeout: int | None,
        goal: Goal,
        recording: str | None,
        *,
        as_json: bool,
    ) -> None:
        super().__init__(name, patch, most_calls, timeout)
        self._goal, self._as_json = goal, as_json
        self._whole: WholeCapture | None = None
        self._recording = Path(recording).expanduser().absolute() if recording else None
        if self._recording:
            if not os.access(self._recording.parent, os.W_OK) or self._recording.is_dir():
                raise InspectorError(f"cannot save {recording}: it is no file in a writable folder")
            files.require_recording_or_nothing(self._recording)

    def _run(self, arguments: list[str]) -> int:
        with ExitStack() as stack:
            if self._as_json:
                stack.callback(os.dup2, os.dup(1), 1)
                stack.callback(sys.stdout.flush)
                os.dup2(2, 1)
            return super()._run(arguments)

    def _before_script(self, patches: Patches) -> None:
        # It may be this import that loads the compiler, and the capture then finds it half done.
        patches.when_imported(GENERATION, self._watch_generate)
        super()._before_script(patches)

    def _watch_generate(self) -> None:
        if self._whole:
            self._whole.watch_generate()

    def _new_capture(self) -> "Capture":
        from inspector.tuning.capture import WholeCapture

        self._whole = WholeCapture(self._on_call)
        return self._whole

    def _search(self, journal: Journal, seconds: float | None = None) -> "Fixed | None":
        self._goal = self._goal.begun()
        return super()._search(journal, self._goal.for_fixes)

    def _finish(self, journal: Journal, fixed: "Fixed | None") -> int:
        diff = b""
        if fixed and self._capture:
            from inspector.tuning import program

            said = set()

            def on_change() -> None:
                for each in (each for each in journal.tunings if each.status):
                    if (
                        step := (each, each.status.rpartition(", with")[0] or each.status)
                    ) not in said:
                        said.add(step)
                        say(f"`{each.function}`: {each.status}")

            fixes = self._difference(fixed.original, fixed.edited)
            journal.repair = replace(fixed.repair, patch=_text(fixes) or None)
            tuned = program.tune(
                self._capture,
                fixed,
                journal,
                self._goal,
                on_change,
                is_cut_short=self._is_cut_short,
            )
            diff = self._difference(fixed.original, tuned)
            journal.tuned_patch = _text(diff)
        if not (journal.tunings or journal.calls):
            journal.note(NOTHING_COMPILED)
        if is_first_rank():
            self._report(journal, diff)
        was_interrupted = any(each.was_interrupted for each in journal.tunings)
        return 130 if was_interrupted or (fixed and fixed.was_interrupted) else 0

    def _report(self, journal: Journal, diff: bytes) -> None:
        next_step = self._write(diff) if diff else ""
        if self._recording:
            files.save(journal, self._recording)
        if self._as_json:
            print(json.dumps(summary(journal), indent=2), flush=True)
        else:
            print(f"\n{tunings.of_script(journal)}", *[f"\n{next_step}"] * bool(diff), sep="\n")


def _text(diff: bytes) -> str:
    return diff.decode(errors="backslashreplace")
