"""Handing a traced graph to a `torch.compile` backend, with no dynamo in front of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.compat.torch.private import schema_of
from inspector.errors import InspectorError
from inspector.observe.values import describe
from inspector.ops.writes import bind, storage_of, tensors_in, value_of
from inspector.tracing.annotator import mark_of
from inspector.tracing.recorder import Traced, with_graph

Backend = Callable[..., Callable[..., Any]]

_LAST_STAGES = {"eager": "dynamo", "aot_eager": "aten", "inductor": "inductor"}


def find(backend: Any) -> Backend:
    if callable(backend):
        return backend  # type: ignore[no-any-return]
    if isinstance(backend, str) and backend in torch.compiler.list_backends(exclude_tags=()):
        return private.lookup_backend(backend)  # type: ignore[no-any-return]
    raise InspectorError(
        f"There is no backend {describe(backend)}. Pass 'inductor', 'aot_eager', 'eager', "
        "another name from torch.compiler.list_backends(), or a function."
    )


def by_stage(name: str, backend: Any, first: str = "dynamo") -> dict[str, Backend]:
    """Each stage on the way to the backend called `name`, with a backend that ends there."""
    names = list(_LAST_STAGES)
    earlier = names[: names.index(name)] if name in names else ["eager"]
    stages = {_LAST_STAGES[each]: find(each) for each in earlier}
    stages[_LAST_STAGES.get(name, "backend" if name in (first, "aten") else name)] = find(backend)
    return {first if stage == "dynamo" else stage: each for stage, each in stages.items()}


def runnable(traced: Traced) -> Traced:
    """A copy of the graph that turns autograd off and on where the traced function did."""
    copy = with_graph(traced, traced.module, traced.inputs)
    graph = copy.module.graph
    outer = current = torch.is_grad_enabled()
    for node in list(graph.nodes):
        if node.op not in ("call_function", "output"):
            continue
        wanted = outer if node.op == "output" else mark_of(node).grad
        if wanted != current:
            with graph.inserting_before(node):
                graph.call_function(private.set_grad_enabled.get(), (wanted,))
            current = wanted
    copy.module.recompile()
    return copy


def addresses_storage(traced: Traced) -> bool:
    """Whether an operation such as `as_strided` counts from the start of a tensor's memory."""
    return any(
        bind(node.target, node.args, node.kwargs).get("storage_offset") is not None
        for node in traced.module.graph.nodes
        if schema_of(node.target) is not None
    )


def why_not_compiled(traced: Traced, inputs: Sequence[torch.Tensor]) -> str:
    """Why a backend could get this graph wrong. Empty if it can be trusted with it."""
    values = tensors_in([value_of(node) for node in traced.module.graph.nodes])
    if any(isinstance(size, torch.SymInt) for value in values for size in value.shape):
        return "A size depends on data, and generated code would not check its bounds"
    if addresses_storage(traced) and any(each.storage_offset() for each in inputs):
        return "An operation uses an absolute storage offset, and an input has a nonzero offset"
    return ""


def compile_graph(
    backend: Backend, traced: Traced, inputs: Sequence[torch.Tensor]
) -> Callable[..., Any]:
    """The backend gets a graph of its own, since it may change it."""
    module = with_graph(traced, traced.module, traced.inputs).module
    for node in module.graph.nodes:
        # The rest refers to the fake tensors and symbols of the trace.
        node.meta = {"stack_trace": node.stack_trace} if node.stack_trace else {}
    examples = list(inputs)
    first_captured = len(inputs) - len(traced.captured)
    arguments = {storage_of(each) for each in inputs[:first_captured]}
    for index in range(first_captured, len(inputs)):
        # That an argument is also a global is no part of the key, so it must not be compiled in.
        if storage_of(inputs[index]) in arguments:
            examples[index] = inputs[index].clone()
    # Numbers that depend on data need a shape environment, and so does the disk cache.
    mode = private.fake_mode(
        shape_env=private.shape_env(), static_shapes=True, allow_non_fake_inputs=True
    )
    # Given real tensors, AOTAutograd makes their sizes symbolic and leaves it to dynamo to check
    # what it then assumes of them. No dynamo is here, so it gets fake tensors of fixed sizes.
    fakes = [mode.from_tensor(each, static_shapes=True) for each in examples]
    with private.tracing(private.tracing_context(mode)):
        return backend(module, fakes)
