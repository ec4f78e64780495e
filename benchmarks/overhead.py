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

import torch
import transformers
from torch._logging import _internal as torch_logging

import inspector

Tool = Callable[[], AbstractContextManager[Any]]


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
            print(
                f"  {name:15} {statistics.median(ratios):.3f}x   ({len(ratios)} pairs, "
                f"{min(ratios):.2f} to {max(ratios):.2f}; bare {statistics.median(bare):.3g} s)",
                flush=True,
            )


def time_hits(compiled: Callable[..., Any], x: torch.Tensor, count: int, tool: Tool) -> float:
    with tool():
        compiled(x), compiled(x)
        began = time.perf_counter()
        for _ in range(count):
            compiled(x)
        return (time.perf_counter() - began) / count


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
        blocks = []
        for _ in range(100):
            began = time.perf_counter()
            for _ in range(10_000):
                compiled(x)
            blocks.append(time.perf_counter() - began)
    drift = statistics.median(blocks[-10:]) / statistics.median(blocks[5:15])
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
    parser.add_argument("--pairs", type=int, default=5, help="pairs of compiles with recording")
    parser.add_argument("--rival-pairs", type=int, default=2, help="pairs for the other tools")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    print(f"torch {torch.__version__}, {os.cpu_count()} cores")

    config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, use_cache=False)
    model = transformers.GPT2Model(config).eval().requires_grad_(False)
    tokens = torch.ones(2, 32, dtype=torch.long)
    if options.only != "compiles":
        wave, x = torch.compile(lambda x: x.sin() + 1), torch.ones(8)
        compare("A hit of x.sin() + 1", partial(time_hits, wave, x, 2000), 41, 5)
        a_million_hits(wave, x)
        compare("A hit of GPT-2", partial(time_hits, torch.compile(model), tokens, 30), 61, 5)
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
