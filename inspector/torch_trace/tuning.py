"""What torch logs of its autotuners, and the launches that it is about."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inspector.model import Node, Stage
from inspector.observe.limits import parse_json
from inspector.observe.privacy import shorten
from inspector.torch_trace.parsers.graphs import op_name

KERNEL_INFO = "triton_kernel_info"
_TEMPLATES = "_template_autotuning"
_CONFIGS = "CachingAutotuner.benchmark_all_configs"


@dataclass(frozen=True, slots=True)
class Tuning:
    """About the kernel of this name, or else about `op` on operands of these shapes."""

    kernel: str = ""
    op: str = ""
    shapes: tuple[str, ...] = ()
    #: None if the event does not say. Both graphs number their kernels from 0.
    is_backward: bool | None = None
    choice: str = ""
    seconds: float = 0.0
    tuning_seconds: float = 0.0


def of_kernels(payload: str, is_backward: bool) -> Iterator[Tuning]:
    """A Triton kernel's settings are logged if there was no choice, or if one was cached."""
    for name, info in parse_json(payload.encode()).items():
        if config := info.get("best_config") or info.get("only_config"):
            choice = ", ".join(f"{key}={value}" for key, value in config)
            yield Tuning(name, is_backward=is_backward, choice=shorten(choice, 300))


def of_phase(name: str, payload: str, seconds: float) -> Iterator[Tuning]:
    """For the event that ends a phase."""
    if name != _CONFIGS and not name.endswith(_TEMPLATES):
        return
    facts: dict[str, Any] = parse_json(payload.encode())["args"]
    if name == _CONFIGS:
        kernel, is_backward = str(facts.get("kernel_name")), facts.get("is_backward")
        yield Tuning(kernel, is_backward=is_backward, tuning_seconds=seconds)
    elif "autotune_choices_stats" in facts:
        best = json.loads(facts["autotune_choices_stats"])
        choice = f"{best['best_kernel']} {best.get('best_kernel_desc', '')}".strip()
        yield Tuning(
            op=name.removesuffix(_TEMPLATES),
            shapes=tuple(facts["autotune_shape"].split(", ")),
            choice=shorten(f"{choice} (the fastest of {best['num_choices']})", 300),
            seconds=float(best["best_time"]) / 1e3,
            tuning_seconds=seconds,
        )


def annotate(stages: Mapping[str, Stage], tunings: Sequence[Tuning]) -> None:
    for name in ("kernels", "backward_kernels"):
        if not (tunings and name in stages):
            continue
        graph = stages.get(name.replace("kernels", "inductor"))
        nodes = {node.name: node for node in graph.nodes} if graph else {}
        own = [each for each in tunings if each.is_backward in (None, name != "kernels")]
        for node in stages[name].nodes:
            for each in own if node.kernel else ():
                if node.kernel and (each.kernel == node.op or _computes(node, each, nodes)):
                    node.kernel = replace(
                        node.kernel,
                        choice=each.choice if each.op else node.kernel.choice or each.choice,
                        seconds=each.seconds or node.kernel.seconds,
                        tuning_seconds=each.tuning_seconds or node.kernel.tuning_seconds,
                    )


def _computes(launch: Node, tuning: Tuning, graph: Mapping[str, Node]) -> bool:
    for node in (graph[name] for _, name in launch.origins if tuning.op and name in graph):
        types = (graph[name].type for name in node.inputs if name in graph)
        shapes = (each.partition("[")[2].rstrip("]").replace(", ", "x") for each in types)
        # `packed_linear` is tuned for `_mkl_linear`, and so on.
        is_named = op_name(node.op).rpartition("_")[2] == tuning.op.rpartition("_")[2]
        # The bias of `addmm` comes first, and is logged as it is broadcast.
        if is_named and all(each in shapes for each in tuning.shapes[-2:]):
            return True
    return False
