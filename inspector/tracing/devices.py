"""Which devices there are, and turning the user's choice into one of them."""

import torch

from inspector.errors import InspectorError
from inspector.settings import settings


def present() -> list[str]:
    """The devices of this machine. `meta` holds shapes and no data."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    apple = ["mps"] if torch.backends.mps.is_available() else []
    return ["cpu", *(gpus if torch.cuda.is_available() else []), *apple, "meta"]


def resolve(device: "str | torch.device | None") -> torch.device:
    """`device`, or else `Inspector.device`, or else the CPU, as tensors placed there report it."""
    wanted = device if device is not None else settings.device or "cpu"
    choices = present()
    listing = f"The devices present are: {', '.join(choices)}."
    if not isinstance(wanted, str | torch.device):
        raise InspectorError(f"device must be a string or a torch.device: {wanted!r}. {listing}")
    try:
        parsed = torch.device(wanted)
    except RuntimeError:
        raise InspectorError(f"{wanted!r} is not the name of a device. {listing}") from None
    if parsed.type == "cuda" and "cuda:0" in choices:
        index = torch.cuda.current_device() if parsed.index is None else parsed.index
        if f"cuda:{index}" in choices:
            return torch.device("cuda", index)
    elif parsed.type in choices and not parsed.index:
        return torch.device("mps", 0) if parsed.type == "mps" else torch.device(parsed.type)
    raise InspectorError(f"The device {str(wanted)!r} is not present. {listing}")


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor on `device`, with the same strides wherever its elements do not overlap."""
    if tensor.device == device:
        return tensor
    moved = tensor.to(device)
    if moved.stride() == tensor.stride():
        return moved
    # `to` packs a tensor that has gaps or repeats; the graph was compiled for its own strides.
    first = tuple(slice(0, 1) if step == 0 else slice(None) for step in tensor.stride())
    spread = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    spread[first] = moved[first]
    return spread
