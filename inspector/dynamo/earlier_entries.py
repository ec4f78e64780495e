"""Compilations for cache entries that were built before the recording began."""

from types import CodeType
from typing import Any

import torch

from inspector.compat.torch import callables, graphs
from inspector.compat.torch.entries import Entry, is_resume, resumed_code
from inspector.dynamo import capture, held_entries
from inspector.dynamo.captured import Captured, recall, remember
from inspector.dynamo.guards.evaluate import Scope
from inspector.dynamo.guards.naming import frame_aliases
from inspector.model import Compilation
from inspector.observe import hub, sources
from inspector.ops import mutations
from inspector.torch_trace.assembler import Assembler, Compile
from inspector.torch_trace.parsers.graphs import devices
from inspector.torch_trace.parsers.stacks import resumed_name

UNSEEN = (
    "Some graphs were compiled before recording began. Their compile time, graph breaks and "
    "AOTAutograd stages were not observed."
)


def describe_frame(
    compile_: Compile, captured: Captured, code: CodeType, backend: object, function: str | None
) -> None:
    """Adds what the frame itself tells. Without `function`, it goes by the name of its code."""
    compilation = compile_.compilation
    whole = resumed_code(code).co_qualname.rpartition("<locals>.")[2]
    compilation.function = function or resumed_name(whole, code.co_name)
    if callables.is_autograd_graph(code):
        compilation.function = "backward pass"
    compilation.continues = whole if is_resume(code) and not function else ""
    compilation.backend = callables.backend_name(backend)
    compilation.location = sources.locate(code.co_filename, code.co_firstlineno)
    compilation.modes = captured.state.modes if captured.state else ()
    captured.keep_sources({code.co_filename})
    capture.add_live_steps(compile_)
    held_entries.note(compilation, code, compile_.id, captured)


def find_mutations(compile_: Compile, graph_module: Any) -> None:
    if graph_module is not None:
        with hub.contained("Finding mutations"):
            mutations.attach(compile_.compilation, graph_module, compile_.artifacts)


def read_entry(
    assembler: Assembler, code: CodeType, entry: Entry, function: str | None, values: dict[str, Any]
) -> tuple[Compilation, Captured]:
    """All that can still be known. The assembler adds the backward graph if that compiles later."""
    captured = recall(code, entry)
    graph_module, outputs = entry.leftovers()
    if captured is None:
        captured = Captured(guard_tree=entry.guard_tree())
        captured.aliases = frame_aliases(code, Scope(values, {}))
        remember(captured, code, entry.id, entry.code)
        if graph_module is not None:
            _read_graph(captured, graph_module)
        for source, graph in outputs:
            stage = captured.stage_of("inductor_output_code", source) or ""
            captured.texts.setdefault(stage, source)
            if graph:
                captured.texts.setdefault(stage.replace("kernels", "inductor"), graph)
    compile_ = assembler.open(entry.id, Compilation(entry.id, ""), captured)
    compile_.finished, compilation = True, compile_.compilation
    describe_frame(compile_, captured, code, entry.backend, function)
    compilation.dispatches, compilation.dispatches_unseen = captured.dispatches, not captured.state
    compilation.ends_at = captured.breaks[-1].origin if captured.breaks else None
    compilation.symbols = captured.named_symbols()
    compilation.device = ", ".join(devices("".join(captured.texts.values())))
    find_mutations(compile_, graph_module)
    return compilation, captured


def _read_graph(captured: Captured, graph_module: Any) -> None:
    captured.texts["dynamo"] = graphs.printed(graph_module)
    graphs.snapshot(captured, "dynamo", graph_module)
    for node in graph_module.graph.find_nodes(op="placeholder"):
        value = node.meta.get("example_value")
        source = captured.facts["dynamo"][node.name].source or node.name
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else ()
        for dim, size in sizes:
            if isinstance(size, torch.SymInt):
                captured.symbols.setdefault(str(size), f"{source}.size()[{dim}]")
