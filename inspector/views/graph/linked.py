"""What the linked panes ask about one compilation."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from pathlib import PureWindowsPath
from typing import Any

from inspector.analysis.units import precise
from inspector.model import (
    Compilation,
    Journal,
    Kernel,
    KernelKind,
    Location,
    Node,
    NodeKind,
    Profile,
    Stage,
)
from inspector.model.statements import short_op
from inspector.observe import excerpts
from inspector.observe.cells import as_typed
from inspector.observe.privacy import shorten
from inspector.observe.sources import in_package, is_installed
from inspector.views import wording
from inspector.views.builds import triton_link
from inspector.views.graph import own_statements
from inspector.views.graph.boundaries import Kernels
from inspector.views.graph.heat import Heat, percent
from inspector.views.graph.listing import PAGE, Listing
from inspector.views.graph.outline import Group, Outline, title
from inspector.views.graph.picture import Picture, picture
from inspector.views.graph.steps.answers import Steps
from inspector.views.markup import Child, Element, chip, el, message, quoted

SOURCE = "source"
_MOST_MATCHES = 30
# A definition is shown from its top if its first operation is within this many lines.
_SCREEN = 12
# A line number past this comes from a damaged file.
_LAST_LINE = 200_000
_TEXT_STAGES = ("funcified", "c", "stablehlo", "kernels", "backward_kernels")
_ARITHMETIC = re.compile(r"\btmp\d+ = ")

Line = tuple[str, int]


class Linked:
    """Valid while `compilation.stages` is the same object."""

    def __init__(
        self,
        journal: Journal,
        compilation: Compilation,
        profiles: list[Profile],
        expression: Callable[[str], str],
    ) -> None:
        """`expression` gives the Python code that fetches a stage, from the stage's name."""
        self.stages = compilation.stages
        self.breaks = list(journal.breaks)
        self._sources = excerpts.of_compilation(compilation, self.breaks)
        self.profiles = profiles
        self._heat = Heat(compilation, profiles)
        self._expression = expression
        #: The DOT behind each layout key that `graph` gave out.
        self.dots: dict[str, str] = {}
        self.steps = Steps(compilation, journal, self.dots)
        self._compilation = compilation
        self._outlines: dict[str, Outline] = {}
        #: The newest picture, which an opening dashboard asks for twice.
        self._drawn: tuple[Group, Picture] | None = None
        self._listings: dict[tuple[str, str], Listing] = {}
        self._related: dict[tuple[str, str], dict[str, list[Node]]] = {}

    def outline(self, stage: str) -> Outline:
        if stage not in self._outlines:
            self._outlines[stage] = Outline(self.stages[stage])
        return self._outlines[stage]

    def contents(self) -> dict[str, Any]:
        """What a pane can show, and what the panes show at first."""
        return {
            "stages": [self._describe(stage) for stage in self.stages.values()],
            "files": [self._describe_file(file) for file in self.files],
            "panes": self._first_panes(),
            "page": PAGE,
        }

    def graph(self, stage: str, group_id: str) -> dict[str, Any]:
        outline = self.outline(stage)
        group = outline.groups.get(group_id, outline.root)
        if self._drawn is None or self._drawn[0] is not group:
            self._drawn = group, picture(outline, group)
        drawing = self._drawn[1]
        spent = self._heat.nodes.get(stage, {})
        for box, item in zip(drawing.boxes, group.items if spent else (), strict=False):
            inside = item.nodes() if isinstance(item, Group) else [item]
            box["heat"] = self._heat.share(sum(spent.get(each.name, 0.0) for each in inside))
        key = drawing.key
        self.dots[key] = drawing.dot
        trail = [(each.id, each.label) for each in group.trail()]
        return {"trail": trail, "boxes": drawing.boxes, "layout": key}

    def listing(self, stage: str, file: str) -> Listing:
        if (stage, file) not in self._listings:
            made = self._source(file) if stage == SOURCE else _stage_listing(self.stages[stage])
            self._listings[stage, file] = made
        return self._listings[stage, file]

    def index(self, stage: str) -> list[tuple[str, str, str, str]]:
        """Each node's name, title and whereabouts, and the text that a search looks in."""
        made_from = _search_words(self.stages)
        return [
            (
                node.name,
                title(node),
                " · ".join(filter(None, [node.name, node.module])),
                f"{node.name} {node.op} {node.label} {node.module} {node.type} "
                f"{' '.join([*node.fused, *made_from[stage, node.name]])}".lower(),
            )
            for node in self.stages[stage].nodes
        ]

    def search(self, stage: str, query: str) -> dict[str, Any]:
        query = query.lower().strip()
        found = [row for row in self.index(stage) if all(w in row[3] for w in query.split())]
        found.sort(key=lambda row: (row[0].lower() != query, row[1].lower() != query))
        return {"total": len(found), "matches": [row[:3] for row in found[:_MOST_MATCHES]]}

    def node(self, stage: str, name: str) -> dict[str, Any]:
        """The node's details, and what lights up in each pane."""
        node = self.outline(stage).nodes[name]
        related = self._relatives(stage, name)
        # Later stages fuse in the work of other lines, so they speak only if no earlier one does.
        earlier = list(related.values())[: list(related).index(stage)]
        family = [node, *(each for nodes in earlier for each in nodes)]
        if not any(each.location for each in family):
            family = [node, *(each for nodes in related.values() for each in nodes)]
        lines = [(each.location.file, each.location.line) for each in family if each.location]
        lines += [frame for each in family for frame in reversed(each.stack)]
        return {
            "details": self._details(stage, node, next((n for n in family if n.location), node)),
            "marks": {each: self._marks(each, related, is_whole=each == stage) for each in related},
            "lines": [line for line in dict.fromkeys(lines) if line[0] in self.files],
        }

    def line(self, file: str, line: int) -> dict[str, Any]:
        found: dict[str, dict[str, Node]] = {stage: {} for stage in self.stages}
        for stage, node in self.by_line.get((file, line), ()):
            # A node already reached from an earlier stage would only bring in the other
            # lines that were fused with this one.
            if node.name not in found[stage]:
                for other, nodes in self._relatives(stage, node.name).items():
                    found[other].update((each.name, each) for each in nodes)
        counts = [f"{len(nodes):,} in {stage}" for stage, nodes in found.items() if nodes] or [
            "no node of this compilation comes from it"
        ]
        if spent := self._time(self._heat.lines.get((file, line)), (file, line)):
            places = (node.location for _, node in self.by_line.get((file, line), ()))
            calls_out = any(
                at and (at.file, at.line) != (file, line) and (at.file, at.line) in self._heat.lines
                for at in places
            )
            counts.append(spent + ", without the lines that it calls" * calls_out)
        where = self.files.get(file, PureWindowsPath(file).name)
        related = {stage: list(nodes.values()) for stage, nodes in found.items() if nodes}
        return {
            "details": el(
                ".details",
                el(".heading", el("b", f"{where} line {line}"), el("span.dim", " · ".join(counts))),
            ),
            "marks": {stage: self._marks(stage, related) for stage in related},
            "lines": [(file, line)],
        }

    @cached_property
    def by_line(self) -> dict[Line, list[tuple[str, Node]]]:
        """The nodes that each source line made, itself or through what it called."""
        found = defaultdict(list)
        for name, stage in self.stages.items():
            for node in stage.nodes:
                for line in lines_of(node):
                    found[line].append((name, node))
        return found

    @cached_property
    def files(self) -> dict[str, str]:
        """The label of each source file, the one to show first coming first."""
        places = [n.location for stage in self.stages.values() for n in stage.nodes if n.location]
        home = self._compilation.location
        reached = {file for file, _ in self.by_line}
        if home and is_installed(home.file):
            # A library's file that only passes the call on is a decorator, and tells nothing.
            reached = {location.file for location in places}
        if home and (not places or home.file in reached):
            places.insert(0, home)
        labels = {}
        if home and in_package(home.file, "torch") and places:
            # A module of torch's own opens on its `forward`, and not on its innermost layer's.
            stacks = (n.stack for stage in self.stages.values() for n in stage.nodes if n.stack)
            places[:0] = (Location(*stack[0]) for stack in islice(stacks, 1) if home not in places)
            home = None
        for location in [*places, *filter(None, [home])]:
            if location.file not in labels and self._lines(location.file):
                labels[location.file] = location.label
        for file, _ in self.by_line:
            if file not in labels and file in self._sources:
                labels[file] = PureWindowsPath(file).name
        return labels

    def _locations(self, file: str) -> list[Location]:
        places = [node.location for stage in self.stages.values() for node in stage.nodes]
        places += [self._compilation.location, *(site.location for site in self.breaks)]
        return [location for location in places if location and location.file == file]

    def _lines(self, file: str) -> list[str]:
        """The file, or where it was not kept, the lines of it that locations quote."""
        if file in self._sources:
            return self._sources[file]
        quoted = [each for each in self._locations(file) if each.line <= _LAST_LINE]
        known = {each.line: each.code for each in quoted if each.code}
        return [
            known.get(number, excerpts.LEFT_OUT) for number in range(1, max(known, default=0) + 1)
        ]

    def _source(self, file: str) -> Listing:
        spent = self._heat.lines.items()
        heat = {line: self._heat.share(seconds) for (each, line), seconds in spent if each == file}
        targets = {line: "" for each, line in self.by_line if each == file}
        badges = {
            site.location.line: "graph break"
            for site in self.breaks
            if site.location and site.location.file == file
        }
        return Listing(list(map(as_typed, self._lines(file))), "source", targets, badges, heat)

    def _describe(self, stage: Stage) -> dict[str, Any]:
        ops = [node for node in stage.nodes if node.kind == NodeKind.OP]
        is_kernels = stage.name.endswith("kernels")
        starts = [node.spans[0][0] for node in ops if node.spans]
        return {
            "name": stage.name,
            "size": wording.counted(len(ops), "kernel" if is_kernels else "op"),
            "note": message(stage.note) if stage.note else None,
            "drawable": bool(stage.nodes),
            "textual": stage.name in _TEXT_STAGES or not stage.nodes,
            "length": stage.text.rstrip("\n").count("\n") + 1,
            "start": min(starts, default=1) if is_kernels else 1,
        }

    def _describe_file(self, file: str) -> dict[str, Any]:
        home = self._compilation.location
        top = home.line if home and home.file == file else 1
        first = min((n for each, n in self.by_line if each == file and n >= top), default=top)
        return {
            "name": file,
            "label": self.files[file],
            "length": len(self._lines(file)),
            "gaps": excerpts.gaps(self._lines(file)),
            "start": top if first - top < _SCREEN else first - 3,
        }

    def _first_panes(self) -> list[str]:
        names = [*([SOURCE] if self.files else []), *self.stages]
        forward = [name for name in names if not name.startswith(("backward", "bytecode"))] or names
        if len(forward) <= 3:
            return forward
        middle = next((n for n in ("rewritten", "aten", "dynamo") if n in forward[1:-1]), None)
        return [forward[0], middle or forward[1], forward[-1]]

    def _relatives(self, stage: str, name: str) -> dict[str, list[Node]]:
        if (stage, name) not in self._related:
            self._related[stage, name] = self._compilation.related(stage, name)
        return self._related[stage, name]

    def _marks(
        self, stage: str, related: dict[str, list[Node]], is_whole: bool = False
    ) -> dict[str, Any]:
        nodes = related[stage]
        outline = self.outline(stage)
        marks: dict[str, Any] = {
            "boxes": list(dict.fromkeys(outline.drawn_as(node.name) for node in nodes)),
            "spans": [span for node in nodes for span in node.spans],
        }
        if kernels := [node for node in nodes if node.fused]:
            fused = ", ".join(dict.fromkeys(map(short_op, kernels[0].fused)))
            more = f" (1 of {len(kernels)} kernels)" if len(kernels) > 1 else ""
            marks["caption"] = f"{title(kernels[0])} computes {fused}{more}"
            marks["body"] = self._body(stage, kernels[0])
        return marks if is_whole else marks | own_statements.marks(stage, related)

    def _body(self, stage: str, kernel: Node) -> int | None:
        """The first line of a kernel's arithmetic, which comes after a screen of preamble."""
        lines = self.listing(stage, "").lines
        numbers = (
            n
            for first, last in kernel.spans
            for n in range(max(first, 1), min(last, len(lines)) + 1)
        )
        return next((n for n in numbers if _ARITHMETIC.search(lines[n - 1])), None)

    def _time(self, seconds: float | None, key: tuple[str, object]) -> str:
        if not seconds:
            return ""
        about = "≈ " if key in self._heat.estimated else ""
        return f"{about}{precise(seconds)}, {percent(seconds / self._heat.whole)} of the call"

    def _details(self, stage: str, node: Node, located: Node) -> Element:
        location = located.location
        facts: dict[str, Child] = {
            "type": node.type and el("code", node.type),
            "arguments": node.arguments and el("code", shorten(node.arguments, 300)),
            "schema": node.schema and el("code", node.schema),
            "fused": (
                el("span.chips", *(chip(short_op(op)) for op in dict.fromkeys(node.fused)))
                if node.fused
                else None
            ),
            **_kernel_facts(node.kernel),
            "Triton": triton_link(self._compilation.id, stage, node),
            "time": self._time(self._heat.nodes.get(stage, {}).get(node.name), (stage, node.name)),
            "module": node.module and el("code", node.module),
            "source": quoted(location),
            "note": node.note,
            "not fused": Kernels(self._compilation, stage).around(node),
            **self.steps.facts(stage, node.name),
        }
        if holder := self._expression(stage):
            fetch = f"{holder}.node({node.name!r})"
            copy = el("button.tool", "copy", type="button", data_copy=fetch)
            facts["python"] = el("span", el("code", fetch), " ", copy)
        what = "a launch" if node.kernel else node.op or node.kind
        tone = {"failed": "error", "fallback": "recompile"}.get(node.mark, "plain")
        return el(
            ".details",
            el(
                ".heading",
                el("b", node.label or node.name),
                el("span.dim", f"{what} in {stage}"),
                chip(node.mark, tone) if node.mark else None,
            ),
            el("dl.facts", *(el("div", el("dt", k), el("dd", v)) for k, v in facts.items() if v)),
        )


def lines_of(node: Node) -> list[Line]:
    """The line that made a node, and the lines that called it."""
    own = [(node.location.file, node.location.line)] if node.location else []
    return list(dict.fromkeys([*own, *node.stack]))


def _kernel_facts(kernel: Kernel | None) -> dict[str, Child]:
    if kernel is None:
        return {}
    kinds = {KernelKind.LIBRARY: "library call", KernelKind.USER: "your Triton kernel"}
    hints = (f"{axis}=" * (not axis.isdigit()) + f"{n:,}" for axis, n in kernel.size_hints.items())
    tuning = [
        kernel.choice,
        f"{wording.duration(kernel.seconds)} per launch" * bool(kernel.seconds),
        f"tuned in {wording.duration(kernel.tuning_seconds)}" * bool(kernel.tuning_seconds),
    ]
    return {
        "kind": kinds.get(kernel.kind, str(kernel.kind)),
        "size hints": ", ".join(hints),
        "variants": ", ".join(kernel.variants),
        "runs in": kernel.within and el("code", kernel.within),
        "autotuner": " · ".join(filter(None, tuning)),
    }


def _stage_listing(stage: Stage) -> Listing:
    spans = [(first, last, node) for node in stage.nodes for first, last in node.spans]
    lines = stage.text.rstrip("\n").split("\n")
    targets, badges = {}, {}
    # The narrowest span wins a line, and an operation wins over the inputs that share it.
    for first, last, node in sorted(spans, key=lambda s: (s[0] - s[1], s[2].kind == NodeKind.OP)):
        targets.update(dict.fromkeys(range(first, min(last, len(lines)) + 1), node.name))
        if node.mark in ("failed", "fallback"):
            badges[first] = node.mark
    return Listing(lines, stage.language, targets, badges, owners=own_statements.owners(stage))


def _search_words(stages: dict[str, Stage]) -> dict[tuple[str, str], dict[str, None]]:
    """For each node, the module classes and the ops behind it, also spelt as `layernorm`."""
    found: dict[tuple[str, str], dict[str, None]] = {}
    for name, stage in stages.items():
        for node in stage.nodes:
            words = dict.fromkeys(node.classes)
            if node.kind == NodeKind.OP:
                op = short_op(node.op)
                words |= dict.fromkeys([op, op.replace("_", "")])
                # A saved value that a backward graph takes is no work of the module's.
                for origin in node.origins:
                    words |= found.get(origin, {})
            found[name, node.name] = words
    return found
