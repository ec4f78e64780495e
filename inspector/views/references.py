"""A Python expression for an object on show, which holds when the user runs it."""

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython


def reference(thing: object, stem: str, is_last: bool = False) -> str:
    """The user's variable for it, or `inspector.last()`. Failing those, it gets a variable."""
    if (shell := get_ipython()) is None:
        return ""
    if name := _variable(shell, thing):
        return name
    if is_last and (name := _variable(shell, sys.modules["inspector"])):
        return f"{name}.last()"
    names = (f"{stem}_{number}" for number in itertools.count(1))
    shell.user_ns[name := next(each for each in names if each not in shell.user_ns)] = thing
    return name


def _variable(shell: Any, thing: object) -> str:
    # IPython's `_` and its like move on with every cell.
    named = (name for name, value in list(shell.user_ns.items()) if value is thing)
    return next((name for name in named if not name.startswith("_")), "")


def after_each_cell(method: Callable[[], None]) -> None:
    """Calls a method for as long as its object lives."""
    if (shell := get_ipython()) is None:
        return
    held = weakref.WeakMethod(method)

    def run(_result: object = None) -> None:
        if (alive := held()) is not None:
            alive()

    shell.events.register("post_run_cell", run)
