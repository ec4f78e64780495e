"""The seconds that each node takes in a call, timed in the function's own code."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from inspector.compat.pytensor import numba_source
from inspector.pytensor.functions import Function
from inspector.pytensor.generated import Listing
from inspector.pytensor.native_stages import backend_of
from inspector.rerun.timing import Timer, as_trial

_ROUNDS = 15
_ROUND_SECONDS = 0.02

#: Makes calls for one round, and gives the seconds of each node in one of them.
_Round = Callable[[], list[float]]


def by_node(
    fn: Function, call: Callable[[], object], inputs: Sequence[Any]
) -> tuple[list[float], float] | None:
    """The seconds of each node in the order of the graph, and of a whole call.

    None if the backend gives no way to time its nodes.
    """
    if backend_of(fn) == "numba" and hasattr(time, "clock_gettime"):
        one_round = _in_numba(fn, inputs)
    elif hasattr(fn.vm, "call_times"):
        one_round = partial(_in_thunks, fn, call)
    else:
        return None
    timer, trial = Timer(), as_trial(call)
    calls, _ = timer.batch_size(trial)
    rounds = [(timer.batch(trial, calls), *one_round()) for _ in range(_ROUNDS)]
    whole, *nodes = map(median, zip(*rounds, strict=True))
    return nodes, whole


def _repeats() -> Iterator[int]:
    end, count = time.perf_counter() + _ROUND_SECONDS, 0
    while not count or time.perf_counter() < end:
        yield (count := count + 1)


def _in_thunks(fn: Function, call: Callable[[], object]) -> list[float]:
    """PyTensor's virtual machine can time each node. Its clock is coarse, so calls are added up."""
    vm, calls = fn.vm, 0
    before = vm.time_thunks, list(vm.call_times), list(vm.call_counts)
    try:
        vm.time_thunks, vm.call_times[:] = True, [0.0] * len(vm.call_times)
        for calls in _repeats():  # noqa: B007 (the last count is used below)
            call()
        seconds = dict(zip(vm.nodes, vm.call_times, strict=True))
    finally:
        vm.time_thunks, vm.call_times[:], vm.call_counts[:] = before
    return [seconds[node] / calls for node in fn.maker.fgraph.toposort()]


def _in_numba(fn: Function, inputs: Sequence[Any]) -> _Round:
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

    def one_round() -> list[float]:
        samples = []
        for _ in _repeats():
            timed(*own)
            samples.append(marks.copy())
        reading, *seconds = np.median(np.diff(samples, axis=1) @ [1, 1e-9], axis=0)
        return [max(float(each - reading), 0.0) for each in seconds]

    return one_round
