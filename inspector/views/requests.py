"""Answers the browser's questions about a recording, with plain JSON data.

A request is a list: its kind, then its arguments. The widget sends requests as they are needed;
the HTML file holds the answers to all of them.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from inspector.analysis.findings import findings
from inspector.analysis.profiles import profiles
from inspector.errors import InspectorError
from inspector.model import Compilation, Journal, Profile
from inspector.views import overview, wording
from inspector.views.findings import findings_list
from inspector.views.graph.layout import lay_out
from inspector.views.graph.linked import SOURCE, Line, Linked, lines_of
from inspector.views.lanes import lanes
from inspector.views.markup import el, message
from inspector.views.panels import diff as diff_panel
from inspector.views.panels import triton as triton_panel
from inspector.views.panels import tune as tune_panel
from inspector.views.panels.base import DROPPED, TABS, tabs

Request = list[Any]

_MOST_OPEN = 6
_MOST_SEARCHED = 12
# Every graph of a PyTensor function has these stages whole.
_BEFORE_SPLITTING = ("pytensor", "rewritten", "funcified")


class RequestHandler:
    def __init__(
        self, journal: Journal, expression: Callable[[int, str], str] | None = None
    ) -> None:
        """`expression` gives the code that fetches a stage, from a compilation's index."""
        self.journal = journal
        self._expression = expression or (lambda index, stage: "")
        self._linked: OrderedDict[str, Linked] = OrderedDict()
        self._lock = threading.RLock()
        self._state: object = None
        self._revision = 0
        self._default: str | None = None
        #: The profiles of an open recording, and the state that they were worked out in.
        self._timed: tuple[object, list[Profile]] = None, []

    def overview(self) -> dict[str, Any]:
        """All that is shown before any question is asked. Its size does not grow with calls."""
        journal = self.journal
        compilations = list(journal.compilations)
        found = findings(journal)
        first_calls = overview.built_by(journal)
        ids = [each.id for each in compilations if not each.dropped]
        worst = [each.compilation for each in found if each.compilation in ids]
        newest = [each.id for each in compilations if each.causes and not each.dropped][-1:]
        if all(each.is_native for each in compilations):
            # A sampler builds small helpers before the function that matters.
            seconds = {each.id: each.seconds for each in compilations}
            ids.sort(key=lambda name: -seconds[name])
        shown = self._default = next(iter(worst or newest or ids), None)
        all_lanes = lanes(journal)
        first_call = first_calls.get(shown) if shown else 0 if all_lanes else None
        return {
            "revision": self._revise(compilations),
            "summary": overview.summary(journal),
            "findings": findings_list(found, journal),
            "lanes": overview.lane_rows(all_lanes, journal),
            # A busy kernel answers no request, so the live view is sent what a search has so far.
            "tunings": tune_panel.under_way(journal),
            "entries": [
                {
                    "id": each.id,
                    "function": wording.lane_name(each.function, each.rank),
                    "previous": each.previous,
                    "call": first_calls.get(each.id),
                }
                for each in compilations
            ],
            "tabs": [{**vars(tab), "count": None} for tab in tabs()],
            "counts": {tab.name: tab.count(journal) for tab in tabs("recording") if tab.count},
            "default": {"call": first_call, "compilation": shown},
        }

    def selected(self, selection: dict[str, Any]) -> str | None:
        """The id of the compilation that a selection shows."""
        name, index = selection.get("compilation"), selection.get("call")
        if name is not None or index is None:
            return self._default if name is None else name
        return overview.featured(self.journal.calls[index], index, overview.built_by(self.journal))

    def _revise(self, compilations: list[Compilation]) -> int:
        """A number that changes when earlier answers may no longer hold."""
        with self._lock:
            stale = [
                name
                for name, linked in self._linked.items()
                if (each := self.journal.compilation(name)) is None
                or each._built is None
                or each._built[0].stages is not linked.stages
            ]
            for name in stale:
                del self._linked[name]
            state: tuple[object, ...] = (
                [(each.id, each.seconds) for each in compilations],
                list(self.journal.breaks),
            )
            # While kernels are timed, the profile changes with the calls.
            timed = len(self.journal.calls).bit_length() if self.journal.samples else -1
            state = *state, timed, list(map(id, self.journal.profiles))
            state += tuple((len(each.calls), each.verdict) for each in self.journal.watched)
            state += tuple(map(repr, self.journal.tunings))
            if stale or state != self._state:
                self._state = state
                self._revision += 1
            return self._revision

    def answer(self, request: Request, stop: threading.Event | None = None) -> Any:
        match request:
            case ["call", int(index)]:
                return self._call(index)
            case ["compilation", name]:
                return self._contents(name)
            case ["panel", name, panel]:
                tab = next(each for each in TABS if each.name == panel)
                subject = self.journal if name is None else self.compilation(name)
                return TABS[tab](subject, *[self.journal] * tab.with_journal)
            case ["diff", name, before, stage]:
                return diff_panel.diff(self.compilation(before), self.compilation(name), stage)
            case ["graph", name, stage, group]:
                return self.linked(name).graph(stage, group)
            case ["steps", name]:
                return self.linked(name).steps.outline()
            case ["step", name, int(number), int(part)]:
                return self.linked(name).steps.step(number, part)
            case ["layout", key, name, int(number), int(part)]:
                linked = self.linked(name)
                if key not in linked.dots:
                    linked.steps.step(number, part)
                return lay_out(linked.dots[key], stop)
            case ["layout", key, name, stage, group]:
                linked = self.linked(name)
                known = key if key in linked.dots else linked.graph(stage, group)["layout"]
                return lay_out(linked.dots[known], stop)
            case ["text", name, "source", file, int(page)]:
                shown = self.linked(name).listing(SOURCE, file).page(page)
                others = {str(n): "" for each, n in self.lines_elsewhere(name) if each == file}
                return shown | {"targets": others | shown["targets"]}
            case ["text", name, stage, file, int(page)]:
                return self.linked(name).listing(stage, file).page(page)
            case ["node", name, stage, node] if stage in _BEFORE_SPLITTING:
                return self._across_graphs(name, lambda linked: linked.node(stage, node))
            case ["node", name, stage, node]:
                return self.linked(name).node(stage, node)
            case ["line", name, file, int(line)]:
                return self._across_graphs(name, lambda linked: linked.line(file, line))
            case ["search", name, stage, query]:
                return self.linked(name).search(stage, query)
            case ["triton", name, *question]:
                return triton_panel.answer(self.compilation(name), question)
            case ["index", name, stage]:
                return self.linked(name).index(stage)
        raise InspectorError(f"the dashboard has no answer to {request!r}")

    def _across_graphs(self, name: str, find: Callable[[Linked], dict[str, Any]]) -> dict[str, Any]:
        """Names another graph of the same call, if that is the one that computes what was found."""
        found, own = find(self.linked(name)), self.compilation(name)
        is_break = own.ends_at and (own.ends_at.file, own.ends_at.line) in found["lines"]
        if "dynamo" in found["marks"] or (is_break and not own.generated):
            return found
        for other in self._neighbours(own):
            with suppress(KeyError):
                if "dynamo" in find(self.linked(other.id))["marks"]:
                    return found | {"elsewhere": other.id}
        return found

    def _neighbours(self, own: Compilation) -> list[Compilation]:
        """The other graphs of the same call, as far as they are searched."""
        calls = (run.call for run in list(self.journal.calls.runs))
        together = next((c.compilations for c in calls if own in c.compilations), None)
        peeked = self.journal.compilations if self.journal.origin == "peek" else []
        graphs = list(together or peeked)
        first = max(graphs.index(own) - _MOST_SEARCHED // 2, 0) if graphs else 0
        near = graphs[first : first + _MOST_SEARCHED]
        return [each for each in near if each is not own and each.generated == own.generated]

    def lines_elsewhere(self, name: str) -> list[Line]:
        """The source lines that lead into another graph of the same call."""
        stages = (each.stages.get("dynamo") for each in self._neighbours(self.compilation(name)))
        nodes = (node for stage in stages if stage for node in stage.nodes)
        return list(dict.fromkeys(line for node in nodes for line in lines_of(node)))

    def _profiles(self) -> list[Profile]:
        """Those of an open recording are worked out again only as often as its tabs are."""
        if self.journal.samples is None:
            return self.journal.profiles
        if self._timed[0] is not self._state:
            self._timed = self._state, profiles(self.journal)
        return self._timed[1]

    def revise(self) -> None:
        """Has the browser forget its answers."""
        self._revision += 1

    def compilation(self, name: str) -> Compilation:
        found = self.journal.compilation(name)
        if found is None:
            raise InspectorError(f"the recording has no compilation {name!r}")
        return found

    def linked(self, name: str) -> Linked:
        compilation = self.compilation(name)
        stages = compilation.stages
        with self._lock:
            known = self._linked.get(name)
            timed = self._profiles()
            is_stale = known and (known.stages is not stages or known.breaks != self.journal.breaks)
            if known is None or is_stale or known.profiles != timed:
                self._revision += bool(is_stale)
                index = self.journal.compilations.index(compilation)
                known = Linked(
                    self.journal, compilation, timed, lambda s: self._expression(index, s)
                )
                self._linked[name] = known
            self._linked.move_to_end(name)
            if len(self._linked) > _MOST_OPEN:
                self._linked.popitem(last=False)
            return known

    def _call(self, index: int) -> dict[str, Any]:
        call = self.journal.calls[index]
        _, segment = max(
            (
                (run.first, segment)
                for lane in lanes(self.journal)
                for segment in lane.segments
                for run in segment.runs
                if run.first <= index and replace(run.call, seconds=call.seconds) == call
            ),
            key=lambda pair: pair[0],
        )
        return {
            "segment": segment.first,
            "compilation": overview.featured(call, index, overview.built_by(self.journal)),
            "body": overview.call_details(call, index, segment),
        }

    def _contents(self, name: str) -> dict[str, Any]:
        compilation = self.compilation(name)
        notices = [el("pre.pre.failure", compilation.error)] if compilation.error else []
        notices += map(message, compilation._build()[0].notes)
        if not compilation.stages:
            unseen = "No graph was seen for this compilation."
            notices.append(message(DROPPED if compilation.dropped else unseen))
        return self.linked(name).contents() | {
            "notices": notices,
            "causes": overview.causes_table(compilation.causes, [compilation]),
            "counts": {
                t.name: t.count(compilation) for t in tabs() if t.count and t.scope != "recording"
            },
        }

    def opening_requests(self, shown: dict[str, Any]) -> Iterator[Request]:
        """What a new dashboard asks first, given the overview's default selection."""
        if shown["call"] is not None:
            yield ["call", shown["call"]]
        if (name := shown["compilation"]) is None:
            return
        yield ["compilation", name]
        linked = self.linked(name)
        contents = linked.contents()
        stages = {stage["name"]: stage for stage in contents["stages"]}
        for pane in contents["panes"]:
            shows = contents["files"][0] if pane == SOURCE else stages[pane]
            if pane == SOURCE or shows["textual"]:
                file = shows["name"] if pane == SOURCE else ""
                yield ["text", name, pane, file, (shows["start"] - 1) // contents["page"]]
            else:
                yield ["graph", name, pane, ""]
                yield ["layout", linked.graph(pane, "")["layout"], name, pane, ""]
