"""The graph as it was written, and the rewrites that led from it to the one that is linked."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from pytensor.graph.basic import Constant, clone_get_equiv
from pytensor.graph.features import Feature
from pytensor.graph.rewriting.basic import GraphRewriter, SequentialNodeRewriter

from inspector.model import Location, Node, Rewrite
from inspector.observe import hub
from inspector.pytensor import composites, fused_parts, graphs
from inspector.pytensor.differences import Differences
from inspector.pytensor.graph_to_stage import ApplyNode, GraphStage
from inspector.pytensor.graphs import Apply, Graph, Variable

# Kept beside the graphs, so that a pickled function carries nothing of ours.
_histories: WeakKeyDictionary[Any, "History"] = WeakKeyDictionary()


class History(Feature):  # type: ignore[misc]
    """Follows a FunctionGraph through its rewrites. It must not refer to the graph itself."""

    def __init__(self, fgraph: Any) -> None:
        graph = Graph.of(fgraph)
        self.graph_stage = GraphStage("pytensor", graph)
        #: The constants that may be shown. Rewrites bring in a few small ones of their own.
        self.numbers = self.graph_stage.numbers | {0, 0.5, 1, 2, -0.5, -1, -2}
        self.differences = Differences(self.graph_stage, graph.inputs, self.numbers)
        # Rewrites change nodes in place, so only a copy stays as it was written.
        copies = clone_get_equiv(graph.inputs, graph.outputs, copy_inputs=False, copy_orphans=False)
        self.written = Graph(
            graph.inputs,
            [copies.get(each, each) for each in graph.outputs],
            [copies[each] for each in graph.nodes],
        )
        #: For a variable of the live graph, the one of `written` whose value it should have.
        self.stands_for = {out: copies[out] for node in graph.nodes for out in node.outputs}
        self._sources: dict[Apply, list[ApplyNode]] = {
            each.apply: [each] for each in self.graph_stage.converted
        }
        #: For a fused node, the sources of the nodes that went into it, by their expressions.
        self._parts: dict[Apply, dict[Hashable, list[ApplyNode]]] = {}
        self._made_by: dict[Apply, Any] = {}
        self._imported: list[Apply] = []
        self._pruned: list[Apply] = []
        self._heirs: list[Apply] = []
        self._replacing: tuple[Variable, Variable] | None = None
        self._rewrite = Rewrite("")

    def clone(self) -> Any:
        """A copy of the graph is not followed."""
        return Feature()

    def on_detach(self, fgraph: Any) -> None:
        """Lets go of what the rewrites threw away."""
        self.stands_for = {k: v for k, v in self.stands_for.items() if k in fgraph.variables}
        self._sources = {k: v for k, v in self._sources.items() if k in fgraph.apply_nodes}
        self._parts = {k: v for k, v in self._parts.items() if k in fgraph.apply_nodes}
        self._made_by, self._heirs, self._replacing = {}, [], None
        with hub.contained("Following PyTensor's rewrites"):
            self.differences.close(fgraph)

    def on_import(self, fgraph: Any, node: Apply, reason: Any) -> None:
        self.differences.moved(node, is_present=True)
        if node not in self._sources:
            self._imported.append(node)
            self._made_by[node] = reason

    def on_prune(self, fgraph: Any, node: Apply, reason: Any) -> None:
        self.differences.moved(node, is_present=False)
        self._pruned.append(node)

    def on_change_input(
        self, fgraph: Any, node: Apply, index: int, old: Variable, new: Variable, reason: Any = None
    ) -> None:
        with hub.contained("Following PyTensor's rewrites"):
            if isinstance(reason, tuple) and reason[0] == "Revert":
                self.differences.reverted(node, old, new)
            else:
                self._follow(old, new, reason)
                self.differences.changed(fgraph, (node, old, new), self._rewrite, self._location)
        self._imported, self._pruned = [], []

    def _follow(self, old: Variable, new: Variable, reason: Any) -> None:
        # One replacement comes as one event for each reader of `old`; the last one prunes.
        if self._replacing != (old, new):
            self._replacing = old, new
            self._heirs = self._imported
            if not self._heirs and old.owner and new.owner:
                merged = old.owner.op == new.owner.op
                # A node with several outputs comes in with the first that it replaces.
                if merged or self._made_by.get(new.owner, self) is reason:
                    self._heirs = [new.owner]
            if old in self.stands_for:
                self.stands_for.setdefault(new, self.stands_for[old])
            before, after = (graphs.expression(each, self.numbers) for each in (old, new))
            if isinstance(old, Constant) and isinstance(new, Constant):
                after = before
            name = _rewrite_name(reason, old.owner)
            self._rewrite = Rewrite(name, before, after, self._location(old.owner))
        gone = [node for node in (old.owner, *self._pruned) if node in self._sources]
        inherited = [each for node in gone for each in self._sources[node]]
        for heir in self._heirs:
            self._sources[heir] = _distinct(self._sources.get(heir, []) + inherited)
            if fused_parts.is_fused(heir):
                parts = self._parts.setdefault(heir, {})
                for node in gone:
                    own = self._parts.get(node) or dict.fromkeys(
                        fused_parts.expressions(node, {}, self.numbers), self._sources[node]
                    )
                    for key, sources in list(own.items()):
                        parts[key] = _distinct(parts.get(key, []) + sources)

    def _location(self, node: Apply | None) -> Location | None:
        written = (each.node.location for each in self._sources.get(node, ()))
        return next(filter(None, written), None)

    def link(self, rewritten: GraphStage) -> None:
        """Gives the nodes of the rewritten graph their origins, and lines where they lack one."""
        ends = zip(
            [*rewritten.inputs, rewritten.output],
            [*self.graph_stage.inputs, self.graph_stage.output],
            strict=True,
        )
        for node, source in ends:
            _descend(node, [source])
        for converted in rewritten.converted:
            sources, parts = (
                self._sources.get(converted.apply, []),
                self._parts.get(converted.apply, {}),
            )
            _link(converted, sources)
            self._link_parts(converted, {}, sources, parts)

    def _link_parts(
        self,
        fused: ApplyNode,
        around: fused_parts.Scope,
        sources: list[ApplyNode],
        parts: dict[Hashable, list[ApplyNode]],
    ) -> None:
        if not any((each.node.op,) in parts for each in composites.descendants(fused)):
            return
        # Through the fused node, each of its sources would lead to all that it computes.
        fused.node.origins = ()
        scope = fused_parts.inside(fused.apply, around)
        for each in fused.inner:
            keys = fused_parts.expressions(each.apply, scope, self.numbers)
            _link(each, next((parts[key] for key in keys if key in parts), sources))
            if fused_parts.is_fused(each.apply):
                self._link_parts(each, scope, sources, parts)


def _rewrite_name(reason: Any, replaced: Apply | None) -> str:
    if isinstance(reason, SequentialNodeRewriter) and replaced is not None:
        # A group does not say which member fired, but only those that track this Op can have.
        members = reason.tracker.get_trackers(replaced.op)
        if names := dict.fromkeys(_rewrite_name(each, replaced) for each in members):
            return " or ".join(names)
    return str(getattr(reason, "__name__", None) or getattr(reason, "name", None) or reason)


def _distinct(sources: list[ApplyNode]) -> list[ApplyNode]:
    return list({id(each): each for each in sources}.values())


def _link(converted: ApplyNode, sources: list[ApplyNode]) -> None:
    _descend(converted.node, [each.node for each in sources])
    written, kept = defaultdict(list), defaultdict(list)
    for source in sources:
        for each in source.inner:
            written[each.node.op].append(each)
    for each in converted.inner:
        kept[each.node.op].append(each)
    # Inner graphs are rewritten out of our sight: pair their nodes only where nothing changed.
    for op, nodes in kept.items():
        for index, each in enumerate(nodes):
            _link(each, [written[op][index]] if len(written[op]) == len(nodes) else sources)


def _descend(node: Node, sources: list[Node]) -> None:
    node.origins = tuple(("pytensor", source.name) for source in sources)
    # Of several nodes that became this one, the one with the same Op says best where it began.
    likeliest = sorted(sources, key=lambda source: source.op != node.op)
    node.location = next((each.location for each in likeliest if each.location), node.location)


def begin(fgraph: Any) -> None:
    """Starts to follow the graph of a function, if nothing does yet. Inner graphs are left out."""
    if fgraph.update_mapping is not None and fgraph not in _histories:
        with hub.contained("Following PyTensor's rewrites"):
            history = History(fgraph)
            fgraph.attach_feature(history)
            _histories[fgraph] = history


def end(fgraph: Any) -> None:
    if history := of(fgraph):
        fgraph.remove_feature(history)


def of(fgraph: Any) -> History | None:
    return _histories.get(fgraph)


class BeginHistory(GraphRewriter):  # type: ignore[misc]
    """Runs before every rewrite, and changes nothing. A mode's query carries it through PyMC."""

    def apply(self, fgraph: Any) -> None:
        begin(fgraph)


class EndHistory(GraphRewriter):  # type: ignore[misc]
    """Runs after every rewrite."""

    def apply(self, fgraph: Any) -> None:
        end(fgraph)
