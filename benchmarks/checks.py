"""`check` on sound networks, where every `wrong` is a false alarm, and the cost of watching."""

import sys
import warnings
from collections import Counter
from importlib.util import find_spec
from time import perf_counter

import torch
from torch import nn

import inspector
from benchmarks.architectures import ARCHITECTURES

ROUNDS = 3


def false_alarms(names: list[str]) -> None:
    verdicts: Counter[str] = Counter()
    for name in names:
        for precision in ("float32", "bfloat16"):
            torch.manual_seed(0)
            model, given = ARCHITECTURES[name]()
            args, kwargs = ((), given) if isinstance(given, dict) else ((given,), {})
            began = perf_counter()
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                result = inspector.check(model, *args, kwargs=kwargs)
            verdicts[result.verdict] += 1
            told = "" if result.ok and not result.node else result.message
            seconds = perf_counter() - began
            print(f"{name:12}{precision:10}{result.verdict:14}{seconds:4.0f} s {told}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))


def cost_of_watching(batch: int, steps: int) -> None:
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    model, x = torch.compile(layer, dynamic=False), torch.randn(batch, 64, 64)
    optimizer = torch.optim.AdamW(layer.parameters())

    def train(count: int) -> float:
        began = perf_counter()
        for _ in range(count):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return perf_counter() - began

    train(10)
    ratios = []
    for _ in range(ROUNDS):
        with inspector.record(check=True):
            first, watched = train(2), train(steps)
        ratios.append(watched / (plain := train(steps)))
    step = plain / steps
    print(f"A step of {step * 1e3:.0f} ms: its first two calls take as long as {first / step:.0f}.")
    print("Watched ÷ unobserved after those:", ", ".join(f"{each:.2f}" for each in ratios))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if find_spec("transformers"):
        false_alarms(sys.argv[1:] or list(ARCHITECTURES))
    else:
        print("false alarms skipped: they need transformers")
    if not sys.argv[1:]:
        cost_of_watching(batch=16, steps=500)
        cost_of_watching(batch=128, steps=170)
