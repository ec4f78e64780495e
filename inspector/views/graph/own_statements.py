"""The statements that a selection has inside fused kernels."""

from collections.abc import Iterable, Mapping
from typing import Any

from inspector.analysis.units import counted
from inspector.model import Node, Stage
from inspector.views.graph.outline import title


def marks(stage: str, related: Mapping[str, Iterable[Node]]) -> dict[str, Any]:
    """What lights in place of the whole kernels. Empty if no statement is known to be its own."""
    selected = {(name, node.name) for name, nodes in related.items() for node in nodes}
    kernels = list(related[stage])
    own = {kernel.name: _lines(kernel, selected) for kernel in kernels}
    lit = [kernel for kernel in kernels if own[kernel.name]]
    if not lit:
        return {}
    spans = [(line, line) for kernel in lit for line in own[kernel.name]]
    for kernel in kernels:
        if not own[kernel.name]:
            # In a kernel whose statements are known, this is a view, and computes nothing.
            spans += kernel.spans[-1:] if kernel.statements and kernel.kernel else kernel.spans
    more = f" (1 of {len(kernels)} kernels)" if len(kernels) > 1 else ""
    count = counted(len(own[lit[0].name]), "line")
    ops = ", ".join(dict.fromkeys(lit[0].fused))
    caption = f"{count} of {title(lit[0])}" + (f", which computes {ops}" if ops else "")
    return {"spans": spans, "caption": caption + more, "body": None}


def _lines(kernel: Node, selected: set[tuple[str, str]]) -> list[int]:
    names = (name for _, name in selected.intersection(kernel.origins))
    return sorted({line for name in names for line in kernel.statements.get(name, ())})


def owners(stage: Stage) -> dict[int, tuple[str, str]]:
    """The stage and the node that each statement leads back to. The earliest node wins."""
    found: dict[int, tuple[str, str]] = {}
    for kernel in stage.nodes:
        for origin in kernel.origins if kernel.statements else ():
            for line in kernel.statements.get(origin[1], ()):
                found.setdefault(line, origin)
    return found
