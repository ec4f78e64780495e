"""Which notebook cell a file name stands for."""

import ast
import linecache
import re
import sys
from contextlib import suppress
from typing import Any

_numbers: dict[str, int] = {}
_MAGIC = re.compile(r"get_ipython\(\)\.(run_line_magic|run_cell_magic|system|getoutput)(\(.*\))")


def remember(file: str, number: int) -> None:
    """For a cell that one of our magics runs, and that is therefore in no history."""
    _numbers[file] = number


def cell_number(file: str) -> int | None:
    """The execution count of the cell, or None for any other file."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
    if shell is None:
        return None
    if not hasattr(shell.compile, "format_code_name"):
        return _numbers.get(file) or _from_history(shell, file)
    named = shell.compile.format_code_name(file)
    digits = "".join(filter(str.isdigit, named[1])) if named else ""
    return int(digits) if digits else _numbers.get(file)


def earlier(file: str) -> list[str]:
    """The files of the other cells, in the order in which they last ran."""
    numbers = {name: cell_number(name) for name in list(linecache.cache) if name != file}
    return sorted((n for n in numbers if numbers[n] is not None), key=lambda n: numbers[n] or 0)


def _from_history(shell: Any, file: str) -> int | None:
    """IPython 7 keeps no numbers, so the cell is found by its text. The latest run counts."""
    if file.startswith("<ipython-input-"):
        return int(file.split("-")[2])
    # Only the cache is asked, since a cell is always in it and a library's file need not be read.
    entry = linecache.cache.get(file, ())
    text = "".join(entry[2]).rstrip() if len(entry) == 4 else ""
    history = list(enumerate(shell.history_manager.input_hist_parsed)) if text else []
    return next((number for number, cell in reversed(history) if cell.rstrip() == text), None)


def as_typed(line: str) -> str:
    """Undoes IPython's translation of a magic or a shell command. A cell's body is left out."""
    if line.startswith(("# %%inspect", "# %%time")):
        return line.removeprefix("# ")
    with suppress(ValueError, SyntaxError, TypeError):
        if found := _MAGIC.search(line):
            given = ast.literal_eval(found[2])
            sign = {"run_line_magic": "%", "run_cell_magic": "%%"}.get(found[1], "!")
            typed = given if isinstance(given, str) else " ".join(given[:2]).rstrip()
            return line[: found.start()] + sign + typed + line[found.end() :]
    return line
