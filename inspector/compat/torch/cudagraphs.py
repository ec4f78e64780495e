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

    for logger in map(logging.getLogger, _LOGGERS):
        # A filter, since a handler would change where the message is printed.
        patches.callback(logger.removeFilter, listen)
        logger.addFilter(listen)
