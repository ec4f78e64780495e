"""Snapshots of live FX graphs and of inductor's scheduler, taken while torch prints them."""

from typing import Any

import torch

from inspector.compat.torch import node_stacks
from inspector.compat.torch.private import schema_of
from inspector.observe import sources
from inspector.observe.upstream import Private
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.graph_links import NodeFacts
from inspector.torch_trace.kernel_links import Step
from inspector.torch_trace.parsers.stacks import frames

_inductor_state = Private("torch._inductor.virtualized", "V")


def printed(module: Any) -> str:
    """A graph as torch prints it in its trace."""
    return str(module.print_readable(print_output=False, include_stride=True, include_device=True))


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
        stacks = list(map(frames, traces))
        chosen = [*map(sources.users_frame, stacks), *(stack[0] for stack in stacks if stack)]
        artifacts.keep_sources({frame[0] for frame in chosen if frame})


def _dynamo_facts(node: Any) -> NodeFacts:
    meta = node.meta
    if node.op == "placeholder":
        name = getattr(getattr(meta.get("grapharg"), "source", None), "name", "")
        source = str(name() if callable(name) else name)
        is_parameter = isinstance(meta.get("example_value"), torch.nn.Parameter)
        return NodeFacts(source=source, is_parameter=is_parameter)
    modules = meta.get("nn_module_stack")
    innermost = next(reversed(modules.values()))[0] if modules else ""
    return NodeFacts(meta.get("stack_trace") or node_stacks.printed(node), innermost)


def schedule() -> list[Step]:
    """The steps of the graph that inductor is writing now, in the order of their launches."""
    scheduler = getattr(_inductor_state.get().graph, "scheduler", None)
    if scheduler is None:
        return []
    steps = []
    for group in scheduler.nodes:
        operations = [each.node for each in group.get_nodes() if each.node is not None]
        if all(each.is_no_op() for each in operations):
            continue
        nodes = [node for each in operations for node in each.origins]
        if group.is_extern():
            # A library call also claims the earlier nodes that made its operands.
            nodes = sorted(nodes)[-1:]
        # The wrapper writes the result of a mutation under the name of what it mutates.
        buffers = [scheduler.mutation_real_name.get(b, b) for b in group.get_buffer_names()]
        steps.append(Step(buffers, [node.name for node in nodes], group.is_extern()))
    return steps


def lowered_stack() -> list[tuple[str, int]]:
    """The frames behind the node that inductor is lowering now, outermost first."""
    node = getattr(_inductor_state.get().graph, "current_node", None)
    return frames(getattr(node, "stack_trace", None) or "")


def schema_text(op: str) -> str:
    """The schema of an operator that is printed as `aten.add.Tensor`."""
    namespace, _, rest = op.partition(".")
    packet, _, overload = rest.partition(".")
    found = getattr(getattr(getattr(torch.ops, namespace, None), packet, None), overload, None)
    return str(schema_of(found) or "")
