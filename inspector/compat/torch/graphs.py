"""Snapshots of live FX graphs and of inductor's scheduler, taken while torch prints them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from inspector.compat.torch import fusion_boundaries, fusion_verdicts, node_stacks, statements
from inspector.compat.torch.private import disk_cache_folder, inductor_state, schema_of
from inspector.observe import hub
from inspector.torch_trace import handlers, kept_links
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.graph_links import NodeFacts
from inspector.torch_trace.kernel_links import Step
from inspector.torch_trace.parsers.stacks import frames


def printed(module: Any) -> str:
    """A graph as torch prints it in its trace."""
    return str(module.print_readable(print_output=False, include_stride=True, include_device=True))


def snapshot(artifacts: Artifacts, stage: str, graph_module: Any) -> None:
    facts = artifacts.facts[stage] = {}
    provenance = _Provenance(artifacts.facts, stage)
    for prefix, module in graph_module.named_modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            name = f"{prefix}.{node.name}".lstrip(".")
            facts[name] = _dynamo_facts(node) if stage == "dynamo" else provenance.of(name, node)
    if stage == "dynamo":
        traces = {each.stack_trace for each in facts.values()}
        stacks = list(map(frames, traces))
        chosen = [*map(handlers.asking_frame, traces), *(stack[0] for stack in stacks if stack)]
        artifacts.keep_sources({frame[0] for frame in chosen if frame})


def origins(calls: dict[str, NodeFacts], nodes: dict[str, Any]) -> dict[str, str]:
    """For each node of a graph that was traced from dynamo's, the call that it came of."""
    facts: dict[str, NodeFacts] = {}
    provenance = _Provenance({"dynamo": calls, "aten": facts}, "aten")
    for name, node in nodes.items():
        facts[name] = provenance.of(name, node)
    return {name: each.origin for name, each in facts.items()}


class _Provenance:
    """Finds the origins of the nodes of `aten` or of `backward`, which must come in their order."""

    def __init__(self, facts: dict[str, dict[str, NodeFacts]], stage: str) -> None:
        self._is_backward = stage == "backward"
        self._dynamo, self._aten = facts.get("dynamo", {}), facts.get("aten", {})
        self._by_call: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, known in self._dynamo.items():
            self._by_call[known.call].append(name)
        #: The first forward node of each call, and of each of autograd's steps in it.
        self._forward: dict[tuple[tuple[str, ...], int | None], str] = {}
        for name, known in self._aten.items():
            self._add_forward(name, known)

    def _add_forward(self, name: str, known: NodeFacts) -> None:
        if known.sequence is not None:
            self._forward.setdefault((known.call, known.sequence), name)
        if known.call:
            self._forward.setdefault((known.call, None), name)

    def of(self, name: str, node: Any) -> NodeFacts:
        meta, call = node.meta, _call(node)
        sequence = meta.get("seq_nr") if node.op == "call_function" else None
        # A node that sums gradients has a leftover sequence number, but no call.
        forward = self._forward.get((call, sequence)) or self._forward.get((call, None), "")
        if self._is_backward:
            return NodeFacts(origin=name if name in self._aten else forward)
        made_from = meta.get("from_node")
        if made_from and len(call) < 2:
            origin = made_from[0].name
        elif forward and not made_from:
            # The partitioner moved this part of a gradient into the forward graph.
            origin = self._aten[forward].origin
        else:
            origin = self._inner_origin(call, meta.get("stack_trace"))
        known = NodeFacts(origin=origin, sequence=sequence, call=call)
        self._add_forward(name, known)
        return known

    def _inner_origin(self, call: tuple[str, ...], stack_trace: str | None) -> str:
        """`from_node` does not say which graph a name is in, and inner graphs reuse names."""
        alike = self._by_call[call] if call else []
        if len(alike) > 1:
            alike = [name for name in alike if self._dynamo[name].stack_trace == stack_trace]
        return alike[0] if len(alike) == 1 else ""


def _call(node: Any) -> tuple[str, ...]:
    stack = node.meta.get("fwd_source_fn_stack") or node.meta.get("source_fn_stack") or ()
    return tuple(name for name, _ in stack) if node.op.startswith("call_") else ()


def _dynamo_facts(node: Any) -> NodeFacts:
    meta = node.meta
    if node.op == "placeholder":
        name = getattr(getattr(meta.get("grapharg"), "source", None), "name", "")
        source = str(name() if callable(name) else name)
        is_parameter = isinstance(meta.get("example_value"), torch.nn.Parameter)
        return NodeFacts(source=source, is_parameter=is_parameter)
    modules = meta.get("nn_module_stack")
    innermost = next(reversed(modules.values()))[0] if modules else ""
    stack_trace = meta.get("stack_trace") or node_stacks.printed(node)
    kinds = (kind for _, kind in (modules or {}).values())
    classes = tuple(kind.__name__ for kind in kinds if isinstance(kind, type))
    return NodeFacts(stack_trace, innermost, call=_call(node), classes=classes)


def snapshot_kernels(artifacts: Artifacts, stage: str) -> None:
    """On a hit of the disk cache there is no scheduler, but an earlier run may have seen it."""
    artifacts.schedules[stage] = schedule()
    folder = Path(disk_cache_folder()).with_name(kept_links.FOLDER)
    kept_links.exchange(artifacts, stage, folder)
    graph = inductor_state.get().graph
    if (scheduler := getattr(graph, "scheduler", None)) and fusion_verdicts.of(scheduler):
        with hub.contained(fusion_verdicts.FEATURE):
            artifacts.fusions[stage] = fusion_boundaries.read(graph, _working(scheduler))


def _working(scheduler: Any) -> list[Any]:
    """The scheduler's groups that are more than a name for other buffers."""
    return [
        group
        for group in scheduler.nodes
        if not all(each.node is None or each.node.is_no_op() for each in group.get_nodes())
    ]


def schedule() -> list[Step]:
    """The steps of the graph that inductor is writing now, in the order of their launches."""
    scheduler = getattr(inductor_state.get().graph, "scheduler", None)
    if scheduler is None:
        return []
    steps = []
    for group in _working(scheduler):
        operations = [each.node for each in group.get_nodes() if each.node is not None]
        nodes = [node for each in operations for node in each.origins]
        if group.is_extern():
            # A library call also claims the earlier nodes that made its operands.
            nodes = sorted(nodes)[-1:]
        # The wrapper writes the result of a mutation under the name of what it mutates.
        buffers = [scheduler.mutation_real_name.get(b, b) for b in group.get_buffer_names()]
        names = [node.name for node in nodes]
        steps.append(Step(buffers, names, group.is_extern(), statements.drafts(group)))
    return steps


def lowered_stack() -> list[tuple[str, int]]:
    """The frames behind the node that inductor is lowering now, outermost first."""
    node = getattr(inductor_state.get().graph, "current_node", None)
    return frames(getattr(node, "stack_trace", None) or "")


def schema_text(op: str) -> str:
    """The schema of an operator that is printed as `aten.add.Tensor`."""
    namespace, _, rest = op.partition(".")
    packet, _, overload = rest.partition(".")
    found = getattr(getattr(getattr(torch.ops, namespace, None), packet, None), overload, None)
    return str(schema_of(found) or "")
