"""The commands other than `run`. Each imports what it needs, so that `--help` starts quickly."""

import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from inspector.answers import next_steps
from inspector.answers.answer import Action, Answer, Step
from inspector.errors import InspectorError
from inspector.text import Trimmer

SKILL = Path(__file__).parents[1] / "skills" / "torch-compile-inspector"


def _show(given: Namespace, _: list[str]) -> Answer:
    from inspector.analysis.findings import findings, toolchain
    from inspector.recording import load
    from inspector.storage.summary import summary
    from inspector.views import wording
    from inspector.views.report import report

    recording, file = load(given.file), given.file
    for out, write in ((given.html, recording.to_html), (given.trace, recording.to_trace)):
        if out is not None:
            if os.path.exists(out) and os.path.exists(file) and os.path.samefile(out, file):
                raise InspectorError(f"cannot write {out}: it is the file being shown")
            write(out)
    journal, trimmer = recording._journal, Trimmer(keeps_all=given.all)
    found = findings(journal)
    text = "" if given.json else report(journal, trimmer, found)
    steps = [next_steps.show_all("show", file)] if trimmer.has_cut else []
    if wording.is_empty(journal) or any(finding.kind == toolchain.KIND for finding in found):
        steps.append(next_steps.doctor())
    elif given.html is None:
        steps.append(next_steps.dashboard(file))
    return Answer(text, lambda: {"recording": file} | summary(journal, found), steps)


def _diff(given: Namespace, _: list[str]) -> Answer:
    from inspector.recording import compare

    comparison, trimmer = compare(given.first, given.second), Trimmer(keeps_all=given.all)
    text = "" if given.json else comparison._report(trimmer)
    steps = [next_steps.show(given.second, "To see the findings of the second run")]
    if trimmer.has_cut:
        steps.insert(0, next_steps.show_all("diff", given.first, given.second))
    is_worse = comparison.is_worse
    return Answer(text, lambda: {"is_worse": is_worse} | asdict(comparison), steps, int(is_worse))


def _fix(given: Namespace, program: list[str]) -> Answer:
    from inspector.fixing.script import Script

    return Script(program[0], given.patch, given.calls, given.timeout).run(program[1:])


def _tune(given: Namespace, program: list[str]) -> Answer:
    from inspector.tuning.goal import Goal
    from inspector.tuning.script import TunedScript

    goal = Goal.of(None, given.seconds, given.allow)
    script = TunedScript(program[0], given.patch, given.calls, given.timeout, goal, given.output)
    return script.run(program[1:])


def _doctor(given: Namespace, _: list[str]) -> Answer:
    from inspector.doctor.examination import SECONDS, examine, probes

    seconds = given.timeout or SECONDS
    report = examine(probes(given.device), seconds)
    # Spelled without a path to Python, since this report is pasted into bug reports.
    step = Step(Action.HELP, "To see how to record a program", ("inspector", "run", "--help"))
    if report.problems:
        device = ("--device", given.device) if given.device else ()
        again = ("inspector", "doctor", *device, "--timeout", str(2 * seconds))
        step = Step(Action.DOCTOR, "To check again after you fix this, with more time", again)
    ok = not report.problems
    return Answer(str(report), lambda: {"ok": ok} | asdict(report), [step], int(not ok))


def _skill(given: Namespace, _: list[str]) -> Answer:
    folder = SKILL
    if given.folder is not None:
        folder = Path(given.folder).expanduser() / SKILL.name
        try:
            shutil.copytree(SKILL, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
        except OSError as error:
            raise InspectorError(f"cannot copy the skill to {folder}: {error}") from error
    paths = {"skill": str(folder / "SKILL.md"), "schema": str(folder / "schema.json")}
    return Answer(paths["skill"], lambda: dict(paths))


#: Each takes the options, and the user's program with its arguments.
BY_NAME: dict[str, Callable[[Namespace, list[str]], Answer]] = {
    "show": _show,
    "diff": _diff,
    "fix": _fix,
    "tune": _tune,
    "doctor": _doctor,
    "skill": _skill,
}
