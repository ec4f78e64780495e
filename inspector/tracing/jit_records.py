"""The `Compilation` of a graph that goes to a backend outside a recorded dynamo compile."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from inspector.compat.torch import graphs
from inspector.dynamo import global_state
from inspector.dynamo.capture import capture
from inspector.model import Compilation, Guard, NodeKind
from inspector.model.cache_keys import Key
from inspector.model.compilation import Detail
from inspector.observe import hub, sources
from inspector.observe.privacy import environment_read_once
from inspector.ops import mutations
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.wrappers import parse_kernels
from inspector.tracing import keys
from inspector.tracing.annotator import mark_of
from inspector.tracing.arguments import function_name
from inspector.tracing.recorder import Traced

#: The first stage of a `jit` compilation, where others have `dynamo`.
TRACED = "traced"

# The Python around a kernel's source.
_WRAPPING = re.compile(r"\A.*?'{3}\s*(#include[^\n]*\s*)*|\s*'{3}[^\n]*\)\s*\Z", re.DOTALL)


def new_compilation(identifier: str, fn: Any) -> Compilation:
    compilation = Compilation(identifier, function_name(fn), modes=global_state.mode_names())
    code = getattr(inspect.unwrap(getattr(fn, "forward", fn)), "__code__", None)
    if code is not None:
        compilation.location = sources.locate(code.co_filename, code.co_firstlineno)
    return compilation


def add_guards(compilation: Compilation, key: keys.Key, cells: Key) -> None:
    with environment_read_once():
        guards = [Guard(name, text) for name, text in keys.conditions(key)]
    compilation._add_step(lambda detail: detail.guards.extend(guards))
    compilation._add_step(lambda detail: setattr(detail, "key", cells))


@contextmanager
def observing(
    compilation: Compilation, module: torch.fx.GraphModule, first: str = TRACED
) -> Iterator[Artifacts]:
    """Gathers `module` as the stage `first`, and the stages that the block compiles it to."""
    with capture(compilation) as artifacts:
        with hub.contained("Reading a traced graph"):
            # It stands where dynamo's graph does, and links to the later stages in the same way.
            artifacts.take("dynamo_output_graph", graphs.printed(module))
            graphs.snapshot(artifacts, "dynamo", module)
        if first != "dynamo":
            compilation._add_step(partial(_rename, first))
        yield artifacts


def _rename(first: str, detail: Detail) -> None:
    if "dynamo" in detail.stages:
        detail.stages[first] = replace(detail.stages.pop("dynamo"), name=first)
    for stage in detail.stages.values():
        for node in stage.nodes:
            node.origins = tuple((first if s == "dynamo" else s, n) for s, n in node.origins)


def describe_trace(
    compilation: Compilation, artifacts: Artifacts, traced: Traced, note: str
) -> None:
    """Adds what only the tracer knows: the user's names, and the writes."""
    with hub.contained("Describing a traced graph"):
        facts = artifacts.facts["dynamo"]
        first_captured = len(traced.names) - len(traced.captured)
        for index, (node, name) in enumerate(zip(traced.inputs, traced.names, strict=True)):
            captured = index >= first_captured
            node.meta["is_buffer"] = name in traced.buffers
            facts[node.name] = replace(facts[node.name], source=name, is_parameter=captured)
        for node in traced.module.graph.nodes:
            if module := mark_of(node).module:
                facts[node.name] = replace(facts[node.name], source=module)
        mutations.attach(compilation, traced.module, artifacts, TRACED)
        hub.defer(compilation, "Describing a traced graph", partial(_annotate, note))


def _annotate(note: str, detail: Detail) -> None:
    detail.stages[TRACED].note = detail.stages[TRACED].note or note


def loop_nest(artifacts: Artifacts) -> str:
    """Each generated kernel and library call, or the last graph if no code was generated."""
    texts = artifacts.texts
    if "kernels" not in texts:
        return texts.get("aten") or texts.get("dynamo", "")
    lines = texts["kernels"].split("\n")
    nodes = parse_kernels("kernels", texts["kernels"]).stage.nodes
    spans = dict.fromkeys(n.spans[0] for n in nodes if n.kind == NodeKind.OP and n.spans)
    parts = (textwrap.dedent("\n".join(lines[first - 1 : last])) for first, last in spans)
    return "\n\n".join(_WRAPPING.sub("", part) for part in parts) or texts["kernels"]
