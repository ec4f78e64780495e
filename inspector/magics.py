"""`%%inspect`, `%inspect` and `%config Inspector`."""

import ast
import io
import keyword
import tokenize
from contextlib import ExitStack
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display
from traitlets import Int, Unicode, observe
from traitlets.config import Configurable

from inspector.api import viewable
from inspector.errors import InspectorError
from inspector.observe import cells
from inspector.recording import Recording, record
from inspector.settings import Settings, settings

_CELL_USAGE = "%%inspect takes only -o NAME, where NAME is a Python name"


class Inspector(Configurable):
    """The settings as `%config` knows them. They are kept apart, for hosts with no traitlets."""

    device = Unicode(
        Settings.device, allow_none=True, help="The default device of mode, jit and explore."
    ).tag(config=True)
    max_compilations = Int(
        Settings.max_compilations,
        min=1,
        help="How many of a recording's newest compilations keep graphs and guards.",
    ).tag(config=True)

    @observe("device", "max_compilations")
    def _apply(self, change: Any) -> None:
        setattr(settings, change.name, change.new)


@magics_class
class InspectorMagics(Magics):
    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._last: Recording | None = None
        self._across_cells: ExitStack | None = None

    @no_var_expand
    @needs_local_scope
    @magic_arguments()  # type: ignore[untyped-decorator]
    @argument("-o", dest="name", help="Bind the recording to this name.")  # type: ignore[untyped-decorator]
    @line_cell_magic
    def inspect(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        """Shows what the compiler did.

        `%%inspect` runs the cell, recorded, and shows the dashboard.
        `%inspect EXPR` shows a compiled thing, a PyTensor variable, an op or a recording.
        `%inspect` shows the last recording.
        `%inspect on` records across cells until `%inspect off`.
        """
        __tracebackhide__ = True  # Keeps our frames out of the traceback of the user's cell.
        if cell is not None:
            return self._record_cell(line, cell)
        line = line.strip()
        if (word := line.partition("#")[0].strip()) == "on":
            self._start()
        elif word == "off":
            if not self.stop():
                raise UsageError("nothing is being recorded; %inspect on starts a recording")
        elif word:
            self._show(line, local_ns)
        elif self._last is None:
            raise UsageError("nothing is recorded yet; use %%inspect, %inspect on or %inspect EXPR")
        else:
            display(self._last)
        return None

    def stop(self) -> bool:
        recording, self._across_cells = self._across_cells, None
        if recording is not None:
            recording.close()
        return recording is not None

    def _start(self) -> None:
        if self._across_cells is not None:
            raise UsageError("already recording; %inspect off stops, and %inspect shows it")
        with ExitStack() as stack:
            self._last = stack.enter_context(record())
            stack.enter_context(self._last._shown().live(at_once=True))
            self._across_cells = stack.pop_all()

    def _show(self, expression: str, local_ns: Any) -> None:
        try:
            code = compile(expression, "<inspect>", "eval")
            display(viewable(eval(code, self.shell.user_global_ns, local_ns)))
        except (SyntaxError, NameError) as error:
            raise UsageError(f"%inspect takes on, off or an expression: {error}") from None
        except InspectorError as error:
            raise UsageError(str(error)) from None

    def _record_cell(self, line: str, cell: str) -> Any:
        __tracebackhide__ = True
        try:
            name = parse_argstring(self.inspect, line.partition("#")[0]).name
        except (UsageError, ValueError):
            raise UsageError(f"{_CELL_USAGE}; got {line.strip()!r}") from None
        if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
            raise UsageError(f"{_CELL_USAGE}; got {name!r}")
        recording = None
        try:
            with record() as recording, recording._shown().live(at_once=False):
                return self._run(f"%%inspect {line}".rstrip(), cell)
        finally:
            if recording is not None:
                self._last = recording
                if name:
                    self.shell.user_ns[name] = recording
                display(recording)

    def _run(self, header: str, cell: str) -> Any:
        """Runs the cell in the user's namespace, and returns its last value unless `;` hides it."""
        __tracebackhide__ = True
        shell: Any = self.shell
        # Lines keep the numbers that the editor shows: IPython drops leading blank ones.
        blank = "\n" * cell[: len(cell) - len(cell.lstrip())].count("\n")
        source = f"# {header}\n{blank}{shell.transform_cell(cell)}"
        number = shell.execution_count - _counts_ahead(shell)
        file = shell.compile.cache(source, number, raw_code=f"{header}\n{cell}")
        cells.remember(file, number)
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        try:
            body = shell.compile(tree, file, "exec")
            value = last and shell.compile(ast.Expression(last.value), file, "eval")
        except SyntaxError as error:
            if "await" not in error.msg and "async" not in error.msg:
                raise
            raise UsageError("%%inspect cannot await; use %inspect on and %inspect off") from None
        with shell.builtin_trap:
            exec(body, shell.user_global_ns, shell.user_ns)
            result = eval(value, shell.user_global_ns, shell.user_ns) if value else None
        return None if _ends_in_semicolon(source) else result


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [
        each.string for each in tokens if each.string.strip() and each.type != tokenize.COMMENT
    ]
    return words[-1:] == [";"]


def _counts_ahead(shell: InteractiveShell) -> int:
    """Newer IPython moves the count on before it runs a cell, and older IPython after."""
    result = shell.displayhook.exec_result
    running = result.execution_count if result is not None else None
    return shell.execution_count - running if running else 0


def register(shell: Any) -> None:
    shell.register_magics(InspectorMagics(shell))
    shell.configurables.append(Inspector(config=shell.config))


def unregister(shell: Any) -> None:
    manager = shell.magics_manager
    magics = manager.registry.pop(InspectorMagics.__name__, None)
    if magics is not None:
        magics.stop()
    for kind in ("line", "cell"):
        manager.magics[kind].pop("inspect", None)
    shell.configurables[:] = [
        each for each in shell.configurables if not isinstance(each, Inspector | InspectorMagics)
    ]
    vars(settings).update(vars(Settings()))
