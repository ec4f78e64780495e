"""The job behind the log fixtures. Its one argument is the model's backend."""

import contextlib
import sys

import torch

SHIFT = 1


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(4, 4)

    def forward(self, tokens):
        return self.proj(tokens).relu()


def gate(signal):
    wave = signal.sin()
    if wave.sum() > 0:
        return wave + 1
    return wave - 1


def label(x, größe):
    return x * len(größe) + SHIFT


def chatty(x):
    for _ in range(2):
        x = x + 1
        print("step")
    return x


def mismatch(x):
    return x @ torch.ones(7, 7)


net = torch.compile(Net(), backend=sys.argv[1])
net(torch.ones(2, 4)).sum().backward()
net(torch.ones(2, 4))

gated = torch.compile(gate, backend="eager")
gated(torch.ones(3))
gated(torch.ones(5, dtype=torch.float64))

labelled = torch.compile(label, backend="eager")
with torch._dynamo.config.patch(cache_size_limit=3):
    labelled(torch.ones(2), "a")
    SHIFT = 2
    labelled(torch.ones(2), "ä")
    with torch.no_grad():
        labelled(torch.ones(2), "ä")
    labelled(torch.ones(2), "c")

torch.compile(chatty, backend="eager")(torch.ones(2))

with contextlib.suppress(RuntimeError):
    torch.compile(mismatch, backend="eager")(torch.ones(2))
