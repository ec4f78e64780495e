"""A user's module counts its own calls in an int attribute. It recompiles on every call until the
recompile limit, then runs eagerly."""

import torch


class Warmup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = 0

    def forward(self, x):
        self.seen += 1
        return x / self.seen


def make():
    return Warmup()


def drive(f):
    for _ in range(11):
        f(torch.ones(4))


EXPECT = {
    "outcomes": [
        "compile",
        "recompile",
        "recompile",
        "recompile",
        "recompile",
        "recompile",
        "recompile",
        "recompile",
        "eager",
        "eager",
        "eager",
    ],
    "causes": [["value", "self.seen"]],
    "fix": "Keep seen in a registered tensor buffer.",
}
