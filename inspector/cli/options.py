"""The options of each command, and their help."""

import argparse
import textwrap
from importlib.metadata import version
from typing import Any, NoReturn

from inspector.model.tunings import TRADES

COMMANDS = ("run", "show", "diff", "fix", "tune", "doctor", "skill")
_RUN_A_PROGRAM = ("run", "fix", "tune")
_TAKE_A_VALUE = ("-o", "--output", "--patch", "--calls", "--timeout", "--seconds", "--allow")
_SOURCE = "a recording, a TORCH_TRACE log, or a folder of either"
_SEARCH_CODES = {
    "0": "the search finished, with or without a patch",
    "2": "a bad option or file, or the script failed or timed out",
    "130": "interrupted; a patch of what had passed by then is still written",
}
_OVERVIEW = """\
typical use:
  inspector run -o before.inspector train.py     record the compiles
  inspector show before.inspector                read the findings
  inspector fix train.py                         get a tested patch
  git apply train.patch
  inspector run -o after.inspector train.py
  inspector diff before.inspector after.inspector

Every command takes --json. `inspector COMMAND --help` lists its options and
exit codes."""


class UsageError(Exception):
    def __init__(self, parser: argparse.ArgumentParser, message: str) -> None:
        super().__init__(message)
        self._parser = parser

    def report(self) -> NoReturn:
        """Prints the usage and the message, and exits with 2."""
        argparse.ArgumentParser.error(self._parser, str(self))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(self, message)


def split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Separates our arguments from the program and its own, which argparse must never see."""
    if not argv or argv[0] not in _RUN_A_PROGRAM:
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


def parse(words: list[str], program: list[str]) -> argparse.Namespace:
    parser, commands = parsers()
    given = parser.parse_args(words)
    if given.command in _RUN_A_PROGRAM and not program:
        or_module = ", or a module after -m" if given.command == "run" else ""
        commands[given.command].error(f"name a script{or_module}")
    return given


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The main parser, and that of each command."""
    parser = _Parser(
        prog="inspector",
        description="Find and fix graph breaks, recompiles, wrong results and slow code\n"
        "under torch.compile.",
        epilog=_OVERVIEW,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version('compile-inspector')}"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (_run, _show, _diff, _fix, _tune, _doctor, _skill):
        add(commands)
    return parser, dict(commands.choices)


def _command(
    commands: Any,
    name: str,
    summary: str,
    details: str,
    *,
    examples: list[str],
    codes: dict[str, str],
    usage: str | None = None,
) -> argparse.ArgumentParser:
    epilog = ["examples:", *(f"  {example}" for example in examples), "", "exit codes:"]
    epilog += (f"  {code:5} {meaning}" for code, meaning in codes.items())
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        usage=usage,
        description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {details}", 79),
        epilog="\n".join(epilog),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=name == "show",
    )
    rest = "; the program's own output goes to stderr" if name in _RUN_A_PROGRAM else ""
    parser.add_argument("--json", action="store_true", help=f"print one JSON document{rest}")
    return parser


def _run(commands: Any) -> None:
    parser = _command(
        commands,
        "run",
        "run a program unchanged, and record what it compiles",
        "The recording is saved to a file, and a summary is printed on stderr. Put the options "
        "before SCRIPT: everything after it goes to the program.",
        usage="inspector run [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        examples=[
            "inspector run train.py --epochs 1",
            "inspector run --check --json -o after.inspector train.py",
            "torchrun --nproc-per-node 2 -m inspector run -o runs/ train.py",
        ],
        codes={
            "0": "the program succeeded, whatever the findings",
            "2": "a bad option or file, or the recording could not be saved",
            "other": "the program's own exit code, which can also be 2",
        },
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="the file or folder to save to (default: SCRIPT.inspector); "
        "each rank adds .rankN to the name",
    )
    for flag, meaning in (
        ("--profile", "also time each kernel, and compare the speed with eager mode"),
        ("--check", "also compare the results of some calls with eager mode"),
        ("--passes", "also record inductor's passes and fusion decisions"),
    ):
        parser.add_argument(flag, action="store_true", help=meaning)
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")


def _show(commands: Any) -> None:
    parser = _command(
        commands,
        "show",
        "print the report of a recording or a TORCH_TRACE log",
        "It gives the totals, then the findings with their fixes, worst first. It does not run "
        "your program or import torch.",
        examples=["inspector show train.inspector", "inspector show runs --html report.html"],
        codes={
            "0": "the report was printed, whatever the findings",
            "2": "a bad option, or a file could not be read or written",
        },
    )
    parser.add_argument("file", metavar="FILE", help=_SOURCE)
    parser.add_argument("--all", action="store_true", help="list every item, not only the worst")
    parser.add_argument("--html", metavar="OUT", help="also write the dashboard as one HTML file")
    parser.add_argument("--trace", metavar="OUT", help="also write a Chrome trace, for Perfetto")


def _diff(commands: Any) -> None:
    parser = _command(
        commands,
        "diff",
        "compare two recorded runs",
        "It lists how run B differs from run A in versions, settings, graphs, graph breaks, "
        "recompiles, kernels, time and memory. It does not compare the programs' results.",
        examples=["inspector diff before.inspector after.inspector"],
        codes={
            "0": "B has no more graphs and no more graph breaks than A",
            "1": "B has more graphs or more graph breaks",
            "2": "a bad option, or a file could not be read",
        },
    )
    parser.add_argument("first", metavar="A", help=f"the earlier run: {_SOURCE}")
    parser.add_argument("second", metavar="B", help="the later run")
    parser.add_argument("--all", action="store_true", help="list every difference")


def _fix(commands: Any) -> None:
    parser = _command(
        commands,
        "fix",
        "write a tested patch for a script's graph breaks and recompiles",
        "The script runs once. Its compiled calls are then replayed with one edit after another. "
        "An edit is kept if the results stay the same, graphs or graph breaks go down, and no "
        "time is lost. Your source files are not changed until you apply the patch.",
        usage="inspector fix [OPTIONS] SCRIPT [ARGS ...]",
        examples=["inspector fix --calls 50 train.py --batch-size 8", "git apply train.patch"],
        codes=_SEARCH_CODES,
    )
    _search_options(parser)


def _tune(commands: Any) -> None:
    parser = _command(
        commands,
        "tune",
        "write a tested patch with a script's fixes and its fastest compile settings",
        "The script runs once. Its compiled calls are then timed under other settings, and in "
        "eager mode. Your source files are not changed until you apply the patch.",
        usage="inspector tune [OPTIONS] SCRIPT [ARGS ...]",
        examples=["inspector tune --seconds 120 --calls 50 train.py", "git apply train.patch"],
        codes=_SEARCH_CODES,
    )
    _search_options(parser)
    parser.add_argument(
        "--seconds", metavar="N", type=_positive, help="search for N seconds (default: 300)"
    )
    risks = " ".join(f"{name}: {risk}" for name, risk in TRADES.items())
    parser.add_argument(
        "--allow",
        metavar="TRADE",
        action="append",
        choices=TRADES,
        help=f"also allow settings with this risk; repeat it for several. {risks}",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="also save the recording")


def _search_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--patch",
        metavar="FILE",
        help="where to write the patch (default: SCRIPT.patch, with a number if that exists)",
    )
    parser.add_argument(
        "--calls", metavar="N", type=_positive, help="stop the script after N compiled calls"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_positive,
        help="give up if the script starts no compiled call for this long",
    )


def _doctor(commands: Any) -> None:
    parser = _command(
        commands,
        "doctor",
        "check that torch.compile and this package work on this machine",
        "It lists versions, devices and compilers, and runs small programs with known results. "
        "Paste its output into a bug report.",
        examples=["inspector doctor", "inspector doctor --device cuda:1 --json"],
        codes={
            "0": "every check passed",
            "1": "a check failed or could not run",
            "2": "a bad option, or the device cannot be used",
        },
    )
    parser.add_argument(
        "--device", help="the device to test (default: the first accelerator, or else cpu)"
    )
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=_positive, help="the total time limit (default: 55)"
    )


def _skill(commands: Any) -> None:
    parser = _command(
        commands,
        "skill",
        "find or install the instructions for coding agents",
        "It prints the path of SKILL.md, which is in the Agent Skills format. The JSON Schema "
        "of --json is next to it, as schema.json.",
        examples=["inspector skill", "inspector skill .agents/skills"],
        codes={"0": "the path was printed", "2": "a bad option, or the copy failed"},
    )
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        nargs="?",
        help="first copy the skill into this folder of skills, replacing an earlier copy",
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
