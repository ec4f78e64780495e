"""The boundaries between kernels in words, for the Fusion tab and for a kernel's details."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from inspector.analysis.units import amount
from inspector.model import Buffer, Compilation, Location, Loop, Node, Unfused, UnfusedKind
from inspector.views.graph.outline import title
from inspector.views.markup import Child, Element, button, chip, el, left_out

_LONGEST_NAME = 44
_MOST_OPS = 5
_MOST_LINES = 3
_MOST_BUFFERS = 4
_MOST_IN_DETAILS = 8
_LABELS = {
    UnfusedKind.LIBRARY: "library call",
    UnfusedKind.USER_KERNEL: "your Triton kernel",
    UnfusedKind.SIZES: "different sizes",
    UnfusedKind.ORDER: "different order",
    UnfusedKind.INDIRECT: "indexed by data",
    UnfusedKind.BETWEEN: "a step between",
    UnfusedKind.DEVICES: "different devices",
    UnfusedKind.OTHER: "torch's reason",
}


def label(kind: UnfusedKind) -> str:
    return _LABELS.get(kind, kind.replace("_", " "))


def size(count: int | None) -> str:
    return "unknown size" if count is None else amount(count)


@dataclass(frozen=True)
class Boundary:
    """`unfused` is the record of `first`, the kernel that runs first."""

    kernels: "Kernels"
    first: Node
    unfused: Unfused

    def card(self, selected: str = "", tag: str = "") -> Element:
        """The kernel that is `selected` is not named again. `tag` goes below the bytes."""
        each, kernels = self.unfused, self.kernels
        named = {selected: "this kernel"}
        ends = [kernels.end(self.first.name, each.loop, named)]
        if each.kind != UnfusedKind.INNER_LOOPS:
            arrow = el("span.dim", "→", aria_label="then")
            named = {self.first.name: "the same function"} | named
            ends += [arrow, kernels.end(each.other, each.other_loop, named)]
        between = [kernels.link(name) for name in each.between[:_MOST_OPS]]
        between += left_out(each.between, _MOST_OPS, "kernel")
        said = each.reason if each.kind != UnfusedKind.OTHER else ""
        return el(
            ".boundary",
            el(".crossing", el("b", size(each.bytes)), tag and el(".dim", tag)),
            el(
                "div",
                el(".ends", *ends),
                el(
                    "p",
                    chip(label(each.kind)),
                    f" {each.explanation} ",
                    said and el("span.dim", "Torch: ", el("code", said)),
                ),
                el(".ends", el("span.dim", "Between them:"), *between) if between else None,
                *map(_buffer, each.buffers[:_MOST_BUFFERS]),
                *left_out(each.buffers, _MOST_BUFFERS, "buffer"),
            ),
        )


class Kernels:
    """The kernels of one stage."""

    def __init__(self, compilation: Compilation, stage: str) -> None:
        self.compilation, self.stage = compilation, compilation.stages[stage]

    @cached_property
    def _nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.stage.nodes}

    @cached_property
    def _locations(self) -> dict[str, Location]:
        graph = self.compilation.stages.get(self.stage.name.replace("kernels", "inductor"))
        return {n.name: n.location for n in graph.nodes if n.location} if graph else {}

    def boundaries(self) -> list[Boundary]:
        """Each one once, in the order of the launches."""
        records = ((n, each) for n in self.stage.nodes if n.kernel for each in n.kernel.unfused)
        return [Boundary(self, node, each) for node, each in records if each.is_first]

    def around(self, node: Node) -> Child:
        """A kernel's own boundaries, for its details."""
        found = []
        for each in node.kernel.unfused if node.kernel else ():
            if each.is_first:
                found.append(Boundary(self, node, each))
            elif other := self._nodes.get(each.other):
                turned = replace(each, other=node.name, loop=each.other_loop, other_loop=each.loop)
                found.append(Boundary(self, other, turned))
        cards = [each.card(node.name) for each in most_bytes_first(found)[:_MOST_IN_DETAILS]]
        return el("div", *cards, *left_out(found, _MOST_IN_DETAILS, "neighbour")) if cards else None

    def link(self, name: str) -> Child:
        if name not in self._nodes:
            return name
        selection = {"compilation": self.compilation.id, "stage": self.stage.name, "node": name}
        shown = title(self._nodes[name]) + "".join(re.findall(r"[#@]\d+", name))
        if len(shown) > _LONGEST_NAME:
            # The number at its end is what tells it from others.
            shown = f"{shown[: _LONGEST_NAME - 13]}…{shown[-12:]}"
        return button("link", selection, shown, title=name, data_tab="graph")

    def end(self, name: str, index: int, named: dict[str, str]) -> Element:
        """One side of a boundary: the kernel, which of its loops, and what that computes."""
        node = self._nodes.get(name)
        loops = node.kernel.loops if node and node.kernel else ()
        about = self._about(loops[index]) if 0 <= index < len(loops) else ""
        return el(
            "span",
            f"loop {index + 1} of " if len(loops) > 1 else None,
            named.get(name) or self.link(name),
            about and el("span.dim", f" ({about})"),
        )

    def _about(self, loop: Loop) -> str:
        places = [self._locations[name] for name in loop.nodes if name in self._locations]
        sizes, reduced = (
            " × ".join("?" if n is None else f"{n:,}" for n in each)
            for each in (loop.sizes, loop.reduced)
        )
        shape = ", ".join(
            filter(None, [sizes and f"size {sizes}", reduced and f"reduces {reduced}"])
        )
        ops = _last(list(dict.fromkeys(loop.ops)), _MOST_OPS) if shape else ""
        return " · ".join(filter(None, [ops, _lines(places), shape]))


def most_bytes_first(boundaries: Iterable[Boundary]) -> list[Boundary]:
    """Those of unknown size come before those that move nothing."""
    return sorted(boundaries, key=lambda b: -(0.5 if b.unfused.bytes is None else b.unfused.bytes))


def _last(items: list[str], most: int) -> str:
    return ", ".join(items if len(items) <= most else ["…", *items[-most:]])


def _lines(places: list[Location]) -> str:
    """Those in the file of the last one."""
    numbers = sorted({each.line for each in places if each.file == places[-1].file})
    if len(numbers) < 2:
        return str(places[-1]) if places else ""
    return f"{places[-1].label} lines {_last(list(map(str, numbers)), _MOST_LINES)}"


def _buffer(buffer: Buffer) -> Element:
    written = "written in any case" if buffer.is_result else "written"
    counts = f": {size(buffer.written)} {written}, {size(buffer.read)} read back"
    return el(".dim", el("code", f"{buffer.name} {buffer.type}".strip()), counts)
