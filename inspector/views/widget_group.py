"""The widgets of one recording: their shared selection, and keeping them up to date."""

import contextvars
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display

from inspector.errors import InspectorError
from inspector.model import Journal
from inspector.observe import hub
from inspector.views import static_copy, wording
from inspector.views.graph.layout import LayoutError
from inspector.views.panels.base import tabs
from inspector.views.references import after_each_cell
from inspector.views.report import report
from inspector.views.requests import RequestHandler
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
    def __init__(
        self,
        journal: Journal,
        reference: Callable[[], str] = str,
        steps: Callable[[int, str], str] = ".compilations[{}].stages[{!r}]".format,
    ) -> None:
        """`reference` gives the code for what is shown, and `steps` the way on to a stage."""
        self._journal = journal
        self._handler = RequestHandler(journal, self._expression)
        self._reference, self._steps = reference, steps
        #: The reference that the browser was last given.
        self._given: str | None = None
        self._widgets: list[Dashboard] = []
        self._selection: dict[str, Any] = {}
        self._overview: dict[str, Any] = {}
        #: The outputs that hold each widget's static copy, and what those copies were made from.
        self._copies: dict[Dashboard, list[DisplayHandle]] = {}
        self._copied: object = None
        #: The fingerprint at the end of the last cell.
        self._caught_up: object = None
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
                check_selection(self._selection, self._handler)
            except InspectorError:
                self._share({"new": {}})  # Its compilation has been let go since.
            widget = Dashboard(
                self._handler,
                self.show,
                selection=self._selection,
                _panel=panel,
                _overview=self._overview,
                _opening=self._opening() if panel in ("dashboard", "stages") else {},
                _replaces=f"snapshot-{uuid.uuid4().hex[:12]}",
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

    def show(self, widget: Dashboard | None = None, within: Any = None) -> None:
        """Two outputs: a static copy that outlives the kernel, and the widget that hides it.

        `within` is a box that holds the widget, and is displayed in its place.
        """
        formatter = getattr(get_ipython(), "display_formatter", None)
        if formatter is None or "text/html" not in formatter.active_types:
            print(report(self._journal) if widget is None else repr(within or widget))
            return
        with _contained(self._journal):
            widget = widget or self.widget()
            handle = display(self._copy(widget), raw=True, display_id=True)
            self._copies.setdefault(widget, []).append(handle)
            self._copied = self._copy_source() if len(self._copies) == 1 else self._copied
            _display(widget, within)

    @contextmanager
    def live(self, at_once: bool) -> Iterator[None]:
        """Shows the calls as they happen: from now on, or only while the block runs long."""
        if at_once:
            self.show()
            after_each_cell(self._catch_up)
            try:
                yield
            finally:
                with _contained(self._journal):
                    self.refresh()
                    self.refresh_copies()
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

    def refresh_live(self) -> None:
        """For a change that no observer makes. It costs nothing while nothing is shown."""
        if self._widgets:
            with _contained(self._journal):
                self.refresh()

    def _catch_up(self) -> None:
        """A notebook may be saved as soon as a cell ends, before the next tick."""
        if self._journal.live and self._caught_up != (now := self._fingerprint()):
            self._caught_up = now
            with _contained(self._journal), self._lock:
                self.refresh()
                self.refresh_copies()

    def _share(self, change: Any) -> None:
        if change["new"] != self._selection:
            self._selection = change["new"]
            for widget in list(self._widgets):
                widget.selection = self._selection
            with _contained(self._journal):
                self.refresh_copies()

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
                    with self._lock:
                        self.refresh_copies()
                    snapshot_at = time.monotonic()
                if is_last:
                    return

    def _fingerprint(self) -> object:
        """Cheap to read, and different whenever the overview may be."""
        journal = self._journal
        lists: tuple[Sized, ...] = (
            journal.calls,
            journal.breaks,
            journal.notes,
            journal.reported,
            journal.compiling,
        )
        lists += (journal.profiles, *(each.calls for each in journal.watched))
        return journal.live, *map(len, lists), [each.seconds for each in journal.compilations]

    def _copy_source(self) -> object:
        selected = self._handler.selected(self._selection)
        return self._overview, selected, self._selection.get("stage")

    def refresh_copies(self) -> None:
        if self._copies and self._copied != (source := self._copy_source()):
            self._copied = source
            for widget, handles in list(self._copies.items()):
                widget._copy = bundle = self._copy(widget)
                for handle in filter(None, handles):
                    handle.update(bundle, raw=True)

    def _copy(self, widget: Dashboard) -> dict[str, str]:
        selection = self._selection | {"compilation": self._handler.selected(self._selection)}
        panel, name = widget._panel, widget._replaces
        return static_copy.bundle(self._handler, self._overview, panel, selection, name)

    def _opening(self) -> dict[str, Any]:
        answers = []
        for request in self._handler.opening_requests(self._overview["default"]):
            with suppress(LayoutError):
                answers.append([request, self._handler.answer(request)])
        return sendable({"revision": self._overview["revision"], "answers": answers})

    def _expression(self, index: int, stage: str) -> str:
        if self._given is None:
            after_each_cell(self._check_reference)
        self._given = self._reference()
        return self._given and self._given + self._steps(index, stage)

    def _check_reference(self) -> None:
        """A cell may have bound the name to something else, or made a newer recording."""
        if self._given != (now := self._reference()):
            self._given = now
            self._handler.revise()
            self.refresh()


def widget_bundle(widget: Any) -> dict[str, Any]:
    return {WIDGET_MIME: {"model_id": widget.model_id, "version_major": 2, "version_minor": 1}}


def _display(widget: Dashboard, within: Any = None, **options: Any) -> Any:
    """Colab needs the widget's metadata, and adds it by itself only on the kernel's thread."""
    _, metadata = widget._repr_mimebundle_() or ({}, {})
    return display(widget_bundle(within or widget), raw=True, metadata=metadata, **options)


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
