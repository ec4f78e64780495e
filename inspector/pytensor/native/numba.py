"""What Numba's dispatcher knows of a function, and which nodes it leaves to Python."""

from collections.abc import Iterator, Sequence
from typing import Any

from inspector.causes import misses
from inspector.causes.misses import Miss
from inspector.compat.pytensor import nodes_in_object_mode
from inspector.model import Cause, CauseKind, Guard, Node, Path, Root
from inspector.model.values import Described
from inspector.pytensor import graphs
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Apply, Graph
from inspector.pytensor.source_map import Path as NodePath

Signature = tuple[Any, ...]

_LAYOUTS = {"C": "C-contiguous", "F": "Fortran-contiguous", "A": "not contiguous"}


def signatures(fn: Function) -> list[Signature]:
    return list(map(unpacked, fn.vm.jit_fn.signatures))


def unpacked(signature: Signature) -> Signature:
    """A function that can be cached takes `*args`, which Numba types as one tuple."""
    is_packed = len(signature) == 1 and hasattr(signature[0], "types")
    return tuple(signature[0].types) if is_packed else signature


def signature_of(inputs: Sequence[Any]) -> Signature:
    from numba import typeof

    return tuple(map(typeof, inputs))


def disk_cache(fn: Function, signature: Signature) -> str:
    stats = fn.vm.jit_fn.stats
    if stats.cache_path is None:
        return "bypass"
    return "hit" if signature in map(unpacked, stats.cache_hits) else "miss"


def _layout(kind: Any) -> str:
    return _LAYOUTS[kind.layout] + ", read-only" * (not kind.mutable)


def guards(signature: Signature, inputs: Sequence[Node]) -> list[Guard]:
    def condition(kind: Any) -> str:
        if not hasattr(kind, "layout"):
            return f"is {kind}"
        return f"is {kind.dtype} of rank {kind.ndim}, {_layout(kind)}"

    return [
        Guard(node.label, condition(kind), str(kind), node.location)
        for node, kind in zip(inputs, signature, strict=True)
    ]


def nearest(
    signature: Signature, earlier: Sequence[Signature], inputs: Sequence[Node]
) -> Miss[Signature] | None:
    return misses.nearest(
        Miss(old, [c for each in zip(old, signature, inputs, strict=True) for c in _changes(*each)])
        for old in reversed(earlier)
    )


def _changes(old: Any, new: Any, node: Node) -> list[Cause]:
    path, at = Path(Root.ARGUMENT, node.label), node.location
    if old == new:
        return []
    if hasattr(old, "layout") and hasattr(new, "layout") and _layout(old) != _layout(new):
        layouts = Described(_layout(old)), Described(_layout(new))
        return [Cause.of(CauseKind.STRIDE, path, *layouts, aspect="layout", location=at)]
    return [Cause.of(CauseKind.TYPE, path, Described(str(old)), Described(str(new)), location=at)]


def in_object_mode(fn: Function) -> list[NodePath]:
    performed = list(nodes_in_object_mode())
    return list(_matching(Graph.of(fn.maker.fgraph), performed)) if performed else []


def _matching(graph: Graph, performed: list[tuple[Any, Apply]]) -> Iterator[NodePath]:
    for index, node in enumerate(graph.nodes):
        if any(_is_alike(node, op, other) for op, other in performed):
            yield (index,)
        elif inner := graphs.inner_graph(node):
            yield from ((index, *path) for path in _matching(inner, performed))


def _is_alike(node: Apply, op: Any, other: Apply) -> bool:
    """A conversion is chosen by the Op and by the types of its inputs."""

    def types(apply: Apply, *facts: str) -> list[object]:
        return [getattr(each.type, fact, None) for each in apply.inputs for fact in facts]

    if op == node.op:
        return types(node, "dtype", "ndim") == types(other, "dtype", "ndim")
    return bool(op == graphs.core_op(node)) and types(node, "dtype") == types(other, "dtype")
