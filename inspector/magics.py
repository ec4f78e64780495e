"""`%%inspect`, `%inspect` and `%config Inspector`."""

import ast
import keyword
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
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
from inspector.cell import Cell
from inspector.errors import InspectorError
from inspector.model import Repair
from inspector.model.tunings import TRADES
from inspector.recording import Recording, observed, record
from inspector.settings import Settings, settings
from inspector.tuning.goal import Goal

_CELL_MAGIC = "get_ipython().run_cell_magic('inspect', "
#: The options of `record` that make it observe more.
_EXTRAS = ("passes", "profile", "check")


class Inspector(Configurable):
    """The settings as `%config` knows them. They are kept apart, for hosts with no traitlets."""

    device = Unicode(
        Settings.device, allow_none=True, help="The default device of mode, jit and explore."
    ).tag(config=True)
    max_compilations = Int(
        Settings.max_compilations,
        min=1,
        help="How many of a recording's newest compilations keep their graphs and guards.",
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
        self._open: Recording | None = None
        self._open_with: set[str] = set()
        self._across_cells = ExitStack()

    @no_var_expand
    @needs_local_scope
    @magic_arguments()  # type: ignore[untyped-decorator]
    @argument("-o", dest="name", help="Store the recording in this variable.")  # type: ignore[untyped-decorator]
    @argument("--fresh", action="store_true", help="Start from cold caches.")  # type: ignore[untyped-decorator]
    @argument("--fix", action="store_true", help="Find fixes and verify them on the cell.")  # type: ignore[untyped-decorator]
    @argument("--tune", action="store_true", help="Find fixes and the fastest settings.")  # type: ignore[untyped-decorator]
    @argument("--seconds", type=float, help="The time budget of --tune (default: 300).")  # type: ignore[untyped-decorator]
    @argument("--allow", action="append", help=f"A trade-off for --tune: {', '.join(TRADES)}.")  # type: ignore[untyped-decorator]
    @argument("--apply", action="store_true", help="Update live objects from the cell.")  # type: ignore[untyped-decorator]
    @argument("--profile", action="store_true", help="Time the kernels.")  # type: ignore[untyped-decorator]
    @argument("--check", action="store_true", help="Compare some of the calls with eager.")  # type: ignore[untyped-decorator]
    @argument("--passes", action="store_true", help="Record inductor's passes and fusions.")  # type: ignore[untyped-decorator]
    @line_cell_magic
    def inspect(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        """Records compiled calls and shows what the compiler did.

        `%%inspect` runs the cell while recording, then shows the dashboard, even after an
        exception. The cell may use `await`.

        `%inspect EXPR` shows a compiled function or module, a PyTensor function or variable, a PyMC
        model, a `jit` function, an operator or a recording.

        `%inspect` shows the last recording.

        `%inspect on` records across cells into one live dashboard, until `%inspect off`. It takes
        `-o`, `--fresh`, `--passes`, `--profile` and `--check`. A second `on` shows the dashboard
        again, or starts a new recording if it has `--fresh` or a new option.
        """
        __tracebackhide__ = True  # Keeps our frames out of the traceback of the user's cell.
        if cell is not None:
            return self._record_cell(line, cell)
        line = line.strip()
        word = line.partition("#")[0].strip()
        if word == "on" or word.startswith("on -"):
            self._start(self._options("%inspect on", word.removeprefix("on")))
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
        recording, self._open = self._open, None
        self._across_cells.close()
        return recording is not None

    def _options(self, magic: str, line: str) -> Namespace:
        flags = (
            "--fresh, --passes, --profile, --check, --fix, --apply, "
            "and --tune with --seconds and --allow"
            if magic == "%%inspect"
            else "--fresh, --passes, --profile and --check"
        )
        usage = f"{magic} takes only -o NAME, {flags}, where NAME is a Python name"
        try:
            options: Namespace = parse_argstring(self.inspect, line.partition("#")[0])
        except (UsageError, ValueError):
            raise UsageError(f"{usage}; got {line.strip()!r}") from None
        options.fix |= options.tune
        if (options.fix or options.apply) and magic != "%%inspect":
            raise UsageError(f"{usage}; --fix, --tune and --apply need a cell")
        if (options.seconds is not None or options.allow) and not options.tune:
            raise UsageError("--seconds and --allow are options of --tune")
        try:
            options.goal = Goal.of(None, options.seconds, options.allow)
        except InspectorError as error:
            raise UsageError(str(error)) from None
        options.extras = {name: True for name in _EXTRAS if getattr(options, name)}
        others = options.fix, options.fresh, options.extras, options.name
        if options.apply and any(others):
            raise UsageError("%%inspect --apply records nothing, and so takes no other option")
        name = options.name
        if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
            raise UsageError(f"{usage}; got {name!r}")
        return options

    def _start(self, options: Namespace) -> None:
        # A cold start cannot be added to a recording, and nor can what it did not begin with.
        wanted = set(options.extras)
        if self._open is not None and (options.fresh or wanted - self._open_with):
            self.stop()
            print("The open recording was ended, and a new one begins with these options.")
        if self._open is None:
            self._open_with = wanted
            with ExitStack() as stack:
                self._open = stack.enter_context(record(fresh=options.fresh, **options.extras))
                stack.enter_context(self._open._shown().live(at_once=True))
                self._across_cells = stack.pop_all()
        else:
            # Running the cell again has cleared its output.
            display(self._open)
        self._last = self._open
        if options.name:
            self.shell.user_ns[options.name] = self._open

    def _show(self, expression: str, local_ns: Any) -> None:
        try:
            code = compile(expression, "<inspect>", "eval")
            display(viewable(eval(code, self.shell.user_global_ns, local_ns)))
        except (SyntaxError, NameError) as error:
            raise UsageError(f"%inspect takes on, off or an expression: {error}") from None
        except InspectorError as error:
            raise UsageError(str(error)) from None

    @contextmanager
    def _recorded(self, options: Namespace, cell: Cell) -> Iterator[None]:
        __tracebackhide__ = True
        recording = fixer = None
        with ExitStack() as stack:
            if options.fix:
                from inspector.fixing.notebook import Fixer, patch_of
                from inspector.rerun.capture import Capture
                from inspector.tuning import program
                from inspector.tuning.capture import WholeCapture

                fixer = Fixer(self.shell, cell.file, WholeCapture() if options.tune else Capture())
                stack.enter_context(fixer.opened())
                replays = stack.enter_context(ExitStack())
                # Open for the replays too, so that they name each function as the run did.
                replays.enter_context(observed())
            try:
                with (
                    record(fresh=options.fresh or options.fix, **options.extras) as recording,
                    recording._shown().live(at_once=False),
                    fixer.capture.watching() if fixer else nullcontext(),
                ):
                    yield
                if fixer:
                    goal, journal = options.goal.begun(), recording._journal
                    with _progress() as say, replays:
                        fixed = fixer.search(journal, say, goal.for_fixes if options.tune else None)
                    if options.tune:
                        with recording._filling() as on_change:
                            tuned = program.tune(fixer.capture, fixed, journal, goal, on_change)
                        journal.tuned_patch = patch_of(fixed.original, tuned)
            finally:
                if recording is not None:
                    if fixer and recording._journal.repair is None:
                        recording._journal.repair = Repair(note="The cell did not run to its end.")
                    self._last = recording
                    if options.name:
                        self.shell.user_ns[options.name] = recording
                    display(recording)

    def _record_cell(self, line: str, text: str) -> Any:
        __tracebackhide__ = True
        options = self._options("%%inspect", line)
        cell = Cell(self.shell, line, text, self._redefine if options.apply else None)
        if cell.awaits:
            raise UsageError("%%inspect can await only as the first line of its cell")
        with nullcontext() if options.apply else self._recorded(options, cell):
            return cell.run()

    def _redefine(self, file: str) -> set[int]:
        from inspector.fixing.apply import redefine

        try:
            return redefine(file, self.shell.user_ns)
        except InspectorError as error:
            raise UsageError(f"nothing was changed: {error}") from None

    async def record_awaiting(self, line: str, text: str) -> Any:
        __tracebackhide__ = True
        options, cell = self._options("%%inspect", line), Cell(self.shell, line, text)
        if options.apply:
            raise UsageError("%%inspect --apply cannot await")
        with self._recorded(options, cell):
            return await cell.run_awaiting()

    def allow_await(self, lines: list[str]) -> list[str]:
        """A magic cannot await, so IPython is given a cell that awaits a method of ours."""
        if len(lines) == 1 and lines[0].startswith(_CELL_MAGIC):
            line, text = ast.literal_eval(f"({lines[0].removeprefix(_CELL_MAGIC)}")
            translated = self.shell.transform_cell(text)
            if self.shell.should_run_async(text, transformed_cell=translated):
                magics = f"get_ipython().magics_manager.registry[{type(self).__name__!r}]"
                return [f"await {magics}.record_awaiting({line!r}, {text!r})\n"]
        return lines


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Shows a text in one place of the cell's output, over the one before it."""
    status = display({}, raw=True, display_id=True)
    try:
        yield lambda text: status.update({"text/plain": f"Looking for fixes. {text}"}, raw=True)
    finally:
        status.update({}, raw=True)


def register(shell: Any) -> None:
    magics = InspectorMagics(shell)
    shell.register_magics(magics)
    shell.input_transformers_post.append(magics.allow_await)
    shell.configurables.append(Inspector(config=shell.config))


def unregister(shell: Any) -> None:
    manager = shell.magics_manager
    magics = manager.registry.pop(InspectorMagics.__name__, None)
    if magics is not None:
        magics.stop()
        shell.input_transformers_post.remove(magics.allow_await)
    for kind in ("line", "cell"):
        manager.magics[kind].pop("inspect", None)
    shell.configurables[:] = [
        each for each in shell.configurables if not isinstance(each, Inspector | InspectorMagics)
    ]
    vars(settings).update(vars(Settings()))
