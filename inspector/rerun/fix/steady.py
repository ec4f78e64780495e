"""The time of a call that compiles nothing, measured by making a run's last calls again."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import perf_counter
from types import CodeType
from typing import Any

import torch

from inspector.compat.torch import entries, private
from inspector.observe import hub

_SECONDS = 0.3
_CALLS = range(4, 300)


@dataclass
class LastCall:
    compiled: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: The state around the call that guards check.
    has_grad: bool
    is_inference: bool
    autocast: dict[str, torch.dtype]

    @classmethod
    def of(cls, compiled: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "LastCall":
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
        autocast = {each: torch.get_autocast_dtype(each) for each in devices}
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(compiled, args, dict(kwargs), *modes, autocast)

    def seconds(self) -> float | None:
        """None if the call keeps compiling, or raises. It changes the program's state for good."""
        times: list[float] = []
        built: list[CodeType] = []

        def note(_: CodeType, transformed: CodeType) -> None:
            built.extend([transformed] * entries.has_graph(transformed))

        with ExitStack() as stack, hub.muted(), suppress(Exception):
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            stack.enter_context(private.on_compiled(note))
            while len(times) < _CALLS.start or (sum(times) < _SECONDS and len(times) in _CALLS):
                times.append(self._once())
                # The first may find the program's state a little changed, and compile for that.
                if built and len(times) > 1:
                    return None
                built.clear()
        # Other work on the machine only ever adds time, so a low quantile is the steadiest.
        return sorted(times)[len(times) // 4] if len(times) >= _CALLS.start else None

    def _once(self) -> float:
        began = perf_counter()
        self.compiled(*self.args, **self.kwargs)
        if torch.cuda.is_initialized() or torch.mps.is_available():
            torch.accelerator.synchronize()
        return perf_counter() - began
