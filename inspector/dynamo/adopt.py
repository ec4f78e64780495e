"""Compilations for cache entries that were built before the recording began."""

import functools
import gc
from collections import deque
from collections.abc import Iterator
from importlib import import_module
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch

from inspector.dynamo import capture, graph_facts
from inspector.dynamo.captured import Captured, recall, remember
from inspector.dynamo.entries import backend_name
from inspector.dynamo.evaluate import Scope
from inspector.dynamo.naming import frame_aliases, resumed_code
from inspector.model import Compilation
from inspector.observe import hub, sources
from inspector.parsing.fx_text import devices
from inspector.parsing.names import user_name

UNSEEN = (
    "Some graphs were compiled before recording began. Their compile time, graph breaks and "
    "AOTAutograd stages were not observed."
)
_MACHINERY = ("torch._dynamo", "torch._functorch", "torch._inductor", "torch._compile")


def function_name(code: CodeType) -> str:
    whole = resumed_code(code)
    name = whole.co_qualname.rpartition("<locals>.")[2]
    return name if whole is code else f"{name} after line {code.co_name.rpartition('_')[2]}"


def new_compilation(
    compile_id: str, function: str, code: CodeType, backend: object, captured: Captured
) -> Compilation:
    compilation = Compilation(compile_id, function, backend=backend_name(backend))
    compilation.location = sources.locate(code.co_filename, code.co_firstlineno)
    compilation.modes = captured.ambient.modes if captured.ambient else ()
    graph_facts.keep_sources(captured, {code.co_filename})
    capture.attach(captured, compilation)
    return compilation


def name_symbols(captured: Captured) -> dict[str, str]:
    return {symbol: user_name(of, captured.aliases) for symbol, of in captured.symbols.items()}


def find_mutations(compilation: Compilation, graph_module: Any, captured: Captured) -> None:
    with hub.contained("Finding mutations"):
        # By name: fx builds on this package, so it cannot be imported from here.
        import_module("inspector.fx.mutations").attach(compilation, graph_module, captured)


def adopt(
    code: CodeType, entry: Any, function: str, local_values: dict[str, Any]
) -> tuple[Compilation, Captured]:
    """All that can still be known. `captured.ambient` is None if the compile was never seen."""
    captured = recall(code, entry)
    leftovers = list(_leftovers(entry))
    graph_module = next((x for x in leftovers if isinstance(x, torch.fx.GraphModule)), None)
    if captured is None:
        captured = Captured(guard_tree=str(entry.guard_manager))
        captured.aliases = frame_aliases(code, Scope(local_values, {}))
        remember(captured, code, str(entry.compile_id), entry.code)
        if graph_module is not None:
            _read_graph(captured, graph_module)
        for leftover in leftovers:
            _read_inductor_output(captured, leftover)
    compilation = new_compilation(str(entry.compile_id), function, code, entry.backend, captured)
    compilation.symbols = name_symbols(captured)
    compilation.device = ", ".join(devices("".join(captured.texts.values())))
    if graph_module is not None:
        find_mutations(compilation, graph_module, captured)
    return compilation, captured


def _read_graph(captured: Captured, graph_module: Any) -> None:
    captured.texts["dynamo"] = graph_facts.printed(graph_module)
    graph_facts.snapshot(captured, "dynamo", graph_module)
    for node in graph_module.graph.find_nodes(op="placeholder"):
        value = node.meta.get("example_value")
        source = captured.facts["dynamo"][node.name].source or node.name
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else ()
        for dim, size in sizes:
            if isinstance(size, torch.SymInt):
                captured.symbols.setdefault(str(size), f"{source}.size()[{dim}]")


def _read_inductor_output(captured: Captured, leftover: object) -> None:
    code = getattr(leftover, "source_code", None) if _is_machinery(leftover) else None
    if isinstance(code, str) and (stage := captured.stage_of("inductor_output_code", code)):
        captured.texts.setdefault(stage, code)
        if graph := getattr(leftover, "inductor_post_grad_graph_str", None):
            captured.texts.setdefault(stage.replace("kernels", "inductor"), graph)


def _is_machinery(thing: object) -> bool:
    owner = thing if isinstance(thing, type) else type(thing)
    return owner.__module__.startswith(_MACHINERY)


def _leftovers(entry: Any) -> Iterator[object]:
    """What the compiled function's closures still hold, nearest first."""
    namespace = entry.guard_manager.global_scope["G"]
    names = [name for name in entry.code.co_names if name.startswith("__compiled_fn")]
    pending = deque(namespace[name] for name in names if name in namespace)
    seen: dict[int, object] = {}
    while pending and len(seen) < 5000:
        thing = pending.popleft()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        yield thing
        kind = type(thing)
        if kind is FunctionType:
            pending += [*(thing.__closure__ or ()), *vars(thing).values()]
            if thing.__code__.co_filename.startswith("<") or "__name__" not in thing.__globals__:
                # AOTAutograd generates wrappers that keep what they wrap in their globals.
                pending += [thing.__globals__.get(name) for name in thing.__code__.co_names]
        elif kind in (CellType, MethodType, functools.partial, list, tuple):
            pending += gc.get_referents(thing)[:64]
        elif _is_machinery(thing) and not issubclass(kind, torch.nn.Module):
            pending += list(getattr(thing, "__dict__", {}).values())
