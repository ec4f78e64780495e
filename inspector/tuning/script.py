"""`inspector tune`: runs a script once, and gives a patch with its fixes and its best settings."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from inspector.answers import next_steps
from inspector.answers.answer import Answer
from inspector.errors import InspectorError
from inspector.fixing.script import NOTHING_COMPILED, Script, is_first_rank, say
from inspector.model import Journal
from inspector.observe.patches import Patches
from inspector.storage import files
from inspector.tuning.goal import GENERATION, Goal
from inspector.views import search_reports

if TYPE_CHECKING:
    from inspector.fixing.search import Fixed
    from inspector.rerun.capture import Capture
    from inspector.tuning.capture import WholeCapture


class TunedScript(Script):
    _VERB = "tune"

    def __init__(
        self,
        name: str,
        patch: str | None,
        most_calls: int | None,
        timeout: int | None,
        goal: Goal,
        recording: str | None,
    ) -> None:
        super().__init__(name, patch, most_calls, timeout)
        self._goal, self._recording_name = goal, recording
        self._whole: WholeCapture | None = None
        self._recording = Path(recording).expanduser().absolute() if recording else None
        if self._recording:
            if not os.access(self._recording.parent, os.W_OK) or self._recording.is_dir():
                raise InspectorError(
                    f"cannot save {recording}: it is not a file in a writable folder"
                )
            files.require_recording_or_nothing(self._recording)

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

    def _finish(self, journal: Journal, fixed: "Fixed | None") -> Answer:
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
        otherwise = self._program.profile() if journal.calls else [next_steps.doctor()]
        was_interrupted = any(each.was_interrupted for each in journal.tunings)
        was_interrupted |= bool(fixed and fixed.was_interrupted)
        text = search_reports.of_tune(journal)
        answer = self._answer(journal, text, diff, otherwise, was_interrupted, self._recording_name)
        if self._recording and is_first_rank():
            files.save(journal, self._recording)
        return answer


def _text(diff: bytes) -> str:
    return diff.decode(errors="backslashreplace")
