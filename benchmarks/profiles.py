"""How true a profile is, and what profiling a long run costs."""

import argparse
import ctypes
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

import inspector
from inspector.observe import hub

Step = Callable[[], object]


class Planted(nn.Module):
    """A model, and after it one line that is known to be the slowest."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.values = model, torch.randn(400_000)

    def forward(self, x: torch.Tensor) -> Any:
        result = self.model(x)
        ordered = self.values.sort().values
        return result, ordered


class Gpt2Loss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.GPT2Config(
            n_layer=2, n_embd=128, n_head=4, vocab_size=1000, use_cache=False
        )
        config.bos_token_id = config.eos_token_id = 0
        self.gpt2 = transformers.GPT2LMHeadModel(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.gpt2(tokens).logits[:, :-1]
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 32, 3)
        self.norm, self.head = nn.BatchNorm2d(16), nn.Linear(32, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.max_pool2d(self.norm(self.first(images)).relu(), 2)
        hidden = self.second(hidden).relu()
        return self.head(hidden.mean((2, 3)))


def step_of(model: Any, x: torch.Tensor, trains: bool) -> Step:
    parameters = list(model.parameters())
    return lambda: torch.autograd.grad(model(x), parameters) if trains else model(x)


def loop(step: Step, calls: int) -> list[float]:
    seconds = []
    for _ in range(calls):
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)
    return seconds


def parts(profile: inspector.Profile) -> float:
    return sum(each.seconds or 0 for each in profile.kernels) + (profile.outside_seconds or 0)


def long_run(step: Step, calls: int) -> tuple[float, float]:
    """The ratios to unobserved calls: of the whole time, and of the parts to one such call."""
    profiled, bare = [], []
    # A shared machine drifts by more than the cost, so the two kinds of call take turns.
    with inspector.record(profile=True) as rec:
        for _ in range(calls):
            profiled += loop(step, 1)
            with hub.muted():
                bare += loop(step, 1)
    return sum(profiled) / sum(bare), parts(rec.profiles[0]) / statistics.median(bare)


def rounds(
    steps: tuple[Step, Step], profile: Callable[[], Any], count: int
) -> dict[str, list[float]]:
    """Each profile is set against the plain loops just before and after it."""

    def plain() -> tuple[float, float]:
        turns = [[statistics.median(loop(step, 8)) for step in steps] for _ in range(7)]
        speedup = statistics.median(theirs / ours for theirs, ours in turns)
        return statistics.median(ours for _, ours in turns), speedup

    found: dict[str, list[float]] = defaultdict(list)
    before = plain()
    for _ in range(count):
        (measured,), after = profile().profiles, plain()
        call, speedup = map(statistics.mean, zip(before, after, strict=True))
        found["call, ms"].append(call * 1e3)
        found["parts / call"].append(parts(measured) / call)
        found["call / the call of the loop before"].append(after[0] / before[0])
        found["speed-up"].append(measured.speedup)
        found["speed-up / the loop's"].append(measured.speedup / speedup)
        before = after
    return found


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"


def report(title: str, model: nn.Module, x: torch.Tensor, trains: bool, count: int) -> None:
    compiled = torch.compile(model)
    steps = step_of(model, x, trains), step_of(compiled, x, trains)
    with inspector.record():
        loop(steps[1], 3)
    found = rounds(steps, lambda: inspector.profile(compiled, x, backward=trains), count)
    cost, share = long_run(steps[1], calls := round(6e3 / statistics.median(found["call, ms"])))
    (planted,) = inspector.profile(Planted(model), x, backward=trains).profiles
    slowest_eager = max(planted.lines, key=lambda each: each.eager_seconds or 0)
    firsts = [each.location and each.location.code for each in (planted.lines[0], slowest_eager)]
    print(title)
    for name, values in found.items():
        print(f"  {name}: {spread(values)}")
    print(f"  parts of a recording's profile / call: {share:.3f}")
    print(f"  planted line first, compiled and eager: {['sort()' in str(c) for c in firsts]}")
    print(f"  a run of {calls} calls, profiled / bare: {cost:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="profiles taken of each model")
    count = parser.parse_args().rounds
    # Whether glibc hands memory back after each call depends on what else is on the heap, and
    # moves a call's time by a quarter. These are M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
    ctypes.CDLL(None).mallopt(-1, 2**30), ctypes.CDLL(None).mallopt(-3, 2**25)
    torch.manual_seed(0)
    print("torch", torch.__version__)
    report(
        "GPT-2 training step", Gpt2Loss(), torch.randint(1000, (4, 64)), trains=True, count=count
    )
    with torch.no_grad():
        report(
            "Convolutional net",
            ConvNet().eval(),
            torch.randn(32, 3, 48, 48),
            trains=False,
            count=count,
        )
