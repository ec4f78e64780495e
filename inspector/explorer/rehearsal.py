"""Tries a call in eager mode before Run is pressed, to tell whether its inputs will raise."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from inspector.errors import InspectorError
from inspector.observe.values import error_text

#: A rehearsal follows each change of a control, so it is given up after this long.
MOST_SECONDS = 1.0
# Memory may grow with the square of a size, so inputs are tried only a little past those that ran.
_ALWAYS_TRIED, _MOST_GROWTH = 4096, 4


@dataclass(frozen=True, slots=True)
class Rehearsal:
    is_tried: bool
    #: What the call raised, in one line.
    error: str = ""

    @classmethod
    def failed(cls, error: Exception) -> "Rehearsal":
        return cls(
            True, str(error) if isinstance(error, InspectorError) else error_text(error, lines=1)
        )


class _OutOfTime(BaseException):
    """No `except Exception` in the user's code can catch it."""


class Deadline(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Ends a rehearsal at its first operation after the time is up."""

    def __init__(self) -> None:
        super().__init__()
        self._end = perf_counter() + MOST_SECONDS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if perf_counter() > self._end:
            raise _OutOfTime
        return func(*args, **(kwargs or {}))


def is_safe(device: torch.device, elements: int, most_run: int) -> bool:
    """On a GPU, an index that is out of range would break the device for the whole process."""
    is_small = elements <= max(_ALWAYS_TRIED, _MOST_GROWTH * most_run)
    return device.type == "meta" or (device.type == "cpu" and is_small)


def rehearse(call: Callable[[], None]) -> Rehearsal:
    try:
        with warnings.catch_warnings(action="ignore"):
            call()
    except _OutOfTime:
        return Rehearsal(is_tried=False)
    except Exception as error:
        return Rehearsal.failed(error)
    return Rehearsal(is_tried=True)
