"""Listening to torch's structured trace, the stream that `TORCH_TRACE` writes to a file."""

import dis
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from inspector.compat.torch import frames, graphs, private
from inspector.dynamo.passes import passes
from inspector.model import Compilation, Detail
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.assembler import Assembler, Compile
from inspector.torch_trace.events import PHASE, Event, name_of


class _Listener(logging.Handler):
    def __init__(self, receive: Callable[[Event], None]) -> None:
        super().__init__()
        self.receive = receive

    def handle(self, record: logging.LogRecord) -> bool:
        # An exception here would fail the user's compile.
        with hub.contained("Reading torch's trace"):
            metadata, payload = vars(record)["metadata"], vars(record)["payload"]
            name = name_of(metadata)
            # These describe tensors and files, which a live process can see for itself.
            if name == "str" or name.startswith("describe_"):
                return True
            if event := Event.of(name, metadata, payload or "", record.created):
                self.receive(event)
        return True


@contextmanager
def listen(receive: Callable[[Event], None]) -> Iterator[None]:
    logger, listener = private.trace_log.get(), _Listener(receive)
    try:
        # Ours goes first, because torch's idle handler removes itself and so skips the next one.
        logger.handlers = [listener, *logger.handlers]
        yield
    finally:
        logger.handlers = [handler for handler in logger.handlers if handler is not listener]


def skip_unread_records(patches: Patches) -> None:
    """Spares torch the records that we would drop, unless someone else listens too."""
    if private.describe_tensor.exists():
        patches.replace(private.describe_tensor, _without_descriptions)
    if private.disassembler.exists():
        patches.replace(private.disassembler, _without_disassembly)


def _only_we_listen() -> bool:
    return all(type(each) is _Listener for each in private.trace_log.get().handlers)


def _without_descriptions(original: Callable[..., None]) -> Callable[..., None]:
    def trace_structured(name: str, *args: Any, **kwargs: Any) -> None:
        if not (name.startswith("describe_") and _only_we_listen()):
            original(name, *args, **kwargs)

    return trace_structured


def _without_disassembly(module: Any) -> SimpleNamespace:
    """Each frame after a break holds the whole function, so the work grows as breaks squared."""
    return SimpleNamespace(**vars(module) | {"Bytecode": _Bytecode})


class _Bytecode(dis.Bytecode):
    def dis(self) -> str:
        is_unread = frames.makes_payload(sys._getframe(1)) and _only_we_listen()
        return "" if is_unread else super().dis()


def snapshot(compile_: Compile, event: Event) -> Any:
    """Adds what only live objects know to a stage that was just logged, and returns its graph."""
    texts = ((part, *each) for part in compile_.artifacts.parts for each in part.texts.items())
    held = ((part, name) for part, name, text in texts if text is event.payload)
    artifacts, stage = next(held, (compile_.artifacts, ""))
    graph_module = None
    with hub.contained("Linking stages exactly"):
        if stage.endswith("kernels"):
            graphs.snapshot_kernels(artifacts, stage)
        elif (graph_module := frames.logged_graph(stage)) is not None:
            graphs.snapshot(artifacts, stage, graph_module)
    if stage:
        passes.hand_over(artifacts, stage)
    return graph_module


def add_live_steps(compile_: Compile) -> None:
    """This process has the source files and the operators' schemas, which a log does not."""
    compile_.compilation.sources = compile_.artifacts.sources
    hub.defer(compile_.compilation, "Reading schemas", _add_schemas)


def _add_schemas(detail: Detail) -> None:
    nodes = [node for stage in detail.stages.values() for node in stage.nodes]
    schemas = {op: graphs.schema_text(op) for op in {n.op for n in nodes} if op.count(".") == 2}
    for node in nodes:
        node.schema = node.schema or schemas.get(node.op, "")


@contextmanager
def capture(compilation: Compilation) -> Iterator[Artifacts]:
    """Gathers the stages of a compile that this thread runs outside dynamo."""
    assembler, thread = Assembler(Artifacts), threading.get_ident()
    compile_ = assembler.open(compilation.id, compilation, Artifacts())
    add_live_steps(compile_)

    def receive(event: Event) -> None:
        wanted = threading.get_ident() == thread and (
            event.name == PHASE or Artifacts.takes(event.name)
        )
        if wanted and assembler.take(replace(event, compile_id=compile_.id)):
            snapshot(compile_, event)

    with listen(receive):
        yield compile_.artifacts
