"""Finds the node, the pass and the way around it, for a call that departs at some stage."""

import copy
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from time import perf_counter
from typing import Any

from inspector.analysis.remedies.base import listed
from inspector.checking import bisection, repro
from inspector.checking.cuts import Cut, Cutter, GraphCall
from inspector.checking.intermediates import Intermediates, Place
from inspector.checking.reference import Reference
from inspector.checking.subject import Build
from inspector.checking.workarounds import Search
from inspector.dynamo import probe
from inspector.errors import InspectorError
from inspector.model import Check, Compilation, Location, Node, NodeKind
from inspector.observe import hub
from inspector.observe.upstream import MissingUpstream
from inspector.observe.values import error_text
from inspector.ops import writes
from inspector.rerun import lockstep
from inspector.torch_trace.parsers.toolchain import missing_tool

#: Each of the searches that compile again and again stops after so long.
_SEARCH_SECONDS = 120
_MOST_LINES = 4
_BACKENDS = {"aten": "aot_eager", "inductor": "inductor"}
_DRAWS = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "rrelu")


class Blame:
    def __init__(
        self, reference: Reference, stage: str, graphs: list[Compilation], result: Check
    ) -> None:
        """`graphs` are those that the stage compiled. The methods add to `result`."""
        self._reference, self._subject = reference, reference.subject
        self._stage, self._graphs, self._result = stage, graphs, result
        self._cut: Cut | None = None
        #: The lines that have a part in the fault, the likeliest first.
        self._lines: list[Location] = []
        # Ranks would have to agree at every step of a search, or wait for its end.
        self._can_search = not lockstep.holds_up_others()

    def for_error(self) -> None:
        """The stage raised."""
        self._mark(self._undeclared_op(), "")
        if self._stage == "inductor" and not missing_tool(self._result.message):
            self._bisect()

    def for_departure(self, aspect: str) -> None:
        """`aspect` is that of `Compared`."""
        is_first = self._stage == self._subject.first
        if not is_first and (place := self._undeclared_op()):
            self._mark(place, "The first wrong node is")
            return
        place, is_sure = None, False
        if aspect == "value":
            with suppress(Exception):  # The stage is known, whether or not the node can be.
                values = Intermediates(self._reference, self._stage, self._graphs)
                place = values.first_unknown() if is_first else values.first_wrong()
                is_sure = place is not None and place not in values.writing
                self._result.nodes = [] if is_first else list(values.accuracies(place))
        if not is_first and self._can_search:
            with suppress(Exception):
                self._cut_down(aspect, at_once=not is_sure)
        if self._result.graph is None:
            self._mark(place, "The first wrong node is")
        if self._stage == "inductor":
            self._bisect()
        if is_first and not self._reference.is_repeatable():
            self._result.notes.append(
                "Eager itself gives a different result each time it is called."
            )
        elif self._can_search:
            search = Search(self._reference, self._stage, perf_counter() + _SEARCH_SECONDS)
            lines = list(dict.fromkeys(self._lines))
            try:
                found = search.narrowest(aspect, lines)
                self._result.workaround, self._result.workaround_cost = found
            except Exception as error:  # The verdict stands without one.
                told = error_text(error, lines=1)
                self._result.notes.append(f"The search for a workaround failed: {told}")

    def for_improvement(self) -> None:
        """The two sides differ, and eager is the one that is off."""
        with suppress(Exception):
            values = Intermediates(self._reference, self._stage, self._graphs)
            place = values.first_improved()
            self._mark(place, "Eager runs out of precision at")
            self._result.nodes = list(values.accuracies(place))

    def for_stale_entry(self) -> None:
        """A fresh compile is right, and the user's own entry is not."""
        result = self._result
        result.workaround = "torch.compiler.reset()  # After the change."
        with (
            suppress(Exception),
            Build(self._subject, self._subject.backend, as_users=True) as build,
        ):
            if self._reference.draws_as_cached and self._reference.compare_build(build).how:
                result.message += " The wrong graph comes from inductor's disk cache."
                result.workaround = "torch._inductor.config.fx_graph_cache = False  # At the start."
                return
        result.message += " Something changed that is not guarded, such as a hook added later."
        with suppress(Exception):
            cached = probe.peek(self._subject.fn).compilations
            olds = [list(map(_outline, _operations(each))) for each in cached]
            for number, fresh in enumerate(self._graphs):
                nodes = _operations(fresh)
                matchers = [SequenceMatcher(None, old, list(map(_outline, nodes))) for old in olds]
                edits = max(matchers, key=SequenceMatcher.ratio).get_opcodes()
                if at := [start for tag, _, _, start, _ in edits if tag != "equal"]:
                    name = nodes[min(at[0], len(nodes) - 1)].name
                    self._mark((number, name), "The two graphs first differ at")
                    break

    def _cut_down(self, aspect: str, at_once: bool) -> None:
        """Unless it is needed `at_once` for the line, the cut waits until a repro is asked for."""

        def cutter() -> Cutter:
            return Cutter(self._reference, self._stage, aspect, perf_counter() + _SEARCH_SECONDS)

        calls: list[GraphCall] = cutter().graph_calls()

        def script(inputs: Path | None) -> str:
            with hub.muted():
                self._cut = self._cut or cutter().smallest(calls)
            if self._cut is None:
                raise InspectorError(
                    "There is no repro: none of its graphs gives a wrong result by itself."
                )
            return repro.script(self._cut, self._subject.name, _BACKENDS[self._stage], inputs)

        self._result._repro = script if self._stage in _BACKENDS else None
        if at_once:
            self._cut = cutter().smallest(calls)
            if self._cut and self._cut.is_minimal:
                self._tell_of(self._cut, aspect)

    def _tell_of(self, cut: Cut, aspect: str) -> None:
        number, stage = cut.whole.number, self._graphs[cut.whole.number].stages[self._subject.first]
        tracked = [n for n in cut.nodes if any(t.requires_grad for t in _tensors_of(n))]
        if aspect == "gradient" and tracked:
            self._mark((number, tracked[-1].name), "It is wrong in the backward pass of")
        else:
            self._mark((number, cut.nodes[-1].name), "It goes wrong with")
        self._lines += filter(None, (stage.node(each.name).location for each in cut.nodes))
        if 0 < len(others := list(dict.fromkeys(self._lines))[1:]) <= _MOST_LINES:
            quoted = listed([f"`{each.code}` ({each})" for each in others])
            self._result.message += f" That happens only together with {quoted}."
        for node in cut.nodes if aspect == "gradient" and len(cut.nodes) > 1 else ():
            shown = stage.node(node.name)
            for write in writes.writes(node):
                if name := _name_of(stage.node(write.target.name)):
                    self._result.message += (
                        f" The call writes `{name}`, and the backward pass uses the new value."
                    )
            if any(word in shown.op for word in _DRAWS):
                self._result.message += f" Backward needs the random draw at {shown.location}."

    def _bisect(self) -> None:
        def is_right() -> bool:
            with suppress(Exception), Build(self._subject, self._subject.backend) as build:
                return not self._reference.compare_build(build).how
            return False

        if not self._can_search:
            return
        result = self._result
        try:
            result.culprit = bisection.culprit(is_right)
        except MissingUpstream as error:
            result.notes.append(f"Inductor's passes were not bisected: {error}.")
        if result.culprit:
            result.message += f" The result is correct without {result.culprit}."

    def _undeclared_op(self) -> Place | None:
        """The first operator that did more in eager mode than its schema declares."""
        names = {str(each.op) for each in self._reference.eager.undeclared}
        names |= {name.rpartition(".")[0] for name in names}
        for number, compilation in enumerate(self._graphs):
            for node in _operations(compilation):
                if node.op in names:
                    return number, node.name
        return None

    def _mark(self, place: Place | None, lead: str) -> None:
        """Marks the last counterpart of a node in the stage; the node itself if it has none."""
        result, first = self._result, self._subject.first
        if place is None or place[0] >= len(self._graphs):
            stages = self._graphs[-1].stages if self._graphs else {}
            result.graph = stages.get(self._stage) or stages.get(first)
            return
        compilation, name = self._graphs[place[0]], place[1]
        related = compilation.related(first, name).get(self._stage, [])
        ops = [node for node in related if node.kind == NodeKind.OP and node.location]
        result.graph = copy.deepcopy(compilation.stages[self._stage if ops else first])
        node = result.node = result.graph.node(ops[-1].name if ops else name)
        node.mark, node.note = "failed", "The compiled call first differs from eager here."
        where = f", from {node.location}" if node.location else ""
        result.message += f" {lead or 'It raises with'} `{node.op}`{where}."
        self._lines += [node.location] if node.location else []


def _operations(compilation: Compilation) -> list[Node]:
    stage = compilation.stages.get("dynamo") or compilation.stages.get("traced")
    return [each for each in stage.nodes if each.kind == NodeKind.OP] if stage else []


def _outline(node: Node) -> tuple[str, str]:
    return node.op, node.arguments


def _name_of(node: Node) -> str:
    return node.label if node.kind == NodeKind.INPUT else ""


def _tensors_of(node: Any) -> list[Any]:
    return writes.tensors_in(writes.value_of(node))
