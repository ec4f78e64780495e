"""What the Rewrites tab asks about one compilation."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from inspector.errors import InspectorError
from inspector.model import Compilation, Journal, Node, NodeKind, Stage
from inspector.model.statements import HOLE, PRIME, Graph, Statement, short_op
from inspector.observe.privacy import shorten
from inspector.views.graph.outline import Outline
from inspector.views.graph.picture import picture
from inspector.views.graph.steps import wording
from inspector.views.graph.steps.replay import Change, Replay
from inspector.views.markup import Child, Element, button, el, fold, message, prose
from inspector.views.wording import counted

#: What one pair of pictures holds: changed statements a side, their neighbours, and places.
_MOST_CHANGED, _MOST_NEIGHBOURS, _MOST_PLACES = 24, 16, 3
_MOST_LINKS = 8
_SIGNS = {"removed": "− ", "added": "+ ", "changed": "~ "}


class Steps:
    def __init__(self, compilation: Compilation, journal: Journal, dots: dict[str, str]) -> None:
        """`dots` takes the DOT behind each layout key that is given out."""
        self._compilation, self._journal, self._dots = compilation, journal, dots

    @cached_property
    def replay(self) -> Replay:
        return Replay(self._compilation)

    def outline(self) -> list[dict[str, Any]]:
        """Each way from a stage to the next, with the title of each step."""
        found = []
        for route in self.replay.routes:
            changes = [self.replay.changes[number] for number in route.changes]
            note = wording.route_note(route, changes, self._compilation, self._journal)
            idle = [name for each in changes for name in each.idle] + route.idle
            found.append(
                {
                    "name": wording.route_name(route),
                    "stages": f"{route.start} → {route.end}",
                    "first": route.changes.start,
                    "steps": [(shorten(wording.title(c), 80), len(c.idle)) for c in changes],
                    "idle": len(route.idle),
                    "notes": [*[message(note)] * bool(note), *_idle(idle)],
                }
            )
        return found

    def parts(self, number: int) -> list[list[str]]:
        """The names that a step touches, in portions that can be drawn."""
        if not 0 <= number < len(self.replay.changes):
            raise InspectorError(f"there is no step {number}: there are {len(self.replay.changes)}")
        change = self.replay.changes[number]
        parts: list[list[list[str]]] = [[]]
        for place in change.places:
            old = [name for name in place if name in change.before]
            new = [name for name in place if name not in change.before]
            for start in range(0, max(len(old), len(new)), _MOST_CHANGED):
                piece = old[start : start + _MOST_CHANGED] + new[start : start + _MOST_CHANGED]
                is_full = sum(map(len, parts[-1])) + len(piece) > _MOST_CHANGED
                if parts[-1] and (is_full or len(parts[-1]) == _MOST_PLACES):
                    parts.append([])
                parts[-1].append(piece)
        return [[name for piece in part for name in piece] for part in parts]

    def step(self, number: int, part: int) -> dict[str, Any]:
        parts, change = self.parts(number), self.replay.changes[number]
        names = parts[part]
        near = _neighbours(names, change)
        old, new = ([side[n] for n in names if n in side] for side in (change.before, change.after))
        places = [
            *(each.location for each in [*old, *new]),
            change.step.location if not part else None,
        ]
        before = self._side(change.before, names, near, change.after, "removed")
        after = self._side(change.after, names, near, change.before, "added")
        for side, made in ((before, change.made_before), (after, change.made_after)):
            for name, node in side["nodes"].items():
                node["steps"] = self._links(made.get(name, ()))
        return {
            "says": prose(wording.sentence(change), "p"),
            "parts": len(parts),
            "sides": [before, after] if names else [],
            "code": _code(change, old, new),
            "lines": list(dict.fromkeys((at.file, at.line) for at in places if at)),
        }

    def facts(self, stage: str, name: str) -> dict[str, Child]:
        """For the details of a selected node."""
        replaced = self.replay.replaced[stage].get(name)
        return {
            "made by": self._links(self.replay.made[stage].get(name, ())),
            "changed next by": self._links([] if replaced is None else [replaced]),
        }

    def _links(self, numbers: Iterable[int]) -> Element | None:
        ordered = sorted(numbers)
        links = [
            button(
                "link",
                {"compilation": self._compilation.id, "step": number},
                f"{number + 1}. {shorten(wording.title(self.replay.changes[number]), 40)}",
                data_tab="rewrites",
            )
            for number in ordered[-_MOST_LINKS:]
        ]
        earlier = len(ordered) - len(links)
        more = el("span.dim", f"{counted(earlier, 'earlier step')}, then") if earlier else None
        return el("span.trace", more, *links) if links else None

    def _side(
        self, graph: Graph, names: list[str], near: list[str], other: Graph, alone: str
    ) -> dict[str, Any]:
        """`alone` marks a statement that the other side lacks."""
        marks = {name: "changed" if name in other else alone for name in names if name in graph}
        drawn = {name: each for name, each in graph.items() if name in marks or name in near}
        read = {name for each in drawn.values() for name in each.inputs}
        # A neighbour that only the other side has a use for would stand alone here.
        joined = {n for n, each in drawn.items() if n in read or drawn.keys() & each.inputs}
        drawn = {name: each for name, each in drawn.items() if name in marks or name in joined}
        nodes = [_node(each, drawn, marks.get(each.name, "")) for each in _in_order(drawn)]
        outline = Outline(Stage("", "", nodes), nested=False)
        drawing = picture(outline, outline.root)
        for box in drawing.boxes:
            if box["kind"] != "stub" and (name := box.get("node", "")) in drawn:
                box["mark"] = marks.get(name, "unchanged")
                box["hint"] = shorten(_text(drawn[name], graph), 200)
        key = drawing.key
        self._dots[key] = drawing.dot
        lines = {
            n: [(s.location.file, s.location.line)] if s.location else [] for n, s in drawn.items()
        }
        facts = {name: {"lines": lines[name]} for name in drawn}
        return {"trail": [], "boxes": drawing.boxes, "layout": key, "nodes": facts}


def _idle(names: list[str]) -> list[Element]:
    if not names:
        return []
    passes = f"{len(names):,} {'pass' if len(names) == 1 else 'passes'} changed nothing"
    return [fold(passes, el("p.mono.dim", ", ".join(dict.fromkeys(names))))]


def _neighbours(names: list[str], change: Change) -> list[str]:
    """The same on both sides, so that a reader sees what has taken a node's place."""
    own, sides = set(names), (change.before, change.after)
    readers = [s.name for side in sides for s in side.values() if own.intersection(s.inputs)]
    read = [n for side in sides for name in names if name in side for n in side[name].inputs]
    readers, read = ([n for n in dict.fromkeys(each) if n not in own] for each in (readers, read))
    readers = readers[: max(_MOST_NEIGHBOURS - len(read), _MOST_NEIGHBOURS // 4)]
    return read[: _MOST_NEIGHBOURS - len(readers)] + readers


def _in_order(graph: Graph) -> list[Statement]:
    """Each after those that it reads."""
    ordered: Graph = {}
    seen = set()

    def visit(name: str) -> None:
        if name in graph and name not in seen:
            seen.add(name)
            for operand in graph[name].inputs:
                visit(operand)
            ordered[name] = graph[name]

    for name in graph:
        visit(name)
    return list(ordered.values())


def _node(statement: Statement, drawn: Graph, mark: str) -> Node:
    sign, kind = _SIGNS.get(mark, ""), statement.kind
    # A picture would fold a constant into its reader.
    kind = NodeKind.INPUT if kind == NodeKind.CONSTANT else kind
    node = Node(statement.name, kind, sign + short_op(statement.op), type=statement.type)
    node.inputs = tuple(name for name in statement.inputs if name in drawn)
    node.label = sign + (statement.label or statement.name.rstrip(PRIME))
    operands = re.sub(rf"^[^({{{HOLE}]*", "", statement.code)
    operands = re.sub(rf"^{HOLE}\.\w+\((\))?", lambda m: f"({HOLE}{m[1] or ', '}", operands)
    has_constants = kind == NodeKind.OP and re.search(r"\w", operands)
    shown = statement.note or (operands.replace(HOLE, "·") if has_constants else "")
    node.fused = (shown,) * bool(shown)
    return node


def _text(statement: Statement, graph: Graph) -> str:
    """With the user's names for the inputs."""

    def shown(name: str) -> str:
        known = graph.get(name)
        return known.label if known and known.kind == NodeKind.INPUT and known.label else name

    return statement.text(shown)


def _code(change: Change, old: list[Statement], new: list[Statement]) -> Element:
    step = change.step
    if not (old or new):
        told = (("del", "− ", step.before), ("ins", "+ ", step.after))
        return el(
            "pre.pre.patch",
            *(el(tag, f"{sign * (not step.placed)}{text}\n") for tag, sign, text in told if text),
        )
    lines = []
    for tag, sign, side, graph in (
        ("del", "−", old, change.before),
        ("ins", "+", new, change.after),
    ):
        for each in _in_order({each.name: each for each in side}):
            note = f"  # {each.note}" * bool(each.note)
            text = _text(each, graph)
            # A kernel is named after what it calls.
            text = (
                text.partition(" = ")[2]
                if tag == "ins" and step.stage.endswith("kernels")
                else text
            )
            lines.append(el(tag, f"{sign} {shorten(text + note, 300)}\n"))
    return el("pre.pre.patch", *lines)
