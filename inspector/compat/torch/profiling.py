"""The private names that timing needs."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

from inspector.observe.upstream import Private

run_graph = Private("torch._inductor.output_code", "CompiledFxGraph.__call__")
_metrics = Private("torch._dynamo.utils", "get_compilation_metrics")


def wrapper_of(graph: Any) -> tuple[str, str, str]:
    """The source of a compiled graph's wrapper, the name of its file, and the graph's device."""
    kind = min(set(graph.device_types) - {"cpu", "meta"}, default="cpu")
    indices = [] if kind == "cpu" else sorted(graph.device_idxs)[:1]
    return graph.source_code, f"{graph.cache_key}.py", ":".join([kind, *map(str, indices)])


def variables(frame: FrameType) -> Any:
    return frame.f_locals


def called_module(frame: FrameType) -> Any:
    """The module, if this is the frame in which a module runs its hooks and its `forward`."""
    return frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None


def calls_operator(frame: FrameType) -> bool:
    """Whether this is a call through `torch.ops`, as of a custom operator."""
    return frame.f_code.co_qualname in ("OpOverload.__call__", "OpOverloadPacket.__call__")


def backward_roots(frame: FrameType) -> Any:
    """The tensors that a backward pass starts from, if this is the frame that runs it."""
    is_engine = frame.f_code.co_name == "_engine_run_backward"
    return frame.f_locals[frame.f_code.co_varnames[0]] if is_engine else ()


def autograd_nodes(roots: Any) -> Iterator[tuple[Any, int]]:
    """Each node behind some tensors, with the sequence number of its forward operation."""
    pending: list[Any] = [getattr(each, "grad_fn", None) for each in roots]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (each for each, _ in node.next_functions)
            if node.next_functions:
                yield node, int(node._sequence_nr())


def compile_seconds(compile_id: str) -> float:
    """What torch remembers of a compile that no recording saw, its backward graph's included."""
    known = [each for each in _metrics() if str(each.compile_id) == compile_id]
    latest = {bool(each.is_forward): each for each in known if not each.is_runtime}
    return float(sum(each.duration_us or 0 for each in latest.values())) / 1e6
