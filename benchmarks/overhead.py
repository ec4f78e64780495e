"""What recording costs, as ratios to the bare run, beside the tools that people use today."""

import argparse
import contextlib
import gc
import logging
import os
import statistics
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy
import torch
import transformers
from torch._logging import _internal as torch_logging

import inspector

Tool = Callable[[], AbstractContextManager[Any]]

# Starting a tool cools the processor's caches and lets the OpenMP threads sleep.
WARM_BATCHES = 15


@contextlib.contextmanager
def torch_trace() -> Iterator[None]:
    """The handler that setting `TORCH_TRACE` installs."""
    with tempfile.TemporaryDirectory() as folder:
        handler = torch_logging.LazyTraceHandler(folder)
        handler.setFormatter(torch_logging.TorchLogsFormatter(trace=True))
        torch_logging.trace_log.addHandler(handler)
        try:
            yield
        finally:
            torch_logging.trace_log.removeHandler(handler)
            handler.close()


@contextlib.contextmanager
def depyf_dump() -> Iterator[None]:
    import depyf

    with tempfile.TemporaryDirectory() as folder, depyf.prepare_debug(folder):
        yield


def tools() -> dict[str, Tool]:
    found: dict[str, Tool] = {
        "inspector": inspector.record,
        "torch.profiler": torch.profiler.profile,
        "TORCH_TRACE": torch_trace,
    }
    if torch.__version__ < "2.14":  # depyf crashes on the newest torch.
        found["depyf"] = depyf_dump
    return found


def compare(title: str, measure: Callable[[Tool], float], pairs: int, rivals: int) -> None:
    """Prints the median ratio over pairs of runs, which take turns at going first."""
    print(title)
    for name, tool in tools().items():
        ratios, bare = [], []
        for pair in range(pairs if name == "inspector" else rivals):
            order = [tool, contextlib.nullcontext][:: 1 if pair % 2 else -1]
            seconds = {each: measure(each) for each in order}
            bare.append(seconds[contextlib.nullcontext])
            ratios.append(seconds[tool] / bare[-1])
        if ratios:
            low, middle, high = numpy.quantile(ratios, (0.25, 0.5, 0.75))
            print(
                f"  {name:15} {middle:.3f}x   ({len(ratios)} pairs, quartiles "
                f"{low:.2f} and {high:.2f}; bare {statistics.median(bare):.3g} s)",
                flush=True,
            )


def wave(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1


def time_batch(function: Callable[..., Any], x: torch.Tensor, count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        function(x)
    return (time.perf_counter() - began) / count


def time_hits(compiled: Callable[..., Any], x: torch.Tensor, batch: int, tool: Tool) -> float:
    """Seconds for one call, as the median over batches: a busy neighbour spoils only a few."""
    with tool():
        times = [time_batch(compiled, x, batch) for _ in range(WARM_BATCHES + 21)]
    return statistics.median(times[WARM_BATCHES:])


def time_compile(model: torch.nn.Module, x: torch.Tensor, backend: str, tool: Tool) -> float:
    torch._dynamo.reset()
    gc.collect()
    with tool():
        began = time.perf_counter()
        torch.compile(model, backend=backend)(x)
        return time.perf_counter() - began


def a_million_hits(compiled: Callable[..., Any], x: torch.Tensor) -> None:
    with inspector.record() as rec:
        compiled(x)
        # Each batch is set against eager calls beside it, which cancels the machine's own drift.
        ratios = [time_batch(compiled, x, 1000) / time_batch(wave, x, 500) for _ in range(1000)]
    drift = statistics.median(ratios[-100:]) / statistics.median(ratios[50:150])
    print(f"Cost of a call at {len(rec.calls) - 1:,} calls, to that at 100,000: {drift:.3f}x")
    with inspector.record():
        compiled(x)
        tracemalloc.start()
        for _ in range(100_000):
            compiled(x)
        print(f"Bytes kept for a hit: {tracemalloc.get_traced_memory()[0] / 100_000:.1f}")
        tracemalloc.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("hits", "compiles"))
    parser.add_argument("--pairs", type=int, default=15, help="pairs of compiles with recording")
    parser.add_argument("--rival-pairs", type=int, default=3, help="pairs for the other tools")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    print(f"torch {torch.__version__}, {os.cpu_count()} cores")

    config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, use_cache=False)
    model = transformers.GPT2Model(config).eval().requires_grad_(False)
    tokens = torch.ones(2, 32, dtype=torch.long)
    if options.only != "compiles":
        small, x = torch.compile(wave), torch.ones(8)
        compare("A hit of x.sin() + 1", partial(time_hits, small, x, 50), 301, 31)
        a_million_hits(small, x)
        compare("A hit of GPT-2", partial(time_hits, torch.compile(model), tokens, 1), 601, 101)
    if options.only != "hits":
        for backend, title, caches in (
            ("aot_eager", "aot_eager", False),
            ("inductor", "inductor, graph caches off and C++ already built", False),
            ("inductor", "inductor, from the disk cache", True),
        ):
            with (
                torch._inductor.config.patch(fx_graph_cache=caches),
                torch._functorch.config.patch(enable_autograd_cache=caches),
            ):
                measure = partial(time_compile, model, tokens, backend)
                measure(inspector.record)
                compare(f"A compile of GPT-2: {title}", measure, options.pairs, options.rival_pairs)


if __name__ == "__main__":
    main()
