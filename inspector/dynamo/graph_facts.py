"""Snapshots of live FX graphs and of inductor's scheduler, taken while torch prints them."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from inspector.observe import sources
from inspector.observe.upstream import Private
from inspector.parsing.artifacts import Artifacts, NodeFacts
from inspector.parsing.stacks import frames

_inductor_state = Private("torch._inductor.virtualized", "V")

# The local variable that holds each stage's graph in the function that logs it.
_HOLDERS = {"dynamo": ("gm",), "aten": ("fw_module", "gm", "fx_g"), "backward": ("bw_module",)}


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def emitter_locals() -> dict[str, Any]:
    """The variables of the function that is logging a trace artifact right now."""
    for frame in stack():
        if frame.f_code.co_name == "trace_structured" and frame.f_back is not None:
            return frame.f_back.f_locals
    return {}


def emitted_graph(stage: str) -> Any:
    """The graph module behind the text being logged; None if the text is a cache's replay."""
    variables = emitter_locals() if stage in _HOLDERS else {}
    candidates = (variables.get(name) for name in _HOLDERS.get(stage, ()))
    return next((each for each in candidates if isinstance(each, torch.fx.GraphModule)), None)


def printed(module: Any) -> str:
    """A graph as torch prints it in its trace."""
    return str(module.print_readable(print_output=False, include_stride=True, include_device=True))


def source_name(source: Any) -> str:
    name = getattr(source, "name", "")
    return str(name() if callable(name) else name)


def snapshot(artifacts: Artifacts, stage: str, graph_module: Any) -> None:
    facts = artifacts.facts[stage] = {}
    forward = {f.sequence: name for name, f in reversed(artifacts.facts.get("aten", {}).items())}
    for prefix, module in graph_module.named_modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            meta = node.meta
            sequence = meta.get("seq_nr") if node.op == "call_function" else None
            if stage == "dynamo":
                known = _dynamo_facts(node)
            elif stage == "aten":
                made_from = meta.get("from_node") or ()
                known = NodeFacts(origin=made_from[0].name if made_from else "", sequence=sequence)
            else:
                recomputed = node.name in artifacts.facts.get("aten", {})
                matching = "" if sequence is None else forward.get(sequence, "")
                known = NodeFacts(origin=node.name if recomputed else matching)
            facts[f"{prefix}.{node.name}".lstrip(".")] = known
    if stage == "dynamo":
        traces = {each.stack_trace for each in facts.values()}
        chosen = (sources.users_frame(frames(trace)) for trace in traces)
        keep_sources(artifacts, {frame[0] for frame in chosen if frame})


def keep_sources(artifacts: Artifacts, files: set[str]) -> None:
    files = files - artifacts.sources.keys()
    artifacts.sources.update(sources.read(files))
    artifacts.cells.update({file: sources.cell_number(file) for file in files})


def _dynamo_facts(node: Any) -> NodeFacts:
    meta = node.meta
    if node.op == "placeholder":
        source = source_name(getattr(meta.get("grapharg"), "source", None))
        is_parameter = isinstance(meta.get("example_value"), torch.nn.Parameter)
        return NodeFacts(source=source, is_parameter=is_parameter)
    modules = meta.get("nn_module_stack")
    innermost = next(reversed(modules.values()))[0] if modules else ""
    return NodeFacts(meta.get("stack_trace") or "", innermost)


def scheduler_origins() -> dict[str, tuple[str, ...]]:
    """For each buffer of the graph that inductor is writing now, the nodes fused to fill it."""
    scheduler = getattr(_inductor_state.get().graph, "scheduler", None)
    origins = {}
    for group in scheduler.nodes if scheduler is not None else ():
        operations = [each.node for each in group.get_nodes() if each.node is not None]
        if group.is_extern():
            # A library call also claims the nodes that made its operands.
            own = (getattr(each, "origin_node", None) for each in operations)
            names = tuple(node.name for node in own if node is not None)
        else:
            names = tuple(node.name for each in operations for node in each.origins)
        origins.update(dict.fromkeys(group.get_buffer_names(), names))
    return origins


def schema_of(op: str) -> str:
    """The schema of an operator that is printed as `aten.add.Tensor`."""
    namespace, _, rest = op.partition(".")
    packet, _, overload = rest.partition(".")
    found = getattr(getattr(getattr(torch.ops, namespace, None), packet, None), overload, None)
    return str(getattr(found, "_schema", ""))
