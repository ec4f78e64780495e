"""All that we ask of a device: which there are, waiting, events, capture, memory and random state.

It goes through `torch.accelerator`, and names each device by its index.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch

from inspector.errors import InspectorError
from inspector.settings import settings

#: Nothing is queued for these.
HOST = ("cpu", "meta")


def accelerator() -> str | None:
    """The type of this machine's accelerator, such as `cuda`, `mps` or `xpu`."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found else None


def present() -> list[str]:
    """The devices of this machine. `meta` holds shapes and no data."""
    kind = accelerator()
    indices = range(torch.accelerator.device_count()) if kind else ()
    return ["cpu", *(f"{kind}:{index}" for index in indices), "meta"]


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
    if parsed.type in HOST and not parsed.index:
        return torch.device(parsed.type)
    if parsed.index is None and parsed.type == accelerator():
        parsed = torch.device(parsed.type, torch.accelerator.current_device_index())
    if str(parsed) not in choices:
        raise InspectorError(f"The device {str(wanted)!r} is not present. {listing}")
    return parsed


def doing_the_work(devices: Iterable[torch.device]) -> str:
    """The first of these that is not the CPU, or else `cpu`."""
    return min((str(each) for each in devices if each.type != "cpu"), default="cpu")


def waiter() -> Callable[[], None]:
    """What waits for each device that holds memory of this process. It is quick enough to time.

    To wait for any other would start it, and take its memory from whoever uses it.
    """
    indices = range(torch.accelerator.device_count())
    used = [
        each for each in indices if len(indices) == 1 or torch.accelerator.memory_reserved(each)
    ]

    def wait() -> None:
        for index in used:
            torch.accelerator.synchronize(index)

    return wait


def event(device: torch.device) -> Any:
    """A mark in the device's queue. None during the capture of a graph, which a wait would end."""
    if is_capturing(device):
        return None
    mark = torch.Event(device, enable_timing=True)
    mark.record(torch.accelerator.current_stream(device))
    return mark


def is_capturing(device: torch.device) -> bool:
    if asks := getattr(torch.accelerator.current_stream(device), "is_capturing", None):
        return bool(asks())
    # Before torch 2.12, only the module of the device's type can tell, and only of the current one.
    with torch.accelerator.device_index(device.index):
        return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())


def cache_bytes(device: torch.device) -> int:
    """The size of its last level of cache. 0 if it does not say."""
    read = getattr(torch.get_device_module(device), "get_device_properties", None)
    properties = read(device) if read else None
    sizes = (getattr(properties, name, 0) for name in ("L2_cache_size", "last_level_cache_size"))
    return int(max(sizes))


def records_graphs(kind: str) -> bool:
    """Whether inductor can record and replay the launches on this type of device."""
    return kind == "cuda"


def may_hold_graphs() -> bool:
    """Whether such a device has been started. Asking starts none."""
    return bool(torch.cuda.is_initialized())


def graph_classes() -> list[type]:
    """The classes with which a program captures and replays launches itself."""
    homes = (torch.cuda, "CUDAGraph"), (torch.xpu, "XPUGraph"), (torch.accelerator, "Graph")
    return [getattr(module, name) for module, name in homes if hasattr(module, name)]


def has_tf32(kind: str) -> bool:
    return kind == accelerator() == "cuda" and torch.cuda.get_device_capability() >= (8, 0)


def uses_tf32(operation: str, operands: list[torch.Tensor]) -> bool:
    """Whether an ATen operation may round to TF32: convolutions by default, products on request."""
    if not any(each.is_cuda and each.dtype == torch.float32 for each in operands):
        return False
    if operation in ("mm", "addmm", "bmm", "baddbmm"):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return "convolution" in operation and torch.backends.cudnn.conv.fp32_precision == "tf32"


def peak_bytes(call: Callable[[], object], kind: str) -> int:
    """The most that the call has allocated at a time on this type of device.

    The profiler counts it, since the allocator's own peak belongs to the user's program.
    """
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [each for each in profile.kineto_results.events() if each.nbytes()]
    own = (each for each in events if each.device_type().name.lower() == kind)
    sizes = (each.nbytes() for each in sorted(own, key=lambda each: each.start_ns()))
    return int(max(accumulate(sizes, initial=0)))


@contextmanager
def random_state_restored() -> Iterator[None]:
    """For the CPU and every device."""
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        found = torch.accelerator.current_accelerator()
        module: Any = torch.get_device_module(found) if found else None
        if hasattr(module, "is_initialized") and not module.is_initialized():
            # Reading a state would start the driver, which a program that forks cannot afford.
            stack.callback(_rewind, module)
        elif module and module.is_available():
            for index in range(module.device_count()):
                stack.callback(module.set_rng_state, module.get_rng_state(index), index)
        yield


def _rewind(module: Any) -> None:
    """The driver was started inside the block, so nothing had been drawn before it."""
    for generator in module.default_generators if module.is_initialized() else ():
        generator.manual_seed(generator.initial_seed())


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
