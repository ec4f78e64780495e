"""Runs the probes in order, within one time limit, and gathers their lines."""

import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from inspector.analysis.findings import toolchain
from inspector.doctor import features, machine, trials
from inspector.doctor.anonymity import anonymous
from inspector.doctor.report import Line, Report, Section, Status
from inspector.doctor.worker import Crashed, Worker

SECONDS = 55
_MORE_TIME = "If this machine is slow or busy, raise --timeout."


@dataclass(frozen=True)
class Probe:
    section: Section
    name: str
    run: Callable[[Report], Iterable[Line]]
    #: The name of a line that must be ok first.
    needs: str = ""
    #: The most of the time limit that it may take, so that a hang leaves some for the others.
    share: float = 0.4


@dataclass
class _Answer:
    lines: list[Line]
    device: str | None
    #: An error may leave torch half imported or a device unusable, and so mislead later probes.
    needs_new_process: bool


def probes(device: str | None) -> list[Probe]:
    select = partial(machine.select_device, wanted=device)
    return [
        Probe(Section.MACHINE, machine.TORCH, machine.torch_build),
        Probe(Section.MACHINE, machine.DEVICES, select, machine.TORCH),
        Probe(Section.MACHINE, machine.CXX, machine.cxx, machine.TORCH),
        Probe(Section.MACHINE, machine.TRITON, machine.triton, machine.DEVICES),
        Probe(Section.FEATURES, "features", features.features),
        Probe(Section.TRIALS, trials.INDUCTOR, trials.inductor, machine.DEVICES, share=0.65),
        Probe(Section.TRIALS, trials.RECORD, trials.record, machine.DEVICES),
        Probe(Section.TRIALS, trials.CHECK, trials.check, machine.DEVICES),
        Probe(Section.TRIALS, trials.PROFILE, trials.profile, machine.DEVICES),
        Probe(Section.TRIALS, trials.PYTENSOR, trials.pytensor_mode, machine.DEVICES),
    ]


def examine(wanted: Sequence[Probe], seconds: float = SECONDS) -> Report:
    """Raises `Refused` for a device that is absent, before anything is compiled."""
    began, worker = time.monotonic(), Worker()
    report = Report(machine.versions(), machine.variables())
    try:
        for probe in wanted:
            left = seconds - (time.monotonic() - began)
            for line in _lines(probe, report, worker, min(left, probe.share * seconds)):
                report.lines.append(replace(line, message=anonymous(line.message)))
        worker.stop(grace=2)
    finally:
        worker.stop()
    report.seconds = round(time.monotonic() - began, 1)
    return report


def _lines(probe: Probe, report: Report, worker: Worker, seconds: float) -> list[Line]:
    line = partial(Line, probe.section, probe.name)
    if probe.needs and not report.works(probe.needs):
        return [line(Status.NOT_RUN, f"needs {probe.needs}")]
    if seconds <= 0:
        return [line(Status.NOT_RUN, "no time was left", fix=_MORE_TIME)]
    try:
        answer = worker.call(seconds, _attempt, probe, report)
    except TimeoutError:
        return [line(Status.FAILED, f"did not end in {seconds:.0f} s", fix=_MORE_TIME)]
    except Crashed as crash:
        return [line(Status.FAILED, f"crashed with {crash}")]
    if isinstance(answer, machine.Refused):
        raise answer
    if answer.needs_new_process:
        worker.stop()
    report.device = answer.device
    return list(answer.lines)


def _attempt(probe: Probe, report: Report) -> _Answer | machine.Refused:
    """Runs in the worker. The lines that came before an error are kept."""
    lines: list[Line] = []
    needs_new_process = False
    failed = partial(Line, probe.section, probe.name, Status.FAILED)
    try:
        for line in probe.run(report):
            lines.append(line)
    except machine.Refused as refusal:
        return refusal
    except trials.WrongAnswer as wrong:
        lines.append(failed("gave a wrong answer", str(wrong)))
    except Exception as error:
        finding = toolchain.of_error("".join(traceback.format_exception(error)))
        needs_new_process = not finding or isinstance(error, OSError)
        if finding:
            is_told = any(line.fix == finding.fix for line in report.lines)
            told = failed("for the reason above")
            lines.append(told if is_told else failed("", finding.message, finding.fix))
        else:
            lines.append(failed(f"raised {type(error).__name__} in {_place(error)}", str(error)))
    return _Answer(lines, report.device, needs_new_process)


def _place(error: Exception) -> str:
    """The module and the line, which stand in for a traceback and its paths."""
    frame, number = list(traceback.walk_tb(error.__traceback__))[-1]
    return f"{frame.f_globals.get('__name__')}:{number}"
