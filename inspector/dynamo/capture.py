"""Listening to torch's structured trace, the stream that `TORCH_TRACE` writes to a file."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from inspector.dynamo import graph_facts
from inspector.dynamo.captured import Captured
from inspector.model import Compilation
from inspector.model.compilation import Detail
from inspector.observe import hub
from inspector.observe.upstream import Private
from inspector.parsing.fx_text import devices

_trace_log = Private("torch._logging._internal", "trace_log")


@dataclass(slots=True)
class Event:
    name: str
    data: Any
    payload: str | None
    #: Empty outside dynamo's compiles.
    compile_id: str
    attempt: int


class _Listener(logging.Handler):
    def __init__(self, receive: Callable[[Event], None]) -> None:
        super().__init__()
        self.receive = receive

    def handle(self, record: logging.LogRecord) -> bool:
        # An exception here would fail the user's compile.
        with hub.contained("Reading torch's trace"):
            metadata: dict[str, Any] = record.__dict__["metadata"]
            name = next(iter(metadata))
            if name != "chromium_event" and not name.startswith(("describe_", "str")):
                data = metadata[name]
                name = data["name"] if name in ("artifact", "graph_dump") else name
                payload, attempt = record.__dict__["payload"], metadata.get("attempt", 0)
                self.receive(Event(name, data, payload, _compile_id(metadata), attempt))
        return True


def _compile_id(metadata: dict[str, Any]) -> str:
    if "frame_id" not in metadata:
        return ""
    autograd = metadata.get("compiled_autograd_id")
    prefix = "" if autograd is None else f"!{autograd}/"
    return f"{prefix}{metadata['frame_id']}/{metadata.get('frame_compile_id')}"


@contextmanager
def listen(receive: Callable[[Event], None]) -> Iterator[None]:
    logger, listener = _trace_log.get(), _Listener(receive)
    try:
        # First in line: torch's own idle handler removes itself mid-loop, which skips the next.
        logger.handlers = [listener, *logger.handlers]
        yield
    finally:
        logger.handlers = [handler for handler in logger.handlers if handler is not listener]


def absorb(event: Event, captured: Captured, compilation: Compilation) -> Any:
    """Files a stage's text with the facts that only live objects have. Returns its graph."""
    stage = captured.stage_of(event.name, event.payload or "")
    if not captured.take(event.name, event.payload):
        return None
    compilation.disk_cache = captured.disk_cache
    compilation._refresh()
    if stage is None:
        return None
    graph_module = None
    compilation.device = compilation.device or ", ".join(devices(event.payload or ""))
    with hub.contained("Linking stages exactly"):
        if stage.endswith("kernels"):
            captured.buffer_origins[stage] = graph_facts.scheduler_origins()
        elif (graph_module := graph_facts.emitted_graph(stage)) is not None:
            graph_facts.snapshot(captured, stage, graph_module)
    return graph_module


def attach(captured: Captured, compilation: Compilation) -> None:
    compilation.sources = captured.sources
    compilation._add_step(captured.build)
    hub.defer(compilation, "Reading schemas", _add_schemas)


def _add_schemas(detail: Detail) -> None:
    nodes = [node for stage in detail.stages.values() for node in stage.nodes]
    schemas = {op: graph_facts.schema_of(op) for op in {n.op for n in nodes} if op.count(".") == 2}
    for node in nodes:
        node.schema = node.schema or schemas.get(node.op, "")


@contextmanager
def capture(compilation: Compilation) -> Iterator[Captured]:
    """Gathers the stages of a compile that this thread runs outside dynamo."""
    captured, thread = Captured(), threading.get_ident()

    def receive(event: Event) -> None:
        if threading.get_ident() == thread:
            absorb(event, captured, compilation)

    attach(captured, compilation)
    with listen(receive):
        yield captured
