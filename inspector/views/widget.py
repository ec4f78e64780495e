"""The dashboard, or one panel of it, as a Jupyter widget."""

import json
import threading
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from inspector.errors import InspectorError
from inspector.views import assets
from inspector.views.markup import to_json
from inspector.views.requests import Request, RequestHandler

_SELECTION_KEYS = {
    "call": int,
    "compilation": str,
    "stage": str,
    "node": str,
    "file": str,
    "line": int,
    "step": int,
}


class Dashboard(anywidget.AnyWidget):
    """`selection` may hold `call`, `compilation`, `step`, `stage` and `node`, `file` and `line`."""

    _esm = assets.widget_script()
    _css = assets.styles()

    selection = traitlets.Dict().tag(sync=True)
    _panel = traitlets.Unicode().tag(sync=True)
    _overview = traitlets.Dict().tag(sync=True)
    #: Answers sent ahead, so that the first picture appears even if the kernel is busy.
    _opening = traitlets.Dict().tag(sync=True)
    #: The class of the static copy that this widget hides while it is shown.
    _replaces = traitlets.Unicode().tag(sync=True)
    #: That copy, once it has changed. A page that was reloaded no longer hears of updated outputs.
    _copy = traitlets.Dict().tag(sync=True)

    def __init__(
        self, handler: RequestHandler, show: Callable[["Dashboard"], None], **traits: object
    ) -> None:
        self._handler, self._show = handler, show
        self._layouts: dict[str, threading.Event] = {}
        super().__init__(**traits)
        self.on_msg(self._receive)

    @traitlets.validate("selection")
    def _checked(self, proposal: Any) -> dict[str, Any]:
        check_selection(proposal["value"], self._handler)
        return dict(proposal["value"])

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        if stop := self._layouts.get(message.get("stop", "")):
            stop.set()
        if message.get("resend"):
            self.send_state(["_overview", "_copy"])
        if "request" not in message:
            return
        ticket, request = message["ticket"], message["request"]
        if request[0] == "layout":
            # The kernel stays free to run cells, and to hear that the layout should stop.
            self._layouts[ticket] = threading.Event()
            threading.Thread(target=self._reply, args=(ticket, request), daemon=True).start()
        else:
            self._reply(ticket, request)

    def _reply(self, ticket: str, request: Request) -> None:
        try:
            reply = {"answer": self._handler.answer(request, self._layouts.get(ticket))}
        except InspectorError as error:
            reply = {"error": str(error)}
        except Exception as error:
            reply = {"error": f"This could not be shown: {type(error).__name__}: {error}"}
        finally:
            self._layouts.pop(ticket, None)
        self.send(sendable(reply | {"ticket": ticket}))

    def _ipython_display_(self, **_: object) -> None:
        self._show(self)

    def __repr__(self) -> str:
        return f"<{self._panel} view of a recording>"


def sendable(data: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(to_json(data)))


def check_selection(selection: dict[str, Any], handler: RequestHandler) -> None:
    journal = handler.journal
    for key, value in selection.items():
        if key not in _SELECTION_KEYS:
            raise InspectorError(
                f"a selection has no {key!r}; it takes {', '.join(_SELECTION_KEYS)}"
            )
        if value is not None and not isinstance(value, _SELECTION_KEYS[key]):
            wanted = _SELECTION_KEYS[key].__name__
            raise InspectorError(f"a selection's {key!r} must be {wanted}, not {value!r}")
    given = {key for key, value in selection.items() if value is not None}
    if "call" in given and not 0 <= selection["call"] < len(journal.calls):
        raise InspectorError(
            f"there is no call {selection['call']}: {len(journal.calls)} were made"
        )
    if ("node" in given and "stage" not in given) or ("line" in given) != ("file" in given):
        raise InspectorError("in a selection, 'node' goes with 'stage', and 'file' with 'line'")
    if not given & {"compilation", "stage", "step"}:
        return
    name = handler.selected(selection)
    compilation = journal.compilation(name)
    if compilation is None:
        known = ", ".join(each.id for each in journal.compilations[:20]) or "none"
        raise InspectorError(f"there is no compilation {name!r}; ids: {known}")
    if "stage" in given and selection["stage"] not in compilation.stages:
        known = ", ".join(compilation.stages) or "none"
        raise InspectorError(f"there is no stage {selection['stage']!r}; stages: {known}")
    if "step" in given:
        handler.linked(compilation.id).steps.parts(selection["step"])
    if "node" in given:
        compilation.related(selection["stage"], selection["node"])
