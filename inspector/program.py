"""Starts a script or a module as Python would."""

import builtins
import os
import runpy
import sys
import zipfile
from importlib.machinery import PathFinder, SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec
from types import ModuleType, TracebackType

from inspector.errors import InspectorError
from inspector.observe import sources

#: The origins of modules that no file can hide.
_BUILT_IN = (None, "built-in", "frozen")


def enter(program: str, is_module: bool) -> str:
    """Sets `sys.path` as Python does for the program, and checks that the program exists."""
    home = program if is_module else os.path.abspath(program)
    is_archive = not is_module and _is_archive(home)
    if is_archive or not sys.flags.safe_path:
        beside = home if is_archive else os.path.dirname(os.path.realpath(program))
        sys.path[: not sys.flags.safe_path] = [os.getcwd() if is_module else beside]
        unhide_modules(sys.path[0])
    if is_module:
        # Only the top package: finding more would run it before the recording starts.
        top = program.partition(".")[0]
        if not top or (top not in sys.modules and find_spec(top) is None):
            raise InspectorError(f"cannot run {program}: there is no such module")
    elif not os.path.exists(program):
        raise InspectorError(f"cannot run {program}: there is no such file")
    return home


def _is_archive(path: str) -> bool:
    return os.path.isdir(path) or zipfile.is_zipfile(path)


def unhide_modules(folder: str) -> None:
    """Forgets the modules that we imported, where the program has its own of the same name."""
    hiding = set()
    for name, module in list(sys.modules.items()):
        origin = getattr(getattr(module, "__spec__", None), "origin", None)
        if "." not in name and name not in ("__main__", "inspector") and origin not in _BUILT_IN:
            own = PathFinder.find_spec(name, [folder])
            if own and own.origin not in (None, origin):
                hiding.add(name)
    for name in [each for each in sys.modules if each.partition(".")[0] in hiding]:
        del sys.modules[name]


def execute(program: str, is_module: bool) -> None:
    # `runpy.run_path` would change `sys.argv[0]`, and take `__main__` away from exit handlers.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __cached__=None)
    if is_module or _is_archive(program):
        # This is what Python itself calls.
        run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
        run_as_main(program if is_module else "__main__", alter_argv=is_module)
        return
    main.__file__ = program
    if program.endswith(".pyc"):
        main.__loader__ = compiled = SourcelessFileLoader("__main__", program)
        code = compiled.get_code("__main__")
    else:
        main.__loader__ = loader = SourceFileLoader("__main__", program)
        code = compile(loader.get_data(program), program, "exec", dont_inherit=True)
    exec(code or "", vars(main))


def hide_our_frames() -> None:
    """Has the exception that is ending the program shown as it would be without us."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, ours: TracebackType | None) -> None:
        sys.excepthook = hook
        while ours and ours.tb_frame.f_code is not execute.__code__:
            ours = ours.tb_next
        sys.last_traceback = frames = ours and ours.tb_next
        try:
            hook(kind, error.with_traceback(frames), frames)
        except BaseException as failure:
            failure.__traceback__ = failure.__traceback__ and failure.__traceback__.tb_next
            raise

    sys.excepthook = show


def where(error: BaseException) -> str:
    """The user's line that an exception came from, to follow its text."""
    line = sources.editable_frame(sources.passed_through(error))
    return f", at {sources.locate(*line)}" if line and sources.is_editable(line[0]) else ""
