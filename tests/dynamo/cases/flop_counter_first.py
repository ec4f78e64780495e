"""A user counts the FLOPs of a compiled function on its very first call. Torch skips a frame that it meets
under a dispatch mode, and keeps skipping it after the mode has ended, so nothing is ever compiled."""

import torch
from torch.utils.flop_counter import FlopCounterMode


def make():
    def project(x, weight):
        return (x @ weight).relu()

    return project


def drive(f):
    x, weight = torch.ones(4, 8), torch.ones(8, 8)
    with FlopCounterMode(display=False):
        f(x, weight)
    f(x, weight)
    f(x, weight)


def right(rec):
    """A finding blames the dispatch mode."""
    told = " ".join(f"{finding.message} {finding.fix}" for finding in rec.findings).lower()
    return any(
        word in told
        for word in ("flopcountermode", "dispatchmode", "dispatch mode", "__torch_dispatch__")
    )


EXPECT = {
    "outcomes": ["eager", "eager", "eager"],
    "breaks": None,
    "torch": "2.13",
    "fix": "Count the FLOPs on the uncompiled function.",
}
