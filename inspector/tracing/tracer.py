"""`trace`: the ATen graph of a function or a module, as a stage that displays."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from inspector.compat.torch import private
from inspector.compat.torch.graphs import printed
from inspector.compat.torch.private import schema_of
from inspector.model import NodeKind, Stage
from inspector.observe import excerpts, hub, sources
from inspector.observe.privacy import conceal
from inspector.ops import writes
from inspector.torch_trace.parsers.graphs import parse_graph
from inspector.tracing.annotator import mark_of
from inspector.tracing.arguments import Arguments, Signature, keywords, require_callable
from inspector.tracing.recorder import Traced, record
from inspector.tracing.transforms import decomposition_table, transform, written_inputs


def trace(
    fn: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    decompose: bool | Mapping[Any, Callable[..., Any]] = False,
    functionalize: bool = False,
    symbolic: bool = False,
) -> Stage:
    """Traces a call on fake tensors and returns the graph of its ATen operations.

    Arguments, modules and the random state are left unchanged.

    Args:
        fn: The function or module.
        *args: The positional arguments to call it with.
        kwargs: The keyword arguments to call it with.
        decompose: `True` applies torch's core ATen decompositions. A dict from operators to
            functions applies only those.
        functionalize: Replace in-place writes with new values.
        symbolic: Make the arguments' sizes symbolic. Equal sizes share a symbol, and sizes 0 and 1
            stay fixed.

    Returns:
        The graph. With `decompose` or `functionalize`, `Stage.before` is the graph without them.

    Raises:
        InspectorError: If the code cannot be traced, as when it branches on tensor data.
    """
    require_callable(fn, "trace")
    table = decomposition_table(decompose)
    fn = private.uncompiled_module(fn)
    with hub.muted():
        traced = record(fn, Arguments(Signature(fn), args, keywords(kwargs)), symbolic=symbolic)
        if not (table or functionalize or isinstance(decompose, Mapping)):
            return as_stage("aten", traced)
        stage = as_stage("aten", transform(traced, table, functionalize))
    stage.before = as_stage("before", traced)
    for new, old in zip(stage.nodes, stage.before.nodes[: len(traced.names)], strict=False):
        new.origins = (("before", old.name),)
    stage.nodes[-1].origins = (("before", stage.before.nodes[-1].name),)
    if functionalize and _writes_shared_memory(traced):
        stage.note = (
            "Some arguments share memory that is written. This graph treats them as separate "
            "tensors."
        )
    return stage


def _writes_shared_memory(traced: Traced) -> bool:
    storages = [writes.storage_of(writes.value_of(node)) for node in traced.inputs]
    counts = Counter(storages)
    return any(counts[storages[index]] > 1 for index in written_inputs(traced))


def as_stage(name: str, traced: Traced) -> Stage:
    stage = parse_graph(name, printed(traced.module))
    nodes = {node.name: node for node in stage.nodes}
    first_captured = len(traced.names) - len(traced.captured)
    for index, (live, label) in enumerate(zip(traced.inputs, traced.names, strict=True)):
        node = nodes[live.name]
        node.label = label = conceal(label)
        if index >= first_captured:
            node.kind, node.op, node.mark = NodeKind.CONSTANT, "constant", "parameter"
            node.label = label.removeprefix("self.")
    for live in traced.module.graph.nodes:
        if live.op == "call_function" and live.name in nodes:
            node, mark = nodes[live.name], mark_of(live)
            node.location = sources.locate(*mark.frame[:2]) if mark.frame else None
            node.module = conceal(mark.module)
            node.origins = tuple(("before", origin) for origin in mark.origins)
            node.schema = str(schema_of(live.target) or "")
    places = {node.location.file: node.location for node in stage.nodes if node.location}
    stage.sources = excerpts.of_stage(stage)
    for file, place in places.items():
        if place.cell is not None:  # The kernel's temporary file means nothing to the reader.
            stage.text = stage.text.replace(f"# File: {file}:", f"# File: {place.label}:")
    return stage
