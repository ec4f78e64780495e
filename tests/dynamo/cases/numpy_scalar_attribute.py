"""A user takes a block's rate from np.linspace, so `self.rate` is a NumPy scalar. Dynamo treats it as tensor
data, and the plain test `self.rate > 0` breaks the graph. With a Python float there is no break."""

import numpy as np
import torch


class Block(torch.nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        x = x.tanh()
        if self.rate > 0:
            x = x * (1 - self.rate)
        return x + 1


def make():
    return Block(np.linspace(0, 0.2, 3)[1])


def drive(f):
    for _ in range(3):
        f(torch.ones(4))


def right(rec):
    """A finding says that the value is NumPy's, or to make it a Python float."""
    told = (
        " ".join(f"{f.message} {f.fix}" for f in rec.findings)
        .replace("numpy_scalar_attribute", "")
        .lower()
    )
    return any(word in told for word in ("numpy", "np.", "float"))


EXPECT = {"outcomes": ["compile", "hit", "hit"], "breaks": None, "fix": "Store float(rate)."}
