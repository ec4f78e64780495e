"""Log-density and gradient of six PyMC models: our linker, stock torch, JAX and Numba."""

import os
import runpy
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

ROUNDS, CALLS = 60, 50


def seconds_per_call(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    for _ in range(CALLS):
        np.asarray(call()[0])
    return (time.perf_counter() - began) / CALLS


def row(model: Any, modes: dict[str, Any]) -> dict[str, str]:
    from pymc.pytensorf import compile

    point = model.initial_point(random_seed=0)
    values = [np.asarray(point[each.name]) for each in model.value_vars]
    build = partial(compile, model.value_vars, [model.logp(), model.dlogp()], trust_input=True)
    expected = build(mode="FAST_COMPILE")(*values)
    cells, calls, compiling = {}, {}, {}
    for name, mode in modes.items():
        began = time.perf_counter()
        try:
            call = partial(build(mode=mode), *values)
            results = call()
        except Exception as error:
            cells[name] = f"fails: {type(error).__name__}"
            continue
        compiling[name] = time.perf_counter() - began
        if all(map(partial(np.allclose, rtol=1e-6), results, expected)):
            calls[name] = call
        else:
            cells[name] = "differs"
    # Short turns, so that all backends meet the same load.
    rounds = [{name: seconds_per_call(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    for name in calls:
        seconds = statistics.median(each[name] for each in rounds)
        ratio = statistics.median(each[name] / each["ours"] for each in rounds)
        cells[name] = f"{compiling[name]:.1f} s, {seconds * 1e6:.0f} µs ({ratio:.2f})"
    return cells


def main() -> None:
    import pymc

    import inspector

    models = runpy.run_path(str(Path(__file__).parents[1] / "tests/pytensor/pymc_models.py"))
    modes = {"ours": inspector.mode(), "stock torch": "PYTORCH", "JAX": "JAX", "Numba": "NUMBA"}
    print("build and first call, a later call (its ratio to ours)")
    print(f"{'':18}", *(f"{name:26}" for name in modes))
    for define in models["MODELS"]:
        cells = row(models["built"](pymc, define), modes)
        print(f"{define.__name__:18}", *(f"{cells[name]:26}" for name in modes), flush=True)


if __name__ == "__main__":
    if not find_spec("pymc"):
        print("skipped: it needs PyMC")
    else:
        warnings.simplefilter("ignore")
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/inductor"
            os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache}/pytensor"
            main()
