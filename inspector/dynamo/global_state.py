"""The settings around a call, and how they differ from those of a cache entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from inspector.causes.values import Settings, described, setting_changes
from inspector.compat.torch import callables, frames, private
from inspector.model import Cause, CauseKind, Path, Root
from inspector.model.compilation import MATMUL_PRECISION
from inspector.torch_trace.parsers.guards import RawGuard, parse_state, parse_tensor
from inspector.torch_trace.parsers.names import MODE

_DEVICE_MODE = "DeviceContext"


@dataclass(frozen=True)
class GlobalState:
    settings: Settings
    inference: bool
    modes: tuple[str, ...]
    device: str
    #: The device of `with torch.device(...)`, which is a mode.
    mode_device: str = ""


def mode_names() -> tuple[str, ...]:
    return tuple(type(mode).__name__ for mode in private.mode_stack())


def current() -> GlobalState:
    devices = [str(m.device) for m in private.mode_stack() if type(m).__name__ == _DEVICE_MODE]
    settings = parse_state(f" against {private.state_guard().__getstate__()}")
    inference, default = torch.is_inference_mode_enabled(), repr(private.default_device.get())
    return GlobalState(settings, inference, mode_names(), default, "".join(devices[-1:]))


def unguarded(wrapper: FrameType | None) -> dict[str, str]:
    """The settings of a running call that `current` leaves out, or does not tell apart."""
    backends: Any = torch.backends
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set for each backend apart.
        on_cuda, on_cpu = (each.matmul.fp32_precision for each in (backends.cuda, backends.mkldnn))
        precision = f"{on_cuda} on CUDA, {on_cpu} on the CPU"
    found = {
        MATMUL_PRECISION: precision,
        "`torch.backends.cudnn.benchmark`": str(backends.cudnn.benchmark),
        "cuDNN's float32 precision": backends.cudnn.conv.fp32_precision,
    }
    if wrapper is not None:
        found["`fullgraph`"] = str(callables.options_of(frames.compiled_callable(wrapper))[1])
    return found


class Fingerprints:
    def __init__(self) -> None:
        #: Torch's guard on the settings, and its text. Checking is far quicker than printing.
        self._last: tuple[Any, str] = None, ""

    def current(self) -> object:
        """Equal only under equal settings, and quick. None while there are modes."""
        if private.mode_stack():
            return None
        guard, state = self._last
        if guard is None or not guard.check():
            guard = private.state_guard()
            self._last = guard, (state := guard.__getstate__())
        keys = private.included_keys().raw_repr(), private.excluded_keys().raw_repr()
        return state, keys, torch.is_inference_mode_enabled(), private.default_device.get()


def from_guards(guards: Sequence[RawGuard]) -> GlobalState:
    """The settings of an entry whose compile was not seen."""
    by_kind = {guard.kind: guard.code for guard in guards}
    state = parse_state(by_kind.get("GLOBAL_STATE", ""))
    tensors = [tensor for guard in guards if (tensor := parse_tensor(guard.code))]
    autograd = any(key.startswith("Autograd") for tensor in tensors for key in tensor.keys)
    inference = bool(tensors) and not autograd and not state.get((CauseKind.GRAD_MODE, "grad mode"))
    modes = {
        guard.source: guard.value_type.rpartition(".")[2]
        for guard in guards
        if guard.source.startswith(MODE) and guard.source.endswith(")")
    }
    device = by_kind.get("DEFAULT_DEVICE", "== None").rpartition("== ")[2]
    return GlobalState(state, inference, tuple(modes[source] for source in sorted(modes)), device)


def changes(before: GlobalState, after: GlobalState) -> list[Cause]:
    causes = setting_changes(before.settings, after.settings, "___check_global_state()")
    if before.inference != after.inference:
        # Inference mode also turns grad mode off, which is then no change of its own.
        causes = [cause for cause in causes if cause.kind != CauseKind.GRAD_MODE]
        path = Path(Root.SETTING, "inference mode")
        causes.append(Cause.of(CauseKind.INFERENCE_MODE, path, before.inference, after.inference))
    if before.modes != after.modes:
        path, stacks = (
            Path(Root.SETTING, "the __torch_function__ mode stack"),
            map(_stack_text, (before, after)),
        )
        guard = "___check_torch_function_mode_stack()"
        causes.append(described(CauseKind.FUNCTION_MODE, path, *stacks, guard=guard))
    elif before.device != after.device:
        path, devices = (
            Path(Root.SETTING, "the default device"),
            map(_device_text, (before.device, after.device)),
        )
        guard = f"utils_device.CURRENT_DEVICE == {before.device}"
        causes.append(described(CauseKind.GLOBAL_STATE, path, *devices, guard=guard))
    return causes


def _device_text(device: str) -> str:
    index = device.partition("index=")[2].rstrip(")")
    return device.split("'")[1] + (index and f":{index}") if "'" in device else "unset"


def _stack_text(state: GlobalState) -> str:
    default = f"{_DEVICE_MODE} (default device {state.mode_device or 'set'})"
    return ", ".join(default if m == _DEVICE_MODE else m for m in state.modes) or "empty"
