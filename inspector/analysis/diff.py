"""What differs between two compilations, once mere renumbering is set aside."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import StrEnum

from inspector.model import Compilation, Guard, Node, NodeKind, Stage

_SYMBOL = re.compile(r"\b[su]\d+\b")
# Kernels, and the subgraphs that an op refers to, are numbered in the order they were made.
_SERIAL = re.compile(r"_\d+$")
# Past this many unmatched nodes, aligning them exactly takes too long.
_MOST_ALIGNED_EXACTLY = 1500


class Change(StrEnum):
    SAME = "same"
    RETYPED = "retyped"
    CHANGED = "changed"
    ADDED = "added"
    REMOVED = "removed"


@dataclass(frozen=True, slots=True)
class NodeChange:
    """A node and its counterpart. `changed` means other arguments or other inputs."""

    change: Change
    before: Node | None
    after: Node | None


@dataclass(frozen=True, slots=True)
class GuardChange:
    """The conditions on one variable that only one of the two entries has."""

    name: str
    before: tuple[str, ...]
    after: tuple[str, ...]
    boilerplate: bool


class _Symbols:
    """Renames symbolic sizes in order of first sight."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._names: dict[str, str] = {}
        for text in texts:
            self.canonical(text)

    def canonical(self, text: str) -> str:
        return _SYMBOL.sub(lambda s: self._names.setdefault(s[0], f"s#{len(self._names)}"), text)


def guard_changes(before: Compilation, after: Compilation) -> list[GuardChange]:
    old, new = _conditions(before), _conditions(after)
    changes = []
    for name in dict.fromkeys([*new, *old]):
        gone = [guard for key, guard in old[name].items() if key not in new[name]]
        come = [guard for key, guard in new[name].items() if key not in old[name]]
        if gone or come:
            texts = (tuple(guard.text for guard in side) for side in (gone, come))
            boilerplate = all(guard.boilerplate for guard in gone + come)
            changes.append(GuardChange(name, next(texts), next(texts), boilerplate))
    return changes


def _conditions(compilation: Compilation) -> dict[str, dict[str, Guard]]:
    symbols = _Symbols(compilation.symbols)
    by_name: dict[str, dict[str, Guard]] = defaultdict(dict)
    for guard in compilation.guards:
        by_name[guard.name][symbols.canonical(guard.text)] = guard
    return by_name


def input_changes(changes: Iterable[NodeChange]) -> list[NodeChange]:
    """The inputs and constants that came, went or have another type."""
    return [
        row
        for row in changes
        if row.change != Change.SAME
        and (node := row.after or row.before)
        and node.kind in (NodeKind.INPUT, NodeKind.CONSTANT)
    ]


def graph_changes(before: Stage, after: Stage) -> list[NodeChange]:
    """Every node of both graphs, in the order of `after`."""
    partner = _match(before.nodes, after.nodes)
    matched = {node.name for node in partner.values()}
    old_symbols, new_symbols = (_Symbols(n.type for n in s.nodes) for s in (before, after))

    def compare(old: Node, new: Node) -> Change:
        # An input that is itself added or removed has its own row, and is no news here.
        rewired = len(old.inputs) != len(new.inputs) or any(
            was in matched and now in partner and partner[now].name != was
            for was, now in zip(old.inputs, new.inputs, strict=True)
        )
        if rewired or old_symbols.canonical(old.arguments) != new_symbols.canonical(new.arguments):
            return Change.CHANGED
        if old_symbols.canonical(old.type) != new_symbols.canonical(new.type):
            return Change.RETYPED
        return Change.SAME

    # A removed node is listed after the last kept node that came before it.
    removed_after: dict[str | None, list[NodeChange]] = defaultdict(list)
    anchor = None
    for node in before.nodes:
        if node.name in matched:
            anchor = node.name
        else:
            removed_after[anchor].append(NodeChange(Change.REMOVED, node, None))
    rows = removed_after[None]
    for node in after.nodes:
        if old := partner.get(node.name):
            rows += [NodeChange(compare(old, node), old, node), *removed_after[old.name]]
        else:
            rows.append(NodeChange(Change.ADDED, None, node))
    return rows


def _signature(node: Node) -> tuple[str, ...]:
    if node.kind in (NodeKind.INPUT, NodeKind.CONSTANT):
        # A symbolic size arrives as an extra input, which must not be paired with a tensor.
        is_size = node.type.startswith("Sym")
        return (node.kind, _SYMBOL.sub("s", node.label), "size" if is_size else "")
    return (node.kind, _SERIAL.sub("", node.op), *node.fused)


def _match(old: list[Node], new: list[Node]) -> dict[str, Node]:
    """The old counterpart of each new node that has one, by the new node's name."""
    numbering: dict[object, int] = {}
    waiting: dict[int, deque[Node]] = defaultdict(deque)
    for node, expression in zip(old, _expressions(old, numbering), strict=True):
        waiting[expression].append(node)
    # Nodes that compute the same expression match wherever they stand.
    partner = {
        node.name: waiting[expression].popleft()
        for node, expression in zip(new, _expressions(new, numbering), strict=True)
        if waiting[expression]
    }
    # The others, downstream of a change, are aligned by their order.
    taken = {node.name for node in partner.values()}
    old = [node for node in old if node.name not in taken]
    new = [node for node in new if node.name not in partner]
    for i, j in _aligned([_signature(node) for node in old], [_signature(node) for node in new]):
        partner[new[j].name] = old[i]
    return partner


def _expressions(nodes: list[Node], numbering: dict[object, int]) -> list[int]:
    """A number for each node, equal for nodes that compute the same from the same inputs."""
    numbers: dict[str, int] = {}
    seen: dict[object, int] = defaultdict(int)
    for node in nodes:
        inputs = tuple(numbers.get(name) for name in node.inputs)
        key = (_signature(node), _SYMBOL.sub("s", node.arguments), inputs)
        seen[key] += 1
        numbers[node.name] = numbering.setdefault((key, seen[key]), len(numbering))
    return [numbers[node.name] for node in nodes]


def _aligned(old: list[tuple[str, ...]], new: list[tuple[str, ...]]) -> list[tuple[int, int]]:
    shortest = min(len(old), len(new))
    head = next((i for i in range(shortest) if old[i] != new[i]), shortest)
    tail = next((i for i in range(shortest - head) if old[~i] != new[~i]), shortest - head)
    middles = old[head : len(old) - tail], new[head : len(new) - tail]
    is_large = max(map(len, middles)) > _MOST_ALIGNED_EXACTLY
    blocks = SequenceMatcher(None, *middles, autojunk=is_large).get_matching_blocks()
    return [
        *((i, i) for i in range(head)),
        *((head + i + n, head + j + n) for i, j, size in blocks for n in range(size)),
        *((len(old) - n, len(new) - n) for n in range(1, tail + 1)),
    ]
