"""The first input is a slice and the second is contiguous. It is the first that needs the change."""

import torch


def make():
    def energy(frames):
        return frames.square().sum(-1)

    return energy


def drive(f):
    f(torch.ones(4, 12)[:, :6])
    f(torch.ones(4, 6))


def right(rec):
    """The advice is for every call, or for the earlier one: the later input is contiguous already."""
    advice = " ".join(finding.fix or "" for finding in rec.findings)
    return any(
        word in advice
        for word in ("every call", "each call", "all calls", "earlier", "first call", "call 1")
    )


EXPECT = {
    "outcomes": ["compile", "recompile"],
    "causes": [["stride", "frames"]],
    "fix": "Pass frames.contiguous() in every call.",
}
