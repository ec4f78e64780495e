"""Runs the user's code on made-up inputs, on which it may never end or may crash the device."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.compat.torch.private import TorchDispatchMode, pytree, schema_of
from inspector.profiling.clocks import traced

_MOST_ELEMENTS = 2**28
# On a GPU these fail by an assertion in the kernel, after which the process cannot use the device.
_ASSERTING = re.compile(
    "index|embedding|gather|scatter|take|put|nll_loss|cross_entropy|multinomial|bernoulli|one_hot"
    "|assert|repeat_interleave"
)


class TooMuch(Exception):
    """The input leads to far more work than the program's own, so it tells nothing."""


class Confinement:
    """Notes the lines of `files` that run, and ends a run that takes more than `most_steps`."""

    def __init__(self, files: Collection[str], most_steps: float = math.inf) -> None:
        self.lines: set[tuple[str, int]] = set()
        self.steps = 0
        self._files, self._most_steps = files, most_steps

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self.steps = 0

        def on_call(frame: FrameType, *_: object) -> Any:
            return on_line if frame.f_code.co_filename in self._files else None

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            if event == "line":
                self.lines.add((frame.f_code.co_filename, frame.f_lineno))
                self.steps += 1
                if self.steps > self._most_steps:
                    raise TooMuch("it does not end")
            return on_line

        private.skip_with_callees(on_call)
        private.skip_with_callees(on_line)
        with _Careful(), traced(on_call):
            yield


class _Careful(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(op)
        if schema is not None:
            first = next((each.name for each in schema.arguments), "")
            if (
                first in ("size", "end")
                and math.prod(pytree.tree_leaves(args[:1])) > _MOST_ELEMENTS
            ):
                raise TooMuch("it needs too much memory")
            if _ASSERTING.search(schema.name) and any(map(_is_on_device, pytree.tree_leaves(args))):
                # On the CPU, the same fault is an exception.
                copies = pytree.tree_map_only(torch.Tensor, _on_cpu, (args, kwargs))
                op(*copies[0], **copies[1])
        return op(*args, **kwargs)


def _is_on_device(value: Any) -> bool:
    return type(value) is torch.Tensor and value.device.type not in ("cpu", "meta")


def _on_cpu(tensor: Any) -> Any:
    return tensor.to("cpu", copy=True)
