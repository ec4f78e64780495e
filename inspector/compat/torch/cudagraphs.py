"""CUDA graphs: hearing of skips that torch's trace leaves out, and keeping our own apart."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.torch_trace.parsers.cudagraphs import PREFIX

# Torch 2.10 logs to the first. Asking for a logger by its name imports nothing.
_LOGGERS = [f"torch._inductor.cudagraph_utils.__{name}" for name in ("perf_hints", "cudagraphs")]


class Trees:
    """Inductor's trees of CUDA graphs, as a set that can take the place of the one in use.

    The graphs of a tree share their memory, so a replay of ours would overwrite the user's results.
    """

    def __init__(self) -> None:
        self._own: dict[int, Any] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        others = _swap_trees(self._own)
        try:
            yield
        finally:
            self._own = _swap_trees(others)


def _swap_trees(new: dict[int, Any]) -> dict[int, Any]:
    """In place, since autograd's threads hold the same dict."""
    local = getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "local", None)
    by_device = getattr(local, "tree_manager_containers", {})
    old = dict(by_device)
    by_device.clear()
    by_device.update(new)
    return old


def on_skip(patches: Patches, receive: Callable[[str], None]) -> None:
    def listen(record: logging.LogRecord) -> bool:
        with hub.contained("Noticing skipped CUDA graphs"):
            if hub.listening() and PREFIX.match(message := record.getMessage()):
                receive(message)
        return True

    patches.filter_logs(_LOGGERS, listen)
