"""Following nodes from one stage to the others."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

from inspector.errors import InspectorError
from inspector.model.graph import Node, Stage

Key = tuple[str, str]


class Links:
    """The `origins` of all nodes of some stages, as a graph that can be walked both ways."""

    def __init__(self, stages: Mapping[str, Stage]) -> None:
        self._stages = stages

    @cached_property
    def _nodes(self) -> dict[Key, tuple[int, Node]]:
        return {
            (name, node.name): (position, node)
            for name, stage in self._stages.items()
            for position, node in enumerate(stage.nodes)
        }

    @cached_property
    def _origins(self) -> dict[Key, list[Key]]:
        return {
            key: [origin for origin in node.origins if origin in self._nodes]
            for key, (_, node) in self._nodes.items()
        }

    @cached_property
    def _products(self) -> dict[Key, list[Key]]:
        products = defaultdict(list)
        for key, origins in self._origins.items():
            for origin in origins:
                products[origin].append(key)
        return products

    def related(self, stage: str, node_name: str) -> dict[str, list[Node]]:
        if stage not in self._stages:
            raise InspectorError(f"no stage {stage!r}; there are: {', '.join(self._stages)}")
        start = (stage, node_name)
        if start not in self._nodes:
            raise InspectorError(f"stage {stage!r} has no node {node_name!r}")
        ancestors = _reach([start], self._origins)
        found = ancestors | _reach([start], self._products)
        # Forward and backward graphs meet only in a common ancestor: take the nearest.
        for name in reversed(list(self._stages)):
            reached = {key[0] for key in found}
            cousins = _reach([key for key in ancestors if key[0] == name], self._products)
            found |= {key for key in cousins if key[0] not in reached}
        by_stage: dict[str, list[Node]] = {name: [] for name in self._stages}
        for key in sorted(found, key=lambda key: self._nodes[key][0]):
            by_stage[key[0]].append(self._nodes[key][1])
        return {name: nodes for name, nodes in by_stage.items() if nodes}


def _reach(starts: Iterable[Key], edges: Mapping[Key, list[Key]]) -> set[Key]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        for neighbour in edges.get(pending.pop(), ()):
            if neighbour not in seen:
                seen.add(neighbour)
                pending.append(neighbour)
    return seen
