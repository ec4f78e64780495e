"""One group as boxes and edges.

Graphviz is told only the size of each box. So the user's text never enters DOT, and blocks that
repeat give the same DOT and share a layout.
"""

import hashlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NotRequired, TypedDict
from unicodedata import east_asian_width

import graphviz

from inspector.model import Node, NodeKind
from inspector.model.statements import short_op
from inspector.observe.privacy import shorten
from inspector.views.graph.layout import POINTS_PER_INCH
from inspector.views.graph.outline import Group, Outline, title
from inspector.views.wording import counted

# Layout time grows with the ranks that edges cross, far faster than with the nodes.
_LONGEST_EDGE = 14
_MOST_CROSSED_RANKS = 400
# An output of more values than this is marked on their nodes instead of joined to them.
_MOST_RETURNED = 6
_TITLE_WIDTH, _LINE_WIDTH = 26, 30


class Box(TypedDict):
    #: A node's kind, `group` or `stub`.
    kind: str
    title: str
    lines: list[str]
    #: The node that a click selects, or the group that it opens.
    node: NotRequired[str]
    group: NotRequired[str]
    mark: NotRequired[str]
    hint: NotRequired[str]
    #: Its share of the call's time.
    heat: NotRequired[float]


@dataclass(slots=True)
class Picture:
    boxes: list[Box]
    dot: str

    @property
    def key(self) -> str:
        """Pictures with one key share a layout."""
        return hashlib.sha256(self.dot.encode()).hexdigest()[:20]


def picture(outline: Outline, group: Group) -> Picture:
    members = [list(item.nodes()) if isinstance(item, Group) else [item] for item in group.items]
    boxes = [
        _group_box(item, nodes) if isinstance(item, Group) else _node_box(outline, item)
        for item, nodes in zip(group.items, members, strict=True)
    ]
    holder = {node.name: number for number, nodes in enumerate(members) for node in nodes}
    wires: dict[tuple[int, int], tuple[Node, Node]] = {}
    sources: dict[int, dict[str, Node]] = defaultdict(dict)
    targets: dict[int, dict[str, Node]] = defaultdict(dict)
    for number, nodes in enumerate(members):
        for node in nodes:
            for source in _wired_inputs(outline, node):
                if source.name not in holder:
                    sources[number][source.name] = source
                elif holder[source.name] != number:
                    wires.setdefault((holder[source.name], number), (source, node))
            for user in outline.users[node.name]:
                if user.name not in holder and not _is_wide_output(user):
                    targets[number][user.name] = user
            if _is_wide_output(node):
                # One edge keeps it at the bottom, where a reader looks for it.
                feeders = {holder[name]: name for name in node.inputs if name in holder}
                if last := max(feeders.keys() - {number}, default=0):
                    wires[last, number] = outline.nodes[feeders[last]], node
    edges = _short_edges(list(wires), len(boxes))
    for (tail, head), (source, user) in wires.items():
        if (tail, head) not in edges:
            sources[head][source.name] = source
            targets[tail][user.name] = user
    # Boxes that read the same far values, as q, k and v do, share a stub if they stand close.
    shared: dict[tuple[str, ...], tuple[int, int]] = {}
    for head, far in sorted(sources.items()):
        stub, first_head = shared.get(tuple(far), (-1, -_LONGEST_EDGE))
        if head - first_head >= _LONGEST_EDGE:
            stub = len(boxes)
            shared[tuple(far)] = stub, head
            boxes.append(_stub("from", list(far.values())))
        edges.add((stub, head))
    for tail, far in sorted(targets.items()):
        edges.add((tail, len(boxes)))
        boxes.append(_stub("to", list(far.values())))
    return Picture(boxes, _dot(boxes, sorted(edges)))


def _is_wide_output(node: Node) -> bool:
    return node.kind == NodeKind.OUTPUT and len(node.inputs) > _MOST_RETURNED


def _wired_inputs(outline: Outline, node: Node) -> list[Node]:
    if _is_wide_output(node):
        return []
    return [
        outline.nodes[name]
        for name in node.inputs
        if name in outline.nodes and name not in outline.hosts
    ]


def _short_edges(edges: list[tuple[int, int]], count: int) -> set[tuple[int, int]]:
    """The edges worth drawing in full, judged by an estimate of the ranks that dot will give."""
    before: list[list[int]] = [[] for _ in range(count)]
    after: list[list[int]] = [[] for _ in range(count)]
    for tail, head in edges:
        if tail < head:
            before[head].append(tail)
            after[tail].append(head)
    rank = [0] * count
    for box in range(count):
        rank[box] = max((rank[tail] + 1 for tail in before[box]), default=0)
    for box in reversed(range(count)):
        if len(after[box]) >= max(len(before[box]), 1):
            rank[box] = min(rank[head] for head in after[box]) - 1
    kept = set()
    crossed = 0
    for span, edge in sorted((abs(rank[head] - rank[tail]), (tail, head)) for tail, head in edges):
        crossed += max(span, 1)
        if span > _LONGEST_EDGE or crossed > _MOST_CROSSED_RANKS:
            break
        kept.add(edge)
    return kept


def _node_box(outline: Outline, node: Node) -> Box:
    lines = [node.type]
    if node.fused:
        lines.append(", ".join(dict.fromkeys(map(short_op, node.fused))))
    if _is_wide_output(node):
        lines = [counted(len(node.inputs), "value")]
    elif folded := [outline.nodes[name] for name in node.inputs if name in outline.hosts]:
        names = list(map(_folded_name, folded))
        # Before a number, a plus sign would read as an addition.
        lines.append(f"{'+' if names[0].isidentifier() else 'with'} {', '.join(names)}")
    if any(map(_is_wide_output, outline.users[node.name])):
        lines.append("→ output")
    box = _box(node.kind, title(node), lines)
    if node.mark in ("failed", "fallback"):
        box["mark"] = node.mark
        box["lines"].append("✕ failed" if node.mark == "failed" else "⚠ fallback")
    box["node"] = node.name
    box["hint"] = shorten(" ".join(filter(None, [node.name, "=", node.op, node.type])), 200)
    return box


def _folded_name(node: Node) -> str:
    last = title(node).rpartition(".")[2]
    return last if last.isidentifier() else title(node)


def _group_box(group: Group, nodes: list[Node]) -> Box:
    ops = Counter(title(node) for node in nodes if node.kind == NodeKind.OP)
    size = counted(ops.total(), "op") if ops else counted(len(nodes), "value")
    box = _box("group", f"▸ {group.label}", [size])
    for mark in ("fallback", "failed"):
        if marked := sum(node.mark == mark for node in nodes):
            box["mark"] = mark
            box["lines"].append(f"{marked} {mark}")
    box["group"] = group.id
    box["hint"] = ", ".join(f"{op} × {count}" for op, count in ops.most_common(6))
    return box


def _stub(direction: str, far: list[Node]) -> Box:
    name = shorten(title(far[0]), 14) + (f" +{len(far) - 1}" if len(far) > 1 else "")
    box = _box("stub", f"{direction} {name}", [])
    box["node"] = far[0].name
    box["hint"] = shorten(f"{direction} " + ", ".join(node.name for node in far[:20]), 200)
    return box


def _box(kind: str, heading: str, lines: list[str]) -> Box:
    return Box(
        kind=str(kind),
        title=shorten(_printable(heading), _TITLE_WIDTH),
        lines=[shorten(_printable(line), _LINE_WIDTH) for line in lines if line],
    )


def _printable(text: str) -> str:
    """XML has no way to write a control character."""
    return "".join(char if char.isprintable() else " " for char in text[:200])


def _columns(text: str) -> int:
    return sum(2 if east_asian_width(char) in "WF" else 1 for char in text)


def _size(box: Box) -> tuple[int, int]:
    """In pixels, for the widest of the usual fonts. Steps of 12 let `h.9` and `h.10` agree."""
    if box["kind"] == "stub":
        return math.ceil((_columns(box["title"]) * 6.1 + 14) / 12) * 12, 18
    text = max([_columns(box["title"]) * 7.8, *(_columns(line) * 6.1 for line in box["lines"])])
    return max(math.ceil((text + 20) / 12) * 12, 72), 28 + 13 * len(box["lines"])


def _dot(boxes: list[Box], edges: list[tuple[int, int]]) -> str:
    graph = graphviz.Digraph(
        graph_attr={"ranksep": "0.3", "nodesep": "0.2", "nslimit": "8", "mclimit": "0.5"},
        node_attr={"shape": "box", "fixedsize": "true", "label": ""},
        edge_attr={"arrowsize": "0.6"},
    )
    for number, box in enumerate(boxes):
        width, height = (f"{size / POINTS_PER_INCH:.4f}" for size in _size(box))
        graph.node(str(number), width=width, height=height)
    graph.edges((str(tail), str(head)) for tail, head in edges)
    return str(graph.source)
