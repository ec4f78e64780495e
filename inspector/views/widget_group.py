"""The widgets of one recording: their shared selection, and keeping them up to date."""

import contextvars
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display

from inspector.errors import InspectorError
from inspector.model import Journal
from inspector.observe import hub
from inspector.views import assets, wording
from inspector.views.graph.layout import LayoutError
from inspector.views.graph.static_image import static_image
from inspector.views.markup import Child, el, encodable
from inspector.views.panels.base import tabs
from inspector.views.report import report
from inspector.views.requests import RequestHandler, stage_expression
from inspector.views.widget import Dashboard, check_selection, sendable

VIEWS = ("summary", "findings", "calls", "stages", *(t.name for t in tabs() if not t.with_stages))
WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
#: Seconds between live updates, at the least.
TICK = 0.4
#: Seconds that a cell runs before it gets a live view.
LONG_CELL = 2.0
_SNAPSHOT_EVERY = 5.0
# An update may take at most this share of the time of the program that is being watched.
_MOST_LOAD = 0.05


class WidgetGroup:
    def __init__(self, journal: Journal, handler: RequestHandler | None = None) -> None:
        self._journal = journal
        self._handler = handler or RequestHandler(journal, self._expression)
        self._widgets: list[Dashboard] = []
        self._selection: dict[str, Any] = {}
        self._overview: dict[str, Any] = {}
        self._name = f"snapshot-{uuid.uuid4().hex[:12]}"
        #: The static copies that were shown while the recording was open.
        self._snapshots: list[DisplayHandle] = []
        self._snapshot_of: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._ticking = False

    def view(self, name: str) -> Dashboard:
        if name not in VIEWS:
            raise InspectorError(f"there is no view {name!r}; there are: {', '.join(VIEWS)}")
        return self.widget(name)

    def widget(self, panel: str = "dashboard") -> Dashboard:
        with self._lock:
            self.refresh()
            try:
                check_selection(self._selection, self._journal)
            except InspectorError:
                self._share({"new": {}})  # Its compilation has been let go since.
            widget = Dashboard(
                self._handler,
                selection=self._selection,
                _panel=panel,
                _overview=self._overview,
                _opening=self._opening() if panel in ("dashboard", "stages") else {},
                _replaces=self._name if panel == "dashboard" else "",
            )
            widget.observe(self._share, "selection")
            self._widgets.append(widget)
            self.watch()
            return widget

    def watch(self) -> None:
        """Keeps the widgets up to date for as long as the journal is live."""
        with self._lock:
            if self._journal.live and not self._ticking and _in_kernel():
                self._ticking = True
                threading.Thread(target=self._tick, daemon=True).start()

    def show(self) -> None:
        """Two outputs: a static copy that outlives the kernel, and the widget that hides it."""
        formatter = getattr(get_ipython(), "display_formatter", None)
        if formatter is None or "text/html" not in formatter.active_types:
            print(report(self._journal))
            return
        with _contained(self._journal):
            widget = self.widget()
            handle = display(self._snapshot(), raw=True, display_id=self._journal.live or None)
            if handle is not None:
                self._snapshots.append(handle)
            _display(widget)

    @contextmanager
    def live(self, at_once: bool) -> Iterator[None]:
        """Shows the calls as they happen: from now on, or only while the block runs long."""
        if at_once:
            self.show()
            try:
                yield
            finally:
                with _contained(self._journal):
                    self.refresh()
                    self._refresh_snapshots()
            return
        shown: list[tuple[Dashboard, DisplayHandle]] = []

        def appear() -> None:
            with _contained(self._journal):
                widget = self.widget("live")
                shown.append((widget, _display(widget, display_id=True)))

        # The copied context tells the kernel which cell the output belongs to.
        timer = threading.Timer(LONG_CELL, contextvars.copy_context().run, [appear])
        timer.daemon = True
        if _in_kernel():
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()
            for widget, handle in shown:
                handle.update({}, raw=True)
                widget.close()

    def refresh(self) -> None:
        with self._lock:
            self._overview = sendable(self._handler.overview())
            self._widgets = [widget for widget in self._widgets if widget.comm is not None]
            for widget in self._widgets:
                widget._overview = self._overview

    def _share(self, change: Any) -> None:
        if change["new"] != self._selection:
            self._selection = change["new"]
            for widget in list(self._widgets):
                widget.selection = self._selection

    def _tick(self) -> None:
        snapshot_at = time.monotonic()
        pause, seen = TICK, None
        with _contained(self._journal):
            while True:
                time.sleep(pause)
                with self._lock:
                    is_last = not (self._journal.live and self._widgets)
                    self._ticking = not is_last
                    began = time.thread_time()
                    if (now := self._fingerprint()) != seen or self._journal.compiling:
                        seen = now
                        self.refresh()
                    pause = max(TICK, min((time.thread_time() - began) / _MOST_LOAD, 10))
                is_due = time.monotonic() - snapshot_at > _SNAPSHOT_EVERY
                if is_last or (is_due and not self._journal.compiling):
                    self._refresh_snapshots()
                    snapshot_at = time.monotonic()
                if is_last:
                    return

    def _fingerprint(self) -> object:
        """Cheap to read, and different whenever the overview may be."""
        journal = self._journal
        lists = (journal.calls, journal.breaks, journal.notes, journal.reported, journal.compiling)
        return journal.live, *map(len, lists), [each.seconds for each in journal.compilations]

    def _refresh_snapshots(self) -> None:
        if self._snapshots and self._snapshot_of != self._overview:
            bundle = self._snapshot()
            for handle in self._snapshots:
                handle.update(bundle, raw=True)

    def _opening(self) -> dict[str, Any]:
        answers = []
        for request in self._handler.opening_requests(self._overview["default"]):
            with suppress(LayoutError):
                answers.append([request, self._handler.answer(request)])
        return sendable({"revision": self._overview["revision"], "answers": answers})

    def _snapshot(self) -> dict[str, str]:
        self._snapshot_of = overview = self._overview
        parts: list[Child] = [
            el(".section.summary", *overview["summary"]),
            el(".section.findings", *overview["findings"]),
            el(".section.lanes", *overview["lanes"]),
        ]
        compilation = self._journal.compilation(overview["default"]["compilation"])
        drawable = [s for s in compilation.stages.values() if s.nodes] if compilation else []
        if compilation and drawable:
            stage = next((s for s in drawable if s.name in ("rewritten", "aten")), drawable[0])
            caption = f"{compilation.function}, compilation {compilation.id}, stage {stage.name}"
            parts.append(el(".section", el("p.dim", caption), el(".figure", static_image(stage))))
            parts.append(el(".section.dim", "A static copy. Run the cell to explore it."))
        return {
            "text/html": assets.static_html(*parts, name=f"snapshot.{self._name}"),
            "text/plain": encodable(wording.totals(self._journal)),
        }

    def _expression(self, index: int, stage: str) -> str:
        shell = get_ipython()
        names = [
            name
            for name, value in list(shell.user_ns.items() if shell else ())
            if type(value).__module__ == "inspector.recording"
            and getattr(value, "_journal", None) is self._journal
            and not name.startswith("_")
        ]
        return stage_expression(index, stage, *names[:1])


def widget_bundle(widget: Dashboard) -> dict[str, Any]:
    return {WIDGET_MIME: {"model_id": widget.model_id, "version_major": 2, "version_minor": 1}}


def _display(widget: Dashboard, **options: Any) -> Any:
    """Colab needs the widget's metadata, and adds it by itself only on the kernel's thread."""
    _, metadata = widget._repr_mimebundle_() or ({}, {})
    return display(widget_bundle(widget), raw=True, metadata=metadata, **options)


def _in_kernel() -> bool:
    return hasattr(get_ipython(), "kernel")


@contextmanager
def _contained(journal: Journal) -> Iterator[None]:
    """A fault in drawing must not become the error of the user's cell."""
    try:
        yield
    except Exception as error:
        if hub.strict:
            raise
        text = f"The dashboard could not be drawn: {error!r}\n{wording.totals(journal)}"
        warnings.warn(text, stacklevel=1)
