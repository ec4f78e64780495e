"""The stages of a function on one of PyTensor's own backends: Numba, C or Python."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from inspector.compat.pytensor import c_module_file, numba_source
from inspector.model import NodeKind, Stage
from inspector.pytensor import composites
from inspector.pytensor.graph_to_stage import ApplyNode
from inspector.pytensor.source_map import SourceMap, map_source

# The rest of a module, some 500 lines, only takes the arguments apart and counts references.
_CODE_OF_OP = re.compile(r"^// Op class .*?(?=^__label_\d+:)", re.DOTALL | re.MULTILINE)
_NO_SOURCE = "Each node runs its own Python code, so no code is generated."


def backend_of(fn: Any) -> str:
    """`numba`, `c` or `python`, or else the name of the linker."""
    if hasattr(fn.vm, "jit_fn"):
        is_numba = hasattr(fn.vm.jit_fn, "py_func")
        return (
            "numba" if is_numba else type(fn.maker.linker).__name__.removesuffix("Linker").lower()
        )
    return "c" if any(map(c_module_file, getattr(fn.vm, "thunks", [fn.vm]))) else "python"


def read(fn: Any, labels: Sequence[str]) -> SourceMap:
    backend = backend_of(fn)
    function = numba_source(fn.vm.jit_fn) if backend == "numba" else None
    return map_source(fn.maker.fgraph, function, labels, inner=False, more=partial(_add_code, fn))


def _add_code(fn: Any, source_map: SourceMap, converted: list[ApplyNode]) -> None:
    backend, stages = backend_of(fn), source_map.stages
    if backend == "c":
        stages["c"] = _c_stage(fn, source_map, converted)
    elif backend == "python":
        stages["rewritten"].note = f"{stages['rewritten'].note} {_NO_SOURCE}".strip()
    if code := stages.get("c") or stages.get("funcified"):
        composites.link_inner_nodes(code, converted)


def _c_stage(fn: Any, source_map: SourceMap, converted: list[ApplyNode]) -> Stage:
    """The code of each node, from the source that PyTensor keeps beside the compiled module."""
    order = fn.maker.fgraph.toposort()
    if hasattr(fn.vm, "thunks"):
        thunks = dict(zip(fn.vm.nodes, fn.vm.thunks, strict=True))
        codes = [next(iter(_codes(thunks[node])), "") for node in order]
    else:
        codes = _codes(fn.vm)
    by_name = {source_map.applies[index,].name: code for index, code in enumerate(codes)}
    lines: list[str] = []
    nodes = [each for each in source_map.stages["rewritten"].nodes if not each.module]
    names = {each.name for each in nodes}
    for index, node in enumerate(nodes):
        first, is_op = len(lines) + 1, node.kind == NodeKind.OP
        code = by_name.get(node.name) or "// It runs through its `perform`, in Python."
        if is_op:
            lines += [f"// {node.name}", *filter(str.strip, code.splitlines()), ""]
        nodes[index] = replace(
            node,
            inputs=tuple(name for name in node.inputs if name in names),
            spans=((first, len(lines) - 1),) if is_op else (),
            origins=(("rewritten", node.name),),
        )
    for node, each in zip((n for n in nodes if n.kind == NodeKind.OP), converted, strict=True):
        ((first, last),) = node.spans
        node.statements = composites.c_statements(each, lines[first - 1 : last], first)
    return Stage("c", "\n".join(lines), nodes, "cpp")


def _codes(thunk: object) -> list[str]:
    if (module := c_module_file(thunk)) is None:
        return []
    source = Path(module).with_name("mod.cpp")
    if not source.exists():
        return ["// Its source is no longer in PyTensor's cache."]
    return _CODE_OF_OP.findall(source.read_text(encoding="utf-8", errors="replace"))
