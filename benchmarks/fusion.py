"""What following fusions and statements adds to a compile, and how fast the Fusion tab draws."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering

import inspector
from inspector.compat.torch import fusion_verdicts, graphs, statements
from inspector.views.requests import RequestHandler

LAYERS, ROUNDS = 12, 3


def compile_once(model: torch.nn.Module, hooks: bool, passes: bool) -> tuple[float, Any]:
    """The CPU seconds of lowering, scheduling and writing code. No binary is built."""
    spent = []

    def timed(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            began = time.thread_time()
            result = original(*args, **kwargs)
            spent.append(time.thread_time() - began)
            return result

        return method

    torch._dynamo.reset()
    with ExitStack() as stack:
        replaced: list[tuple[Any, str, Any]] = [
            (GraphLowering, "run", timed(GraphLowering.run)),
            (GraphLowering, "codegen", timed(GraphLowering.codegen)),
            (graphs, "snapshot_kernels", timed(graphs.snapshot_kernels)),
            (AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None),
        ]
        if not hooks:
            replaced += [
                (each, "install", lambda _: None) for each in (statements, fusion_verdicts)
            ]
        for holder, name, value in replaced:
            stack.enter_context(mock.patch.object(holder, name, value))
        stack.enter_context(torch._inductor.config.patch(force_disable_caches=True))
        with inspector.record(passes=passes) as rec:
            torch.compile(model)(torch.randn(4, 32, 64))
    return sum(spent), rec


def main() -> None:
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, LAYERS)
    cases = {"no hooks": (False, False), "statements": (True, False), "passes": (True, True)}
    rounds = [
        {name: compile_once(model, *how) for name, how in cases.items()} for _ in range(ROUNDS)
    ]
    for name in cases:
        rec = rounds[-1][name][1]
        with tempfile.TemporaryDirectory() as folder:
            rec.save(path := Path(folder, "saved.inspector"))
            size = path.stat().st_size
        seconds = sorted(each[name][0] for each in rounds)
        print(f"{name:10}  {seconds[0]:.2f} to {seconds[-1]:.2f} s, saved in {size / 1e3:.0f} kB")
    (compilation,) = rec.compilations
    nodes = [node for node in compilation.stages["kernels"].nodes if node.kernel]
    generated = [node for node in nodes if node.kernel.kind != "library"]
    pairs = sum(each.is_first for node in nodes for each in node.kernel.unfused)
    began = time.perf_counter()
    RequestHandler(rec._journal).answer(["panel", compilation.id, "fusion"])
    print(f"{pairs} boundaries drawn in {(time.perf_counter() - began) * 1e3:.0f} ms")
    print(f"statements in {sum(bool(n.statements) for n in generated)} of {len(generated)} kernels")


if __name__ == "__main__":
    main()
