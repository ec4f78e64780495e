"""How true a profile is, and what profiling a long run costs."""

import statistics
import time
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


def rounds(compiled: Any, x: torch.Tensor, trains: bool) -> tuple[list[float], list[float]]:
    """The parts of a profile against the loops around it, and those loops against each other."""
    step, shares, drifts = step_of(compiled, x, trains), [], []
    before = statistics.median(loop(step, 60))
    for _ in range(7):
        (profile,) = inspector.profile(compiled, x, backward=trains).profiles
        after = statistics.median(loop(step, 60))
        shares.append(parts(profile) / statistics.mean([before, after]))
        drifts.append(after / before)
        before = after
    return shares, drifts


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"


def report(title: str, model: nn.Module, x: torch.Tensor, trains: bool) -> None:
    compiled = torch.compile(model)
    steps = step_of(model, x, trains), step_of(compiled, x, trains)
    with inspector.record():
        loop(steps[1], 3)
    (profile,) = inspector.profile(compiled, x, backward=trains).profiles
    turns = [[statistics.median(loop(step, 10)) for step in steps] for _ in range(9)]
    plain = statistics.median(theirs / ours for theirs, ours in turns)
    call = statistics.median(ours for _, ours in turns)
    cost, share = long_run(steps[1], calls := round(6 / call))
    shares, drifts = rounds(compiled, x, trains)
    (planted,) = inspector.profile(Planted(model), x, backward=trains).profiles
    slowest_eager = max(planted.lines, key=lambda each: each.eager_seconds or 0)
    firsts = [each.location and each.location.code for each in (planted.lines[0], slowest_eager)]
    print(f"{title}: {call * 1e3:.1f} ms a call, {len(profile.kernels)} kernels")
    print(f"  parts / plain loop's call: profile {spread(shares)}, record {share:.3f}")
    print(f"  a plain loop / the loop before it: {spread(drifts)}")
    print(f"  speed-up: {profile.speedup:.2f}, plain loop {plain:.2f}")
    print(f"  planted line first, compiled and eager: {['sort()' in str(c) for c in firsts]}")
    print(f"  a run of {calls} calls, profiled / bare: {cost:.3f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    print("torch", torch.__version__)
    report("GPT-2 training step", Gpt2Loss(), torch.randint(1000, (4, 64)), trains=True)
    with torch.no_grad():
        report("Convolutional net", ConvNet().eval(), torch.randn(32, 3, 48, 48), trains=False)
