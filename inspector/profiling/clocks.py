"""Marks in time: on the host, or in a device's own queue of work."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch

from inspector import devices


class Clock:
    """On a GPU a launch returns at once, so only events in its queue tell how long work took."""

    def __init__(self, device: str) -> None:
        self.is_queued = device not in devices.HOST
        self.mark: Callable[[], Any] = perf_counter
        if self.is_queued:
            self.mark = partial(devices.event, torch.device(device))

    def intervals(self, marks: Sequence[Any]) -> list[float]:
        """The seconds from each mark to the next. It waits for the device.

        Empty if a graph was being captured, when work is only noted and takes no time.
        """
        if not self.is_queued:
            return [end - start for start, end in pairwise(marks)]
        if not marks or any(each is None for each in marks):
            return []
        marks[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(marks)]


@contextmanager
def traced(function: Any) -> Iterator[None]:
    """A debugger or a coverage tool gets its own function back afterwards."""
    before = sys.gettrace()
    try:
        sys.settrace(function)
        yield
    finally:
        sys.settrace(before)
