"""A stage as nested groups, each small enough to lay out in a moment."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from inspector.model import Node, NodeKind, Stage
from inspector.model.statements import short_op

#: The most nodes and closed groups that one group holds.
MOST_ITEMS = 80
_PART_SIZE = 40
# More inputs than this go with their first users instead of standing in one row at the top.
_MOST_TOP_INPUTS = 8


@dataclass(eq=False)
class Group:
    label: str = ""
    items: "list[Node | Group]" = field(default_factory=list)
    #: The positions that lead to it, each followed by a dot: an id starts with its parent's.
    id: str = ""
    parent: "Group | None" = None

    def nodes(self) -> Iterator[Node]:
        for item in self.items:
            if isinstance(item, Group):
                yield from item.nodes()
            else:
                yield item

    def trail(self) -> "list[Group]":
        return [*self.parent.trail(), self] if self.parent else [self]


def title(node: Node) -> str:
    if node.kind == NodeKind.OP:
        return short_op(node.op) or node.name
    return node.label or node.name


class Outline:
    """The groups of a stage. With `nested` off, module paths are ignored."""

    def __init__(self, stage: Stage, *, nested: bool = True) -> None:
        # A damaged file may use a name twice, and a picture can hold it only once.
        self.nodes = {node.name: node for node in stage.nodes}
        self.users: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes.values():
            for name in dict.fromkeys(node.inputs):
                self.users[name].append(node)
        #: Each parameter or constant that is shown inside its users, and the first of those.
        self.hosts = {
            node.name: host
            for node in self.nodes.values()
            if _is_fixed(node) and (host := self._first_user(node))
        }
        self.root = Group(stage.name)
        self.groups: dict[str, Group] = {}
        self.homes: dict[str, Group] = {}
        self._nest(nested)
        _simplify(self.root, is_root=True)
        self._register(self.root)

    def drawn_as(self, name: str) -> tuple[str, str]:
        """The id of the group to open, and the node in it, that show the node `name`."""
        name = self.hosts[name].name if name in self.hosts else name
        return self.homes[name].id, name

    def _first_user(self, node: Node) -> Node | None:
        return next((user for user in self.users[node.name] if user.kind == NodeKind.OP), None)

    def _nest(self, nested: bool) -> None:
        drawn = [node for node in self.nodes.values() if node.name not in self.hosts]
        inputs = [node for node in drawn if node.kind == NodeKind.INPUT]
        escorts: dict[str, list[Node]] = defaultdict(list)
        if len(inputs) > _MOST_TOP_INPUTS:
            for node in inputs:
                if user := self._first_user(node):
                    escorts[user.name].append(node)
        moved = {node.name for group in escorts.values() for node in group}
        by_path: dict[tuple[str, ...], Group] = {(): self.root}
        for node in drawn:
            if node.name in moved:
                continue
            path = tuple(node.module.split(".")) if nested and node.module else ()
            for depth in range(1, len(path) + 1):
                if path[:depth] not in by_path:
                    by_path[path[:depth]] = Group(path[depth - 1])
                    by_path[path[: depth - 1]].items.append(by_path[path[:depth]])
            by_path[path].items += [*escorts[node.name], node]

    def _register(self, group: Group) -> None:
        self.groups[group.id] = group
        for position, item in enumerate(group.items):
            if isinstance(item, Group):
                item.id, item.parent = f"{group.id}{position}.", group
                self._register(item)
            else:
                self.homes[item.name] = group


def _is_fixed(node: Node) -> bool:
    fixed = node.kind == NodeKind.CONSTANT or node.mark == "parameter"
    return fixed and node.kind != NodeKind.OP and not node.inputs


def _simplify(group: Group, *, is_root: bool = False) -> None:
    """Dissolves the groups that would cost a click and show nothing, and splits the large."""
    inner = [item for item in group.items if isinstance(item, Group)]
    for each in inner:
        _simplify(each)
    has_ops = any(isinstance(item, Node) and item.kind == NodeKind.OP for item in group.items)
    is_wrapper = is_root and len(inner) == 1 and not has_ops
    items: list[Node | Group] = []
    for item in group.items:
        if isinstance(item, Group) and (is_wrapper or len(item.items) == 1 or _is_list(item)):
            for part in item.items:
                if isinstance(part, Group):
                    part.label = f"{item.label}.{part.label}"
            items += item.items
        else:
            items.append(item)
    group.items = _split(items)


def _is_list(group: Group) -> bool:
    """Whether it only holds numbered blocks, as a `ModuleList` does."""
    return len(group.items) <= _PART_SIZE and all(
        isinstance(item, Group) and item.label.isdigit() for item in group.items
    )


def _split(items: list[Node | Group]) -> list[Node | Group]:
    ranges = [(number, number) for number in range(1, len(items) + 1)]
    while len(items) > MOST_ITEMS:
        size = math.ceil(len(items) / math.ceil(len(items) / _PART_SIZE))
        starts = range(0, len(items), size)
        ranges = [(ranges[i][0], ranges[i : i + size][-1][1]) for i in starts]
        items = [
            Group(f"{first:,}–{last:,}", items[i : i + size])
            for i, (first, last) in zip(starts, ranges, strict=True)
        ]
    return items
