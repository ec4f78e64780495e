"""CUDA graphs: hearing of skips that torch's trace leaves out, and keeping our own apart."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from inspector import devices
from inspector.compat.torch import callables, private
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.torch_trace.parsers.cudagraphs import PREFIX

# Torch 2.10 logs to the first. Asking for a logger by its name imports nothing.
_LOGGERS = [f"torch._inductor.cudagraph_utils.__{name}" for name in ("perf_hints", "cudagraphs")]


class Trees:
    """Inductor's trees of CUDA graphs, as a set that can take the place of the one in use.

    The graphs of a tree share their memory, so a replay of ours would overwrite the user's results.
    """

    #: The innermost set that stands in the place of the user's.
    current: ClassVar["Trees | None"] = None

    def __init__(self, *, is_users: bool = False) -> None:
        """`is_users` says that the user's program runs in it, and may hold its results."""
        self.is_users = is_users
        self._own: dict[int, Any] = {}
        self._step: int | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        others, step, outer = _swap_trees(self._own), _swap_step(self._step), Trees.current
        Trees.current = self
        try:
            yield
        finally:
            self._own, Trees.current = _swap_trees(others), outer
            if not self.is_users:
                self._step = _swap_step(step)

    def close(self) -> None:
        """Frees the graphs. Their outputs hold them in a cycle that Python cannot collect."""
        if not self.is_users:
            for manager in _managers(self._own):
                manager.shutdown()
        self._own, self._step = {}, None


def _upstream(name: str) -> Any:
    """None until torch has needed the module."""
    return getattr(sys.modules.get("torch._inductor.cudagraph_trees"), name, None)


def _trees() -> dict[int, Any]:
    return getattr(_upstream("local"), "tree_manager_containers", {})


def _managers(trees: dict[int, Any]) -> list[Any]:
    return [each.tree_manager for each in trees.values() if each.tree_manager]


def _swap_trees(new: dict[int, Any]) -> dict[int, Any]:
    """In place, since autograd's threads hold the same dict."""
    by_device = _trees()
    old = dict(by_device)
    by_device.clear()
    by_device.update(new)
    return old


def _swap_step(new: int | None) -> int:
    """The count of `cudagraph_mark_step_begin`. Once it is not 0, only a mark starts a step."""
    box = _upstream("MarkStepBox")
    old = int(getattr(box, "mark_step_counter", 0))
    if box and new is not None:
        box.mark_step_counter = new
    return old


def begin_step() -> None:
    """Lets our next call replay the graphs of our last one. It leaves the user's trees alone.

    Torch would wait for a backward pass, or for the program's mark, and record each call anew.
    A mark of our own would stop it from telling apart the compiled calls inside one of ours.
    """
    if Trees.current and not Trees.current.is_users and (trees := _trees()):
        if step := _swap_step(None):
            _swap_step(step - 1)
        for manager in _managers(trees):
            manager.set_to_running_backward()


def as_step(call: Callable[[], Any]) -> Callable[[], Any]:
    """For a call that is made again and again, and whose results are dropped."""

    def step() -> Any:
        begin_step()
        return call()

    return step if devices.may_hold_graphs() else call


def are_used_by(backend: Any) -> bool:
    """Whether a run of what this backend compiled may overwrite the results of an earlier one."""
    options = getattr(backend, "config", None)
    options = options if isinstance(options, dict) else {}
    is_asked = options.get("triton.cudagraphs", private.cuda_graphs.get())
    is_asked = is_asked or (backend is not None and callables.backend_name(backend) == "cudagraphs")
    return bool(is_asked and devices.may_hold_graphs())


def is_static(tensor: Any) -> bool:
    """Whether a copy in its place would be compiled for again, or recorded for again."""
    mark = vars(tensor).get("_dynamo_static_input_type")
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return bool(mark == "guarded" or ((mark or is_parameter) and devices.may_hold_graphs()))


def is_overwritten(error: Exception) -> bool:
    """Whether this comes of reading an output that a later run of its graph has invalidated."""
    return "output of CUDAGraphs that has been overwritten" in str(error)


def on_skip(patches: Patches, receive: Callable[[str], None]) -> None:
    def listen(record: logging.LogRecord) -> bool:
        with hub.contained("Detecting skipped CUDA graphs"):
            if hub.listening() and PREFIX.match(message := record.getMessage()):
                receive(message)
        return True

    patches.filter_logs(_LOGGERS, listen)
