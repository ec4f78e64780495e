"""Two unrelated built-in models are compiled. Neither changed, so there is nothing to settle or reshape."""

import torch
from torch import nn


def run():
    dense = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), backend="eager")
    conv = torch.compile(
        nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh(), nn.Flatten()), backend="eager"
    )
    dense(torch.ones(3, 4))
    conv(torch.ones(3, 2, 5))


def right(rec):
    """The two models have different names."""
    return len({call.function for call in rec.calls}) == 2


EXPECT = {"outcomes": None, "never": ["Settle", "Reshape"], "fix": None}
