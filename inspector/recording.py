"""`Recording`, and the two ways to get one: `record` and `load`."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from inspector.analysis.caches import cache_tables
from inspector.analysis.findings import findings, toolchain
from inspector.analysis.findings.changes import all_reused
from inspector.analysis.profiles import profiles, unprofiled
from inspector.errors import InspectorError
from inspector.model import Break, Call, Compilation, Dispatch, Finding, Journal, Mutation, Profile
from inspector.model.cache_table import CacheTable
from inspector.model.comparison import Comparison
from inspector.model.profiles import Samples
from inspector.model.tunings import Tuning
from inspector.observe import held_caches, hub
from inspector.observe.patches import Patches

if TYPE_CHECKING:
    from inspector.views.widget_group import WidgetGroup

# Each compiler's module, and our function that observes it once it is imported.
_OBSERVERS = {
    "torch._dynamo": "inspector.dynamo.observer:install",
    "torch.export._trace": "inspector.dynamo.exports:install_export",
    "torch._inductor.compile_fx": "inspector.dynamo.exports:install_aot",
    "pytensor": "inspector.pytensor.observer:install",
}
_newest: "Recording | None" = None


class Recording:
    """Everything the compilers did while they were recorded.

    You get one from `record`, `load`, `peek`, `profile` or `tune`. In a notebook it is shown as the
    dashboard, and `print(recording)` gives a short text report. Unless stated otherwise, its lists
    are in the order in which things happened.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._widgets: WidgetGroup | None = None

    @property
    def calls(self) -> Sequence[Call]:
        """The calls of compiled functions, with their outcomes and the causes of recompiles."""
        return self._journal.calls

    @property
    def compilations(self) -> list[Compilation]:
        """The graphs that were built or used, and the compiles that failed."""
        return list(self._journal.compilations)

    @property
    def breaks(self) -> list[Break]:
        """The graph breaks, one for each place in the code."""
        return list(self._journal.breaks)

    @property
    def caches(self) -> list[CacheTable]:
        """The cache table of each `torch.compile` frame, `jit` function and JAX function."""
        return cache_tables(self._journal)

    @property
    def findings(self) -> list[Finding]:
        """The problems worth acting on, with advice. The worst comes first."""
        return findings(self._journal)

    @property
    def profiles(self) -> list[Profile]:
        """The time and memory of each function that was profiled, slowest first."""
        return profiles(self._journal, with_limits=True)

    @property
    def tunings(self) -> list[Tuning]:
        """The result of the search for each function that was tuned."""
        return list(self._journal.tunings)

    @property
    def mutations(self) -> list[Mutation]:
        """The in-place writes in the compiled graphs, and what the compiler made of them."""
        return [mutation for each in self.compilations for mutation in each.mutations]

    @property
    def dispatches(self) -> list[Dispatch]:
        """The operations that were offered to `__torch_function__` handlers during tracing."""
        return [dispatch for each in self.compilations for dispatch in each.dispatches]

    @property
    def notes(self) -> list[str]:
        """Remarks on what could not be recorded, and why."""
        return self._journal.all_notes()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the recording as one compressed file, which `load` opens even without torch.

        Args:
            path: The file to write.

        Raises:
            InspectorError: If the file cannot be written.
        """
        from inspector.storage.files import save

        save(self._journal, path)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Saves the dashboard as one HTML file that works without a kernel or a network.

        Args:
            path: The file to write.

        Raises:
            InspectorError: If the file cannot be written, or exists and is not HTML.
        """
        from inspector.storage.files import require_same_kind, write
        from inspector.views.export import page

        require_same_kind(path, "an HTML file", b"<!doctype html", b"<!DOCTYPE html", b"<html")
        write(path, lambda: page(self._journal).encode(), "write")

    def to_trace(self, path: str | os.PathLike[str]) -> None:
        """Saves the calls and the compile phases as Chrome trace JSON, which Perfetto opens.

        Args:
            path: The file to write.

        Raises:
            InspectorError: If the file cannot be written, or exists and is not a trace.
        """
        from inspector.storage import chrome_trace
        from inspector.storage.files import require_same_kind, write

        require_same_kind(path, "a trace", b'{"traceEvents"')
        write(path, lambda: chrome_trace.to_json(self._journal), "write")

    def view(self, name: str) -> Any:
        """Returns one panel of the dashboard as a widget of its own.

        All widgets of a recording share the trait `selection`, so a click in one updates the
        others.

        Args:
            name: The panel, such as `"findings"`, `"calls"` or `"stages"`.

        Raises:
            InspectorError: If there is no such panel. The message lists the valid names.
        """
        return self._shown().view(name)

    def _shown(self) -> "WidgetGroup":
        from inspector.views.widget_group import WidgetGroup

        if self._widgets is None:
            self._widgets = WidgetGroup(self._journal, self._reference)
        return self._widgets

    @contextmanager
    def _filling(self) -> Iterator[Callable[[], None]]:
        """In a notebook, shows the tunings as they grow. It gives what to call after a change."""
        if "IPython" not in sys.modules:
            yield lambda: None
            return
        with self._shown().live(at_once=False):
            yield self._shown().refresh_live

    def _reference(self) -> str:
        from inspector.views.references import reference

        return reference(self, "recording", is_last=self is _newest)

    def _ipython_display_(self) -> None:
        self._shown().show()

    def __str__(self) -> str:
        from inspector.views.report import report

        return report(self._journal)

    def __repr__(self) -> str:
        return f"<Recording: {len(self.calls)} calls, {len(self.compilations)} compilations>"


@contextmanager
def record(
    *, fresh: bool = False, profile: bool = False, check: bool = False, passes: bool = False
) -> Iterator[Recording]:
    """Records every compiled torch, PyTensor and `jit` function that is called in a `with` block.

    Calls on any thread are recorded, but calls in forked child processes are not. Recordings may
    nest and overlap.

    Args:
        fresh: Start from cold caches, and restore the warm ones after the block.
        profile: Time the kernels in a sample of the calls.
        check: Compare a sample of the `torch.compile` calls with eager mode.
        passes: Keep what each inductor pass changed, and why kernels were not fused.

    Yields:
        The recording, which fills while the block runs.

    Examples:
        ```python
        with inspector.record() as rec:
            model(batch)
        print(rec)
        ```
    """
    global _newest
    with observed(fresh=fresh, profile=profile, check=check, passes=passes) as journal:
        _newest = Recording(journal)
        with _reading_history(journal), held_caches.kept(journal):
            yield _newest
        if reused := all_reused(journal):
            journal.note(reused)


@contextmanager
def observed(
    *, fresh: bool = False, profile: bool = False, check: bool = False, passes: bool = False
) -> Iterator[Journal]:
    """The same for our own tools, whose runs are no recording of the user's."""
    journal = Journal(passes=passes)
    with _cold(journal) if fresh else nullcontext():
        try:
            hub.start(journal, _install)
            with (
                _sampling(journal) if profile else nullcontext(),
                _watching(journal) if check else nullcontext(),
                _following_passes() if passes else nullcontext(),
            ):
                yield journal
        except BaseException as error:
            journal.raised = type(error).__name__
            note_missing_tool(journal, error)
            raise
        finally:
            hub.stop(journal)


def note_missing_tool(journal: Journal, error: BaseException) -> None:
    if isinstance(error, OSError):
        with hub.contained("Explaining an error"):
            if finding := toolchain.of_error("".join(traceback.format_exception(error))):
                journal.report(finding)


@contextmanager
def _cold(journal: Journal) -> Iterator[None]:
    def install() -> None:
        patches.enter_context(import_module("inspector.rerun.isolation").cold_caches())

    with Patches() as patches:
        patches.when_imported("torch._dynamo", install)
        try:
            yield
        finally:
            if any(each.backend == "jax" for each in journal.compilations):
                journal.note("JAX's caches cannot be set aside, so they were as warm as before.")


def _reading_history(journal: Journal) -> AbstractContextManager[None]:
    if "torch._dynamo" not in sys.modules:
        return nullcontext()  # Nothing has been compiled, so there is no earlier run.
    watching = import_module("inspector.dynamo.hidden_recompiles").watching
    return watching(journal)  # type: ignore[no-any-return]


@contextmanager
def _sampling(journal: Journal) -> Iterator[None]:
    samples = journal.samples = Samples()

    def install() -> None:
        with hub.contained("Timing kernels"):
            import_module("inspector.profiling.sampler").Sampler(samples).install(patches)

    try:
        with Patches() as patches:
            patches.when_imported("torch._inductor.output_code", install)
            yield
    finally:
        with hub.contained("Working out profiles"), hub.muted():
            journal.profiles = profiles(journal, with_limits=True)
            for finish in list(samples.finishers.values()):
                finish(journal)
            for name in unprofiled(journal, journal.profiles):
                journal.note(f"`{name}` has no profile: it needs a call that compiles nothing.")
        journal.samples = None


@contextmanager
def _watching(journal: Journal) -> Iterator[None]:
    def install() -> None:
        with hub.contained("Checking calls"):
            import_module("inspector.checking.watch").Watch(journal).install(patches)

    with Patches() as patches:
        patches.when_imported("torch._dynamo", install)
        yield


@contextmanager
def _following_passes() -> Iterator[None]:
    def install() -> None:
        patches.enter_context(import_module("inspector.dynamo.passes").watching())

    with Patches() as patches:
        patches.when_imported("torch._inductor.compile_fx", install)
        yield


def last() -> Recording:
    """Returns the most recent recording, even if it is still open.

    Raises:
        InspectorError: If nothing has been recorded yet.
    """
    if _newest is None:
        raise InspectorError("nothing is recorded yet; use %%inspect or inspector.record()")
    return _newest


def _install(patches: Patches) -> None:
    for compiler, observer in _OBSERVERS.items():

        def install(compiler: str = compiler, observer: str = observer) -> None:
            with hub.contained(f"Observing {compiler}"):
                resolve_name(observer)(patches)

        patches.when_imported(compiler, install)


def load(path: str | os.PathLike[str]) -> Recording:
    """Opens a saved recording or a `TORCH_TRACE` log.

    Args:
        path: A file from `Recording.save` or `inspector run`, a log, or a folder of either.

    Returns:
        The recording.

    Raises:
        InspectorError: If the path cannot be read as a recording or a log.
    """
    from inspector.storage.files import open_path

    return Recording(open_path(path))


def compare(
    a: Recording | str | os.PathLike[str], b: Recording | str | os.PathLike[str]
) -> Comparison:
    """Compares two runs, for example before and after a change or an upgrade.

    Args:
        a: The first run: a recording, or a path that `load` opens.
        b: The second run.

    Returns:
        How `b` differs from `a`.
    """
    from inspector.analysis import comparison

    first, second = (each if isinstance(each, Recording) else load(each) for each in (a, b))
    return comparison.compare(first._journal, second._journal)
