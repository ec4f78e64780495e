"""How fast a device copies and multiplies, as a limit for its kernels."""

from collections.abc import Callable
from functools import cache, partial

import torch

from inspector import devices
from inspector.compat.torch import private
from inspector.model.profiles import Limits
from inspector.profiling.clocks import Clock

_LEAST_BYTES, _LARGE_BYTES = 1 << 16, 1 << 26


@cache
def limits(device: str) -> Limits | None:
    """None if the device has no memory to spare for this."""
    side, clock = 768 if device == "cpu" else 4096, Clock(device)
    dtype = torch.float32 if device == "cpu" else torch.float16
    try:
        with private.no_torch_function(), private.no_autocast(), torch.no_grad():
            matrix = torch.ones(side, side, dtype=dtype, device=device)
            product = partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))
            rates = {}
            for size in copied_bytes(device):
                source, target = torch.ones(2, size // 8, dtype=torch.float32, device=device)
                rates[size] = size / _best(partial(torch.neg, source, out=target), clock)
            return Limits(2 * side**3 / _best(product, clock), rates)
    except torch.OutOfMemoryError:
        return None


def copied_bytes(device: str) -> list[int]:
    """The largest copy must not fit in the device's cache, or memory would look too fast."""
    largest = max(_LARGE_BYTES, 4 * devices.cache_bytes(torch.device(device)))
    sizes = [_LEAST_BYTES]
    while sizes[-1] < largest:
        sizes.append(4 * sizes[-1])
    return sizes


def _best(work: Callable[[], object], clock: Clock) -> float:
    marks = [clock.mark()]
    for _ in range(8):
        work()
        marks.append(clock.mark())
    return max(min(clock.intervals(marks)), 1e-9)
