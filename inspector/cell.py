"""Runs the body of a `%%inspect` cell as IPython would run the cell."""

import ast
import inspect
import io
import tokenize
from collections.abc import Callable, Container
from contextlib import nullcontext
from typing import Any

from inspector.observe import cells


class Cell:
    """A syntax error is raised on making one, before anything is recorded."""

    def __init__(
        self, shell: Any, line: str, text: str, taken: Callable[[str], Container[int]] | None = None
    ) -> None:
        """`taken` is handed the cell's file, and gives the lines of the statements to leave out."""
        __tracebackhide__ = True
        self._shell = shell
        header = f"%%inspect {line}".rstrip()
        # Lines keep the numbers that the editor shows: IPython drops leading blank ones.
        blank = "\n" * text[: len(text) - len(text.lstrip())].count("\n")
        source = f"# {header}\n{blank}{shell.transform_cell(text)}"
        number = shell.execution_count - _counts_ahead(shell)
        self.file = file = shell.compile.cache(source, number, raw_code=f"{header}\n{text}")
        cells.remember(file, number)
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
        left_out = taken(file) if taken else ()
        tree.body = [each for each in tree.body if each.lineno not in left_out]
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        allowed = shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        with allowed if shell.autoawait else nullcontext():
            self._parts = [shell.compile(tree, file, "exec")]
            if last:
                self._parts.append(shell.compile(ast.Expression(last.value), file, "eval"))
        self._is_silent = _ends_in_semicolon(source)

    @property
    def awaits(self) -> bool:
        return any(part.co_flags & inspect.CO_COROUTINE for part in self._parts)

    def run(self) -> Any:
        """Gives the last value, unless `;` hides it."""
        __tracebackhide__ = True
        with self._shell.builtin_trap:
            for part in self._parts:
                value = eval(part, self._shell.user_global_ns, self._shell.user_ns)
        return None if self._is_silent else value

    async def run_awaiting(self) -> Any:
        __tracebackhide__ = True
        for part in self._parts:
            value = eval(part, self._shell.user_global_ns, self._shell.user_ns)
            if part.co_flags & inspect.CO_COROUTINE:
                value = await value
        return None if self._is_silent else value


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [
        each.string for each in tokens if each.string.strip() and each.type != tokenize.COMMENT
    ]
    return words[-1:] == [";"]


def _counts_ahead(shell: Any) -> int:
    """Newer IPython moves the count on before it runs a cell, and older IPython after."""
    result = shell.displayhook.exec_result
    running = result.execution_count if result is not None else None
    return shell.execution_count - running if running else 0
