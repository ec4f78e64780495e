"""Starts a script or a module as Python would."""

import builtins
import os
import runpy
import sys
import zipfile
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import ModuleType, TracebackType

from inspector.errors import InspectorError
from inspector.observe import sources

_OUR_OWN = (__name__, "inspector.runner", "runpy")


def enter(program: str, is_module: bool) -> str:
    """Sets `sys.path` as Python does for the program, and checks that the program exists."""
    home = program if is_module else os.path.abspath(program)
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program))
    if is_module:
        # Only the top package: finding more would run it before the recording starts.
        top = program.partition(".")[0]
        if not top or (top not in sys.modules and find_spec(top) is None):
            raise InspectorError(f"cannot run {program}: there is no such module")
    elif not os.path.exists(program):
        raise InspectorError(f"cannot run {program}: there is no such file")
    return home


def execute(program: str, is_module: bool) -> None:
    if is_module:
        try:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        except ImportError as error:
            if users_frames(error) is None:
                sys.exit(f"inspector: cannot run {program}: {error}")
            raise
    elif os.path.isdir(program) or program.endswith(".pyc") or zipfile.is_zipfile(program):
        runpy.run_path(program, run_name="__main__")
    else:
        # runpy would change `sys.argv[0]`, and take `__main__` away from threads and exit handlers.
        main = sys.modules["__main__"] = ModuleType("__main__")
        loader = SourceFileLoader("__main__", program)
        main.__file__, main.__loader__ = program, loader
        vars(main).update(__builtins__=builtins, __cached__=None)
        source = loader.get_data(program)
        exec(compile(source, program, "exec", dont_inherit=True), vars(main))


def users_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in _OUR_OWN:
        frames = frames.tb_next
    return frames


def where(error: BaseException) -> str:
    """The user's line that an exception came from, to follow its text."""
    line = sources.editable_frame(sources.passed_through(error))
    return f", at {sources.locate(*line)}" if line and sources.is_editable(line[0]) else ""
