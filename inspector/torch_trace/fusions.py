"""Turns what the scheduler decided about its loops into records on the kernels that hold them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from inspector.model import Buffer, KernelKind, Loop, Node, NodeKind, Stage, Unfused, UnfusedKind
from inspector.observe.privacy import redact, shorten
from inspector.torch_trace.kernel_links import VIEWS
from inspector.torch_trace.parsers.graphs import op_name

# Torch says these whenever a read does not match a write, whatever the difference is.
_MISMATCH = re.compile(r"no shared data|memory deps did not match")
_KINDS = {
    r"intermediate nodes between|will create cycle": UnfusedKind.BETWEEN,
    r"exceeds max fusion|fusion_prevent_too_many_reads_and_writes": UnfusedKind.TOO_LARGE,
    r"Fusion will increase peak memory|Nodes are too far away": UnfusedKind.PEAK_MEMORY,
    r"score_fusion_memory_threshold": UnfusedKind.LITTLE_SHARED_DATA,
    r"numel/rnumel mismatch|nodes numel(/rnumel)? incompatibility": UnfusedKind.SIZES,
    r"tiling mismatch|invalid tiling": UnfusedKind.TILING,
    r"device mismatch": UnfusedKind.DEVICES,
    r"register spilling": UnfusedKind.REGISTERS,
    r"template (epilogue|prologue|producer|has no)|(prologue|producer) fusion": (
        UnfusedKind.TEMPLATE
    ),
    r"foreach do not|candidate (consumer|producer) .*foreach": UnfusedKind.FOREACH,
}


class Boundary(NamedTuple):
    #: Indices into `Fusions.loops`.
    first: int
    second: int
    kind: UnfusedKind
    reason: str
    buffers: tuple[Buffer, ...]
    #: False if the two only follow one another.
    is_needed: bool


class Fusions(NamedTuple):
    #: Each loop or library call, after the index of its step in the schedule.
    loops: list[tuple[int, Loop]]
    boundaries: list[Boundary]


def kind_of(reason: str, mismatch: UnfusedKind | None, is_needed: bool) -> UnfusedKind:
    """`mismatch` is how the second's reads differ from the first's writes, if they do."""
    if _MISMATCH.match(reason):
        return mismatch or (UnfusedKind.OTHER if is_needed else UnfusedKind.NO_SHARED_DATA)
    known = (kind for words, kind in _KINDS.items() if re.match(words, reason))
    return next(known, UnfusedKind.OTHER)


def annotate(launches: Mapping[int, Node], graph: Stage, fusions: Fusions) -> None:
    """`launches` holds the kernel that runs each step. Control flow has none."""
    order = {node.name: index for index, node in enumerate(graph.nodes)}
    loops: dict[str, list[Loop]] = defaultdict(list)
    places: dict[int, tuple[str, int]] = {}
    for index, (step, loop) in enumerate(fusions.loops):
        if kernel := launches.get(step):
            own = {name for _, name in kernel.origins}.intersection(loop.nodes)
            places[index] = kernel.name, len(loops[kernel.name])
            nodes = [graph.nodes[at] for at in sorted(order[name] for name in own)]
            loops[kernel.name].append(_named(loop, nodes))
    users = {n.name for n in launches.values() if n.kernel and n.kernel.kind == KernelKind.USER}
    unfused: dict[str, list[Unfused]] = defaultdict(list)
    for each in fusions.boundaries:
        if not (each.first in places and each.second in places):
            continue
        (first, first_loop), (second, second_loop) = places[each.first], places[each.second]
        between = _between(each, fusions.boundaries) if each.kind == UnfusedKind.BETWEEN else []
        record = Unfused(
            second,
            UnfusedKind.USER_KERNEL if {first, second} & users else each.kind,
            shorten(redact(each.reason), 300),
            each.buffers,
            is_first=True,
            loop=first_loop,
            other_loop=second_loop,
            between=tuple({places[index][0]: None for index in between if index in places}),
        )
        unfused[first].append(record)
        if first != second:
            mirror = replace(record, loop=second_loop, other_loop=first_loop)
            unfused[second].append(replace(mirror, other=first, is_first=False))
    for node in launches.values():
        if node.kernel and node.name in loops:
            own_loops, records = tuple(loops[node.name]), tuple(unfused[node.name])
            node.kernel = replace(node.kernel, loops=own_loops, unfused=records)


def _named(loop: Loop, nodes: Sequence[Node]) -> Loop:
    operations = [node for node in nodes if node.kind == NodeKind.OP]
    working = [node for node in operations if op_name(node.op) not in VIEWS] or operations
    ops = tuple(op_name(node.op) for node in working)
    return replace(loop, nodes=tuple(node.name for node in working), ops=ops)


def _between(boundary: Boundary, boundaries: Sequence[Boundary]) -> list[int]:
    """The loops that need the first, and that the second needs."""
    ends = range(boundary.first, boundary.second + 1)
    edges = [e for e in boundaries if e.is_needed and e.first in ends and e.second in ends]
    later, earlier = {boundary.first}, {boundary.second}
    # The edges are sorted by their start, and all of them lead forwards.
    for edge in edges:
        if edge.first in later:
            later.add(edge.second)
    for edge in reversed(edges):
        if edge.second in earlier:
            earlier.add(edge.first)
    return sorted(later & earlier - {boundary.first, boundary.second})
