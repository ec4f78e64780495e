"""What it costs to leave recording on: the cases where it costs most."""

import argparse
import contextlib
import gc
import logging
import multiprocessing
import os
import runpy
import statistics
import sys
import tempfile
import threading
import time
import warnings
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import inspector
from benchmarks.layout import first_picture, flat_graph
from benchmarks.overhead import Tool, time_hits, wave
from inspector.compat.torch import hits, private
from inspector.model import Compilation, Journal
from inspector.observe.patches import Patches


def ratio(measure: Callable[[Tool], float], pairs: int, tool: Tool = inspector.record) -> str:
    """The median over pairs of runs, which take turns at going first, and its quartiles."""
    measure(tool)
    ratios = []
    for pair in range(pairs):
        order = [tool, contextlib.nullcontext][:: 1 if pair % 2 else -1]
        seconds = {each: measure(each) for each in order}
        ratios.append(seconds[tool] / seconds[contextlib.nullcontext])
    return summary(ratios)


def ratio_on_one_core(measure: Callable[[Tool], float], pairs: int) -> str:
    """For long runs, between which the machine's speed drifts by more than recording costs.

    The two of a pair share a core and so meet the same speeds. Each gives its processor time.
    """
    measure(inspector.record)
    forking, core = multiprocessing.get_context("fork"), min(os.sched_getaffinity(0))
    seconds = forking.Array("d", 2)

    def run(side: int) -> None:
        os.sched_setaffinity(0, {core})
        seconds[side] = measure(contextlib.nullcontext if side else inspector.record)

    ratios = []
    for _ in range(pairs):
        children = [forking.Process(target=run, args=(side,)) for side in (0, 1)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        if any(child.exitcode for child in children):
            raise SystemExit("A measured run failed.")
        ratios.append(seconds[0] / seconds[1])
    return summary(ratios)


def summary(ratios: list[float]) -> str:
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f} ({low:.2f}, {high:.2f})"


def timed(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    gc.collect()
    began = clock()
    work()
    return clock() - began


@contextlib.contextmanager
def least_hook() -> Iterator[None]:
    """Hears which entry ran, notices an exception, and keeps the call's times for its thread."""
    local, log, clock = threading.local(), array("Q").fromlist, time.perf_counter_ns
    codes: deque[Any] = deque(maxlen=1)

    def before(original: Callable[[], bool]) -> Callable[[], bool]:
        def before_call() -> bool:
            local.began = clock()
            return original()

        return before_call

    def after(original: Callable[[int], None]) -> Callable[[int], None]:
        def after_call(depth: int) -> None:
            original(depth)
            if codes.pop() and sys.exception() is None:
                log([0, local.began, clock()])

        return after_call

    with Patches() as patches:
        hits.report_to(codes.append, patches)
        patches.replace(private.before_call, before)
        patches.replace(private.after_call, after)
        yield


def tiny_hit(tool: Tool = inspector.record) -> str:
    return ratio(partial(time_hits, torch.compile(wave), torch.ones(8), 50), 301, tool)


def first_hit() -> str:
    compiled, x = torch.compile(wave), torch.ones(8)
    compiled(x)

    def once() -> float:
        began = time.perf_counter()
        with inspector.record():
            compiled(x)
            return time.perf_counter() - began

    return f"{statistics.median(once() for _ in range(51)) * 1e3:.1f} ms"


def wide_module(layers: int = 300) -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))


def recompile(compiled: Callable[..., Any]) -> None:
    for shape in ((3, 4), (2, 3, 4), (1, 2, 3, 4)):
        compiled(torch.ones(shape))


def time_recompiles(module: torch.nn.Module, tool: Tool) -> float:
    torch.compiler.reset()
    compiled = torch.compile(module, backend="eager", dynamic=False)
    with tool():
        compiled(torch.ones(2, 4))
        return timed(partial(recompile, compiled), time.process_time)


def with_breaks(folder: Path) -> Callable[..., Any]:
    body = "    x = x.sin() + 1\n    torch._dynamo.graph_break()\n" * 100
    script = folder / "broken.py"
    script.write_text(f"import torch\ndef broken(x):\n{body}    return x\n", encoding="utf-8")
    found: Callable[..., Any] = runpy.run_path(str(script))["broken"]
    return found


def time_breaks(broken: Callable[..., Any], tool: Tool) -> float:
    torch.compiler.reset()
    compiled = torch.compile(broken, backend="eager")
    with tool():
        return timed(partial(compiled, torch.ones(4)), time.process_time)


def time_past_limit(with_compiles: bool, tool: Tool) -> float:
    """Eight sizes have graphs, and eight more do not."""
    torch.compiler.reset()
    compiled = torch.compile(wave, backend="eager", dynamic=False)
    inputs = [torch.ones(size) for size in range(2, 18)]
    with tool():
        for x in () if with_compiles else inputs[:9]:
            compiled(x)
        return timed(lambda: [compiled(inputs[n % 16]) for n in range(2000)])


def time_writing(layers: int, write: Callable[[inspector.Recording], None], again: bool) -> str:
    """Each recording is new, so that parsing its graphs counts."""
    times = []
    for _ in range(3):
        torch.compiler.reset()
        compiled = torch.compile(wide_module(layers), backend="eager", dynamic=False)
        with inspector.record() as rec:
            compiled(torch.ones(2, 4))
            if again:
                recompile(compiled)
        times.append(timed(partial(write, rec)))
    return f"{statistics.median(times):.2f} s"


def huge_picture() -> str:
    stage, compilation = flat_graph(50_000), Compilation("0/0", "huge")
    compilation._add_step(lambda detail: detail.stages.update(flat=stage))
    return f"{first_picture(Journal(compilations=[compilation])):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="the rows to measure, from 1")
    chosen = parser.parse_args().rows
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows: list[tuple[str, Callable[[], str]]] = [
            ("Hit of a tiny function", tiny_hit),
            ("The same under a minimal hook", partial(tiny_hit, least_hook)),
            ("Entering `record()` and a first hit", first_hit),
            (
                "Recompiles of a module with 300 submodules",
                lambda: ratio_on_one_core(partial(time_recompiles, wide_module()), 7),
            ),
            (
                "Compile of a function with 100 breaks",
                lambda: ratio_on_one_core(partial(time_breaks, with_breaks(folder)), 5),
            ),
            (
                "2,000 calls, half of them eager past the limit",
                lambda: ratio(partial(time_past_limit, True), 21),
            ),
            (
                "The same without its eight compiles",
                lambda: ratio(partial(time_past_limit, False), 21),
            ),
            (
                "`save` with 300 submodules",
                lambda: time_writing(300, lambda rec: rec.save(folder / "saved"), again=True),
            ),
            (
                "`to_html` with 3,000 nodes",
                lambda: time_writing(1000, lambda rec: rec.to_html(folder / "page"), again=False),
            ),
            ("First picture of a 50,000-node graph", huge_picture),
        ]
        print(f"| Work | Torch {torch.__version__} |\n|---|---|")
        for number, (work, measure) in enumerate(rows, 1):
            if number in chosen or not chosen:
                torch.compiler.reset()
                print(f"| {work} | {measure()} |", flush=True)


if __name__ == "__main__":
    main()
