"""One unrecorded call of a logistic loss and its gradient: our linker against the stock one."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

import inspector

ROUNDS, CALLS = 300, 100


def logistic_gradient(mode: Any) -> Callable[..., Any]:
    x, y, w = pt.dmatrix("x"), pt.dvector("y"), pt.dvector("w")
    p = pt.sigmoid(x @ w)
    loss = -(y * pt.log(p) + (1 - y) * pt.log(1 - p)).sum()
    return pytensor.function([x, y, w], [loss, pytensor.grad(loss, w)], mode=mode)


def seconds_per_call(fn: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    began = time.perf_counter()
    for _ in range(CALLS):
        fn(*arguments)
    return (time.perf_counter() - began) / CALLS


def main() -> None:
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(4, 3)), rng.integers(2, size=4) * 1.0, rng.normal(size=3)
    ours, stock = logistic_gradient(inspector.mode()), logistic_gradient("PYTORCH")
    for got, wanted in zip(ours(*arguments), stock(*arguments), strict=True):
        np.testing.assert_allclose(got, wanted)
    # Short turns, so that both linkers meet the same load.
    rounds = [[seconds_per_call(fn, arguments) for fn in (ours, stock)] for _ in range(ROUNDS)]
    mine, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    ratio = statistics.median(first / second for first, second in rounds)
    print(f"logistic_gradient on inductor, median of {ROUNDS} turns of {CALLS} calls")
    print(f'  mode="PYTORCH"    {theirs * 1e6:7.1f} µs')
    print(f"  inspector.mode()  {mine * 1e6:7.1f} µs   {ratio:.2f} times the stock linker")


if __name__ == "__main__":
    main()
