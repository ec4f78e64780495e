"""Applies a compilation's steps once, and keeps the part of the graph that each one touches."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from inspector.model import Compilation, Rewrite, RewriteKind
from inspector.model.statements import Graph, renaming, statements
from inspector.model.steps import readers_of, routes

_MOST_READERS = 3
#: These may change many parts of a graph that have nothing to do with each other.
_SWEEPING = (RewriteKind.PASS, RewriteKind.UNSEEN, RewriteKind.PARTITION, RewriteKind.AUTOGRAD)


@dataclass
class Change:
    """A step that changed the graph."""

    step: Rewrite
    #: The statements that it touches, with their neighbours.
    before: Graph
    after: Graph
    #: The names that it touches, in sets that belong together.
    places: list[list[str]]
    #: The passes just before it that changed nothing.
    idle: list[str]
    #: For each statement on either side, the numbers of the changes that made it.
    made_before: dict[str, frozenset[int]]
    made_after: dict[str, frozenset[int]] = field(default_factory=dict)


@dataclass
class Route:
    start: str
    end: str
    changes: range
    #: The passes after its last change.
    idle: list[str]


class Replay:
    def __init__(self, compilation: Compilation) -> None:
        self.changes: list[Change] = []
        self.routes: list[Route] = []
        #: By stage and node: the changes that made it, and the one that next replaces it.
        self.made: dict[str, dict[str, frozenset[int]]] = defaultdict(dict)
        self.replaced: dict[str, dict[str, int]] = defaultdict(dict)
        for end, start in routes(compilation.stages).items():
            self._follow(start, end, statements(compilation.stages[start]), compilation.steps(end))

    def _follow(self, start: str, end: str, graph: Graph, steps: list[Rewrite]) -> None:
        first, idle = len(self.changes), list[str]()
        made, readers = dict(self.made[start]), readers_of(graph)
        originals = {name: name for name in graph}
        for step in steps:
            if step.kind == RewriteKind.PARTITION:
                self.made["backward"] = dict(made)
            if not step.changes:
                idle += [step.name] * (step.kind == RewriteKind.PASS)
                step.update(graph)
                if step.renamed:
                    new_name, readers = renaming(step.renamed), readers_of(graph)
                    made = {new_name(name): each for name, each in made.items()}
                    originals = {new_name(name): each for name, each in originals.items()}
                continue
            number, added = len(self.changes), [each.name for each in step.added]
            touched = list(dict.fromkeys([*step.removed, *added])) or list(step.rewired)
            before = _around(touched, step.rewired, graph, readers)
            step.update(graph)
            for name in graph.keys() & [*added, *step.rewired]:
                for operand in graph[name].inputs:
                    readers[operand].add(name)
            after = _around(touched, [*step.rewired, *before], graph, readers)
            places = _places(touched, before, after) if step.kind in _SWEEPING else [touched]
            change = Change(step, before, after, places, idle, _some(made, before))
            for place in places:
                earlier = [made.pop(name, frozenset()) for name in place]
                inherited = frozenset([number]).union(*earlier)
                made |= {name: inherited for name in place if name in graph}
            for name in originals.keys() & touched:
                self.replaced[start][originals.pop(name)] = number
            change.made_after, idle = _some(made, after), []
            self.changes.append(change)
        self.made[end] = made
        self.routes.append(Route(start, end, range(first, len(self.changes)), idle))


def _some(made: dict[str, frozenset[int]], names: Graph) -> dict[str, frozenset[int]]:
    return {name: made[name] for name in names if name in made}


def _around(
    touched: list[str], also: Iterable[str], graph: Graph, readers: dict[str, set[str]]
) -> Graph:
    """These statements, what they read, and a few that read them."""
    own = [graph[name] for name in touched if name in graph]
    names = [name for each in own for name in (*each.inputs, each.name)]
    for each in own:
        reading = (r for r in sorted(readers[each.name]) if r in graph)
        names += islice((r for r in reading if each.name in graph[r].inputs), _MOST_READERS)
    return {name: graph[name] for name in (*names, *also) if name in graph}


def _places(touched: list[str], before: Graph, after: Graph) -> list[list[str]]:
    """Two statements belong together if one reads the other, or takes its place for a reader."""
    linked: dict[str, list[str]] = {name: [] for name in touched}
    pairs = [(s.name, name) for side in (before, after) for s in side.values() for name in s.inputs]
    for name in before.keys() & after.keys():
        pairs += zip(before[name].inputs, after[name].inputs, strict=False)
    for one, other in pairs:
        if one in linked and other in linked:
            linked[one].append(other)
            linked[other].append(one)
    leaders: dict[str, str] = {}
    places = defaultdict(list)
    for name in touched:
        pending = [name] * (name not in leaders)
        while pending:
            leaders[found := pending.pop()] = name
            pending += (each for each in linked[found] if each not in leaders)
        places[leaders[name]].append(name)
    return list(places.values())
