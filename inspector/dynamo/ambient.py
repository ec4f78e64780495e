"""The settings around a call, and how they differ from those of a cache entry."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from inspector.model import Cause, CauseKind
from inspector.observe.upstream import Private
from inspector.parsing.changes import state_changes
from inspector.parsing.guard_text import RawGuard, parse_state, parse_tensor

_state_guard = Private("torch._C._dynamo.guards", "GlobalStateGuard")
mode_stack = Private("torch.overrides", "_get_current_function_mode_stack")
_default_device = Private("torch.utils._device", "CURRENT_DEVICE")

_DEVICE_MODE = "DeviceContext"


@dataclass(frozen=True)
class Ambient:
    state: dict[str, Any]
    inference: bool
    modes: tuple[str, ...]
    device: str
    #: The device of `with torch.device(...)`, which is a mode.
    mode_device: str = ""


def mode_names() -> tuple[str, ...]:
    return tuple(type(mode).__name__ for mode in mode_stack())


def current() -> Ambient:
    return Ambient(
        parse_state(f" against {_state_guard().__getstate__()}"),
        torch.is_inference_mode_enabled(),
        mode_names(),
        repr(_default_device.get()),
        next((str(m.device) for m in mode_stack()[::-1] if type(m).__name__ == _DEVICE_MODE), ""),
    )


def from_guards(guards: Sequence[RawGuard]) -> Ambient:
    """The settings of an entry whose compile was not seen."""
    by_kind = {guard.kind: guard.code for guard in guards}
    state = parse_state(by_kind.get("GLOBAL_STATE", ""))
    tensors = [tensor for guard in guards if (tensor := parse_tensor(guard.code))]
    autograd = any(key.startswith("Autograd") for tensor in tensors for key in tensor.keys)
    inference = bool(tensors) and not autograd and not state.get("grad_mode")
    modes = {
        guard.source: guard.value_type.rpartition(".")[2]
        for guard in guards
        if guard.source.startswith("___get_torch_function_mode") and guard.source.endswith(")")
    }
    device = by_kind.get("DEFAULT_DEVICE", "== None").rpartition("== ")[2]
    return Ambient(state, inference, tuple(modes[source] for source in sorted(modes)), device)


def changes(before: Ambient, after: Ambient) -> list[Cause]:
    causes = [
        replace(cause, guard="___check_global_state()")
        for cause in state_changes(before.state, after.state)
    ]
    if before.inference != after.inference:
        # Grad mode goes with it.
        causes = [cause for cause in causes if cause.kind != CauseKind.GRAD_MODE]
        told = ("off", "on") if after.inference else ("on", "off")
        causes.append(Cause(CauseKind.INFERENCE_MODE, "inference mode", *told, detail="setting"))
    if before.modes != after.modes:
        old, new = (_stack_text(each) for each in (before, after))
        name = "the __torch_function__ mode stack"
        guard = "___check_torch_function_mode_stack()"
        causes.append(Cause(CauseKind.FUNCTION_MODE, name, old, new, guard=guard))
    elif before.device != after.device:
        old, new = _device_text(before.device), _device_text(after.device)
        guard = f"utils_device.CURRENT_DEVICE == {before.device}"
        causes.append(Cause(CauseKind.GLOBAL_STATE, "the default device", old, new, guard=guard))
    return causes


def _device_text(device: str) -> str:
    index = device.partition("index=")[2].rstrip(")")
    return device.split("'")[1] + (index and f":{index}") if "'" in device else "unset"


def _stack_text(ambient: Ambient) -> str:
    default = f"{_DEVICE_MODE} (default device {ambient.mode_device or 'set'})"
    return ", ".join(default if m == _DEVICE_MODE else m for m in ambient.modes) or "empty"
