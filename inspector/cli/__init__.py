"""The `inspector` command."""

import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence

from inspector.answers import next_steps
from inspector.answers.answer import Answer, CommandError, ProblemKind
from inspector.answers.printer import Printer
from inspector.cli import commands, options
from inspector.errors import InspectorError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    ours, program = options.split(list(sys.argv[1:] if argv is None else argv))
    try:
        given = options.parse(ours, program)
    except options.UsageError as error:
        return _refuse(error, ours)
    printer = Printer(given.command, as_json=given.json)
    if given.json and program:
        from inspector.cli.supervisor import supervise

        if (code := supervise(printer)) is not None:
            return code
    if given.command == "run":
        return _run(given, program, printer)
    try:
        return printer.print(commands.BY_NAME[given.command](given, program))
    except (Exception, KeyboardInterrupt) as error:
        return printer.print(_failure(error))


def _refuse(error: options.UsageError, words: list[str]) -> int:
    if "--json" not in words:
        error.report()
    command = words[0] if words[0] in options.COMMANDS else None
    answer = Answer.failed(ProblemKind.USAGE, str(error), [next_steps.usage(command)])
    return Printer(command, as_json=True).print(answer)


def _run(given: Namespace, program: list[str], printer: Printer) -> int:
    from inspector.runner.command import Command

    try:
        command = Command(
            program[0],
            printer,
            is_module=given.module,
            output=given.output,
            profile=given.profile,
            check=given.check,
            passes=given.passes,
        )
    except InspectorError as error:
        return printer.print(_failure(error))
    # Whatever the program raises ends the process, as it would under `python`.
    command.run(program[1:])
    return 0


def _failure(error: BaseException) -> Answer:
    if isinstance(error, KeyboardInterrupt):
        return Answer.failed(ProblemKind.INTERRUPTED, "interrupted")
    if isinstance(error, CommandError):
        return Answer.failed(error.kind, str(error))
    if isinstance(error, InspectorError):
        return Answer.failed(ProblemKind.BAD_INPUT, str(error))
    traceback.print_exception(error)
    message = f"internal error, please report it: {type(error).__name__}: {error}"
    return Answer.failed(ProblemKind.INTERNAL, message)
