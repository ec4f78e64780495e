"""Python imports this at the start of each process that a program under `inspector run` starts.

That may be any Python, doing anything. So it imports nothing of ours until a compiler is asked for.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


class _FirstCompiler:
    def __init__(self, job: str) -> None:
        self._job = job

    def find_spec(self, name: str, *_: object) -> object:
        if name not in ("torch", "pytensor"):
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        # The program's own modules must not stand in for the standard ones that we import.
        sys.path.insert(0, standard := os.path.dirname(os.__file__))
        try:
            program = import_module("inspector.program")
            import_module("inspector.runner.process").start_child(self._job)
        except Exception as error:
            sys.stderr.write(f"inspector: process {os.getpid()} is not recorded: {error}\n")
        else:
            program.unhide_modules(sys.path[1])
        finally:
            sys.path.remove(standard)
        return find_spec(name)


def _start() -> None:
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    job = os.environ.get("INSPECTOR_RUN")
    if job:
        sys.meta_path.insert(0, _FirstCompiler(job))  # type: ignore[arg-type]
    # This file hides the module of its name that Python would have run.
    ours = sys.modules.pop(__name__)
    try:
        if find_spec(__name__):
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
