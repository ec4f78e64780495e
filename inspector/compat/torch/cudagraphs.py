"""Hearing of CUDA graphs that are skipped when a graph runs, which torch's trace leaves out."""

import logging
from collections.abc import Callable

from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.torch_trace.parsers.cudagraphs import PREFIX

# Torch 2.10 logs to the first. Asking for a logger by its name imports nothing.
_LOGGERS = [f"torch._inductor.cudagraph_utils.__{name}" for name in ("perf_hints", "cudagraphs")]


def on_skip(patches: Patches, receive: Callable[[str], None]) -> None:
    def listen(record: logging.LogRecord) -> bool:
        with hub.contained("Noticing skipped CUDA graphs"):
            if hub.listening() and PREFIX.match(message := record.getMessage()):
                receive(message)
        return True

    patches.filter_logs(_LOGGERS, listen)
