"""The `inspector` command."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version

from inspector.errors import InspectorError
from inspector.model.tunings import TRADES

_TAKE_A_VALUE = ("-o", "--output", "--patch", "--calls", "--timeout", "--seconds", "--allow")


def main(argv: Sequence[str] | None = None) -> int:
    ours, program = _split(list(sys.argv[1:] if argv is None else argv))
    parser, commands = _parsers()
    options = parser.parse_args(ours)
    try:
        if options.command == "show":
            return _printing(partial(_show, options))
        if options.command == "diff":
            return _printing(partial(_diff, options.first, options.second))
        if options.command == "doctor":
            return _printing(partial(_doctor, options))
        if not program:
            or_module = ", or a module after -m" * (options.command == "run")
            commands[options.command].error(f"name a script{or_module}")
        if options.command in ("fix", "tune"):
            return _patch(program, options)
        from inspector.runner.command import Command

        command = Command(
            program[0],
            is_module=options.module,
            output=options.output,
            profile=options.profile,
            check=options.check,
            passes=options.passes,
        )
    except InspectorError as error:
        print(f"inspector: {error}", file=sys.stderr)
        return 2
    command.run(program[1:])
    return 0


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and the program with its own, which argparse must never see."""
    if argv[:1] not in (["run"], ["fix"], ["tune"]):
        return argv, []
    index = 1
    while index < len(argv) and argv[index].startswith("-"):
        word = argv[index]
        if word == "--":
            return argv[:index], argv[index + 1 :]
        if word.startswith("-m") and argv[0] == "run":
            attached = [word[2:]] if word[2:] else []
            return [*argv[:index], "-m"], attached + argv[index + 1 :]
        index += 2 if word in _TAKE_A_VALUE else 1
    return argv[:index], argv[index:]


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="inspector", description="Record what torch.compile did in a script, and report it."
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version('compile-inspector')}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "run a script or a module unchanged, and save what it compiled"
    run = commands.add_parser(
        "run",
        usage="inspector run [-o FILE] [--profile] [--check] [--passes] "
        "(SCRIPT | -m MODULE) [ARGS ...]",
        help=summary,
        description=summary,
        allow_abbrev=False,
    )
    run.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a file or a folder (default: SCRIPT.inspector); each rank adds .rankN to the name",
    )
    run.add_argument("--profile", action="store_true", help="also time the kernels")
    run.add_argument("--check", action="store_true", help="also compare some calls with eager")
    run.add_argument(
        "--passes", action="store_true", help="also keep inductor's passes and fusions"
    )
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    summary = "run a script once, and write a patch of the edits that are proven to save time"
    fix = commands.add_parser(
        "fix",
        usage="inspector fix [--patch FILE] [--calls N] [--timeout SECONDS] SCRIPT [ARGS ...]",
        help=summary,
        description=summary,
        allow_abbrev=False,
    )
    summary = "run a script once, and write a patch with the fixes and the fastest settings"
    tune = commands.add_parser(
        "tune",
        usage="inspector tune [OPTIONS] SCRIPT [ARGS ...]",
        help=summary,
        description=summary,
        allow_abbrev=False,
    )
    for each in (fix, tune):
        each.add_argument(
            "--patch", metavar="FILE", help="where to write it (default: SCRIPT.patch)"
        )
        each.add_argument(
            "--calls", metavar="N", type=_positive, help="end the program after N compiled calls"
        )
        each.add_argument(
            "--timeout",
            metavar="SECONDS",
            type=_positive,
            help="end the program if it makes no compiled call for this long",
        )
    tune.add_argument(
        "--seconds", metavar="N", type=_positive, help="search for this long (default: 300)"
    )
    tune.add_argument(
        "--allow",
        metavar="TRADE",
        action="append",
        choices=TRADES,
        help=f"accept a trade, and repeat for more: {', '.join(TRADES)}",
    )
    tune.add_argument("-o", "--output", metavar="FILE", help="also save the recording")
    tune.add_argument(
        "--json", action="store_true", help="print JSON, and the program's output on stderr"
    )
    summary = "report on a recording, a TORCH_TRACE log, or a folder of either"
    show = commands.add_parser("show", help=summary, description=summary)
    show.add_argument("file", metavar="FILE")
    show.add_argument("--html", metavar="OUT", help="also write the dashboard as one HTML file")
    show.add_argument("--trace", metavar="OUT", help="also write Chrome trace JSON, for Perfetto")
    show.add_argument("--json", action="store_true", help="print the report as JSON")
    summary = "say how run B differs from run A; the status is 1 if B compiles or breaks more"
    diff = commands.add_parser("diff", help=summary, description=summary)
    diff.add_argument("first", metavar="A", help="a recording, a log, or a folder of either")
    diff.add_argument("second", metavar="B")
    summary = "say what works on this machine; the status is 1 if something failed or did not run"
    doctor = commands.add_parser("doctor", help=summary, description=summary, allow_abbrev=False)
    doctor.add_argument(
        "--device", help="where to run the trials (default: the first accelerator, or else cpu)"
    )
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.add_argument(
        "--timeout", metavar="SECONDS", type=_positive, help="for all of it (default: 55)"
    )
    return parser, {"run": run, "fix": fix, "tune": tune}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _patch(program: list[str], options: argparse.Namespace) -> int:
    from inspector.fixing.script import Script
    from inspector.tuning.goal import Goal
    from inspector.tuning.script import TunedScript

    _escape_output()
    given = program[0], options.patch, options.calls, options.timeout
    try:
        if options.command == "fix":
            return Script(*given).run(program[1:])
        goal = Goal.of(None, options.seconds, options.allow)
        return TunedScript(*given, goal, options.output, as_json=options.json).run(program[1:])
    except KeyboardInterrupt:
        return 130


def _escape_output() -> None:
    """A terminal's code page may lack a letter of the user's names."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _printing(command: Callable[[], tuple[str, int]]) -> int:
    """Runs a command that gives its report and its exit status."""
    status = 0
    try:
        report, status = command()
        _escape_output()
        print(report, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has enough. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return status


def _show(options: argparse.Namespace) -> tuple[str, int]:
    from inspector.recording import load
    from inspector.storage.summary import summary

    recording, file = load(options.file), options.file
    for out, write in ((options.html, recording.to_html), (options.trace, recording.to_trace)):
        if out is not None:
            if os.path.exists(out) and os.path.exists(file) and os.path.samefile(out, file):
                raise InspectorError(f"cannot write {out}: it is the file being shown")
            write(out)
    return json.dumps(summary(recording._journal), indent=2) if options.json else str(recording), 0


def _doctor(options: argparse.Namespace) -> tuple[str, int]:
    from inspector.doctor.examination import SECONDS, examine, probes

    report = examine(probes(options.device), options.timeout or SECONDS)
    return report.to_json() if options.json else str(report), int(bool(report.problems))


def _diff(first: str, second: str) -> tuple[str, int]:
    from inspector.recording import compare

    comparison = compare(first, second)
    return str(comparison), int(comparison.is_worse)
