"""Marks in time: on the host, or in a device's own queue of work."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch


class Clock:
    """On a GPU a launch returns at once, so only events in its queue tell how long work took."""

    def __init__(self, device: str) -> None:
        self._device = None if device in ("cpu", "meta") else device
        self.mark: Callable[[], Any] = self._event if self._device else perf_counter

    def _event(self) -> Any:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event

    def intervals(self, marks: Sequence[Any]) -> list[float]:
        """The seconds from each mark to the next. It waits for the device."""
        if self._device is None:
            return [end - start for start, end in pairwise(marks)]
        for last in marks[-1:]:
            last.synchronize()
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
