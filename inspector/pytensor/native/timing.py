"""The seconds that each node takes in a call, timed in the function's own code."""

import ctypes
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from inspector.compat.pytensor import numba_source
from inspector.pytensor.functions import Function
from inspector.pytensor.generated import Listing
from inspector.pytensor.native_stages import backend_of

_SECONDS, _SECONDS_ALONE = 0.5, 0.03
_CALLS = range(16, 4001)

#: Makes one call, and gives its seconds and then those of each node.
_Sample = Callable[[], list[float]]


def by_node(
    fn: Function, call: Callable[[], object], inputs: Sequence[Any]
) -> tuple[list[float], float] | None:
    """The seconds of each node in the order of the graph, and of a whole call.

    None if the backend gives no way to time its nodes.
    """
    if backend_of(fn) == "numba" and hasattr(time, "clock_gettime"):
        sample = _in_numba(fn, inputs)
    elif hasattr(fn.vm, "call_times"):
        sample = _in_thunks(fn, call)
    else:
        return None
    (whole,), (_, *nodes) = _undisturbed([lambda: [_seconds(call)], sample], _SECONDS)
    return [max(each, 0.0) for each in nodes], whole


def undisturbed_seconds(*calls: Callable[[], object]) -> list[float]:
    """The seconds that each of some quick calls takes when nothing holds it up."""
    samples = [partial(lambda call: [_seconds(call)], each) for each in calls]
    return [seconds for (seconds,) in _undisturbed(samples, _SECONDS_ALONE)]


def _undisturbed(samples: Sequence[_Sample], seconds: float) -> list[list[float]]:
    """The mean of the quickest quarter of each one's samples.

    They take turns and are cut alike, so a busy machine does not come out as their difference.
    """
    end, turns = time.perf_counter() + seconds, list[list[list[float]]]()
    while len(turns) < _CALLS.start or (len(turns) + 1 in _CALLS and time.perf_counter() < end):
        turns.append([sample() for sample in samples])
    quickest = (sorted(rows)[: len(turns) // 4] for rows in zip(*turns, strict=True))
    return [np.mean(rows, axis=0).tolist() for rows in quickest]


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _in_thunks(fn: Function, call: Callable[[], object]) -> _Sample:
    """PyTensor's virtual machine can time each node."""
    vm = fn.vm
    places = {node: index for index, node in enumerate(vm.nodes)}
    order = [places[node] for node in fn.maker.fgraph.toposort()]

    def sample() -> list[float]:
        before = vm.time_thunks, list(vm.call_times), list(vm.call_counts)
        try:
            vm.time_thunks, vm.call_times[:] = True, [0.0] * len(vm.call_times)
            return [_seconds(call), *(vm.call_times[index] for index in order)]
        finally:
            vm.time_thunks, vm.call_times[:], vm.call_counts[:] = before

    return sample


def _in_numba(fn: Function, inputs: Sequence[Any]) -> _Sample:
    """Compiles the same calls of the same parts once more, reading the clock between them."""
    from pytensor.link.numba.dispatch.basic import numba_njit

    function = numba_source(fn.vm.jit_fn)
    listing = Listing.of(function)
    clock = ctypes.CDLL(None).clock_gettime
    clock.argtypes, clock.restype = (ctypes.c_int, ctypes.c_size_t), ctypes.c_int
    # Each row is a `timespec`. The first two readings show what a reading costs.
    marks = np.zeros((len(listing.statements) + 2, 2), ctypes.c_long)
    read = [f"clock__({time.CLOCK_MONOTONIC}, {row.ctypes.data})" for row in marks]
    body = read[:2]
    for each, after in zip(listing.statements, read[2:], strict=True):
        body += [f"{', '.join(each.targets)} = {each.callee}({', '.join(each.arguments)})", after]
    body.append(f"return ({''.join(f'{name}, ' for name in listing.results)})")
    namespace = function.__globals__ | {"clock__": clock}
    exec("\n    ".join([f"def timed({', '.join(listing.parameters)}):", *body]), namespace)
    timed, own = numba_njit(namespace["timed"], final_function=True), deepcopy(inputs)
    timed(*own)

    def sample() -> list[float]:
        whole = _seconds(lambda: timed(*own))
        reading, *seconds = (np.diff(marks, axis=0) @ [1, 1e-9]).tolist()
        return [whole, *(each - reading for each in seconds)]

    return sample
