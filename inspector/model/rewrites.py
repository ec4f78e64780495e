"""One step of a compiler, kept as the difference that it makes to a graph."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from enum import StrEnum

from inspector.model.source import Location
from inspector.model.statements import Graph, Statement, renaming

_MOST_LINES = 6


class RewriteKind(StrEnum):
    #: One of PyTensor's.
    REWRITE = "rewrite"
    #: One of inductor's passes, or one match of a pattern in it.
    PASS = "pass"
    PATTERN = "pattern"
    #: A call becomes one ATen operation, several, or none.
    TRANSLATION = "translation"
    DECOMPOSITION = "decomposition"
    ELIMINATION = "elimination"
    #: A call that writes into a tensor becomes operations that do not.
    FUNCTIONALIZATION = "functionalization"
    #: AOTAutograd adds the gradients to the graph, and later cuts it in two.
    AUTOGRAD = "autograd"
    PARTITION = "partition"
    #: Operations become a kernel, which may write one of the user's tensors in place.
    KERNEL = "kernel"
    IN_PLACE = "in_place"
    #: Only names, and what the graph takes and returns.
    NAMING = "naming"
    #: All that changed while nothing was watching.
    UNSEEN = "unseen"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Rewrite:
    """A rewrite or a pass. `before` and `after` sum up what it replaced, and with what."""

    name: str
    before: str = ""
    after: str = ""
    location: Location | None = None
    kind: RewriteKind = RewriteKind.REWRITE
    #: The stage that it leads to.
    stage: str = "rewritten"
    #: For a pattern, its pass.
    within: str = ""
    #: The user's tensors that the call or the kernel writes.
    written: tuple[str, ...] = ()
    #: The difference, in the order that it applies.
    renamed: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    removed: tuple[str, ...] = field(default=(), repr=False)
    #: One that has the name of an existing statement takes its place.
    added: tuple[Statement, ...] = field(default=(), repr=False)
    #: The new inputs of the statements that are otherwise as they were.
    rewired: dict[str, tuple[str, ...]] = field(default_factory=dict, repr=False, compare=False)
    #: For a statement that is new or has moved, the one that it follows.
    placed: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def changes(self) -> bool:
        """Whether it changes more than names."""
        # A rewrite from the file of an earlier release has only its text.
        return (self.has_difference or bool(self.before)) and self.kind != RewriteKind.NAMING

    @property
    def has_difference(self) -> bool:
        return bool(self.renamed or self.removed or self.added or self.rewired or self.placed)

    def apply(self, graph: Graph) -> Graph:
        """The graph after this step."""
        after = dict(graph)
        self.update(after)
        if not self.placed:
            return after
        followers = {leader: name for name, leader in self.placed.items()}
        ordered: Graph = {}
        for name in ("", *(name for name in after if name not in self.placed)):
            ordered |= {name: after[name]} if name in after else {}
            while (name := followers.pop(name, "")) in after:
                ordered[name] = after[name]
        return ordered | after

    def update(self, graph: Graph) -> None:
        """Applies it in place, with no regard for order."""
        if self.renamed:
            renamed = [each.renamed(renaming(self.renamed)) for each in graph.values()]
            graph.clear()
            graph.update((each.name, each) for each in renamed)
        for name in self.removed:
            graph.pop(name, None)
        graph.update((each.name, each) for each in self.added)
        for name in self.rewired.keys() & graph.keys():
            graph[name] = replace(graph[name], inputs=self.rewired[name])

    def between(self, before: Mapping[str, Statement], after: Mapping[str, Statement]) -> "Rewrite":
        """This step, with the difference of two graphs or of the same part of each."""
        added, rewired = [], {}
        for name, new in after.items():
            old = before.get(name)
            if old is None or (old.kind, old.op, old.code) != (new.kind, new.op, new.code):
                added.append(new)
            elif old.inputs != new.inputs:
                rewired[name] = new.inputs
        removed = tuple(name for name in before if name not in after)
        return replace(self, removed=removed, added=tuple(added), rewired=rewired)

    def summed_up(self, graph: Mapping[str, Statement]) -> "Rewrite":
        """With `before`, `after` and `location`, given the graph that it applies to."""
        touched = (*self.removed, *(each.name for each in self.added))
        old = [graph[name] for name in touched if name in graph]
        new = list(self.added)
        if not touched:
            old = [graph[name] for name in self.rewired if name in graph]
            new = [replace(each, inputs=self.rewired[each.name]) for each in old]
        location = next((each.location for each in [*old, *new] if each.location), None)
        before, after = _lines(map(str, old)), _lines(map(str, new))
        if not (old or new):
            after = _lines(f"{name} follows {leader}" for name, leader in self.placed.items())
        return replace(self, before=before, after=after, location=location)

    def with_names(self, new_name: Callable[[str], str]) -> "Rewrite":
        """The same step, for a graph whose nodes go by other names."""
        return replace(
            self,
            removed=tuple(map(new_name, self.removed)),
            added=tuple(each.renamed(new_name) for each in self.added),
            rewired={new_name(n): tuple(map(new_name, to)) for n, to in self.rewired.items()},
            placed={new_name(name): new_name(leader) for name, leader in self.placed.items()},
        )


def placements(before: Iterable[str], after: Iterable[str]) -> dict[str, str]:
    """A `Rewrite.placed` that turns one order of names into another."""
    old, new = list(before), list(after)
    shared = set(old).intersection(new)
    old, kept = ([name for name in order if name in shared] for order in (old, new))
    if old != kept:
        blocks = SequenceMatcher(None, old, kept, autojunk=False).get_matching_blocks()
        shared = {name for start, _, size in blocks for name in old[start : start + size]}
    pairs = zip(new, ["", *new], strict=False)
    return {name: leader for name, leader in pairs if name not in shared}


def _lines(lines: Iterable[str]) -> str:
    found = [line if len(line) <= 200 else line[:199] + "…" for line in lines]
    rest = len(found) - _MOST_LINES
    return "\n".join(found[:_MOST_LINES] + [f"… and {rest:,} more"] * (rest > 0))
