"""A user takes minibatches from a shared array with a slice whose bounds come from an input, in PyTensor's JAX
mode. JAX needs the bounds of a slice to be constants, so the call fails at the Subtensor node."""

import contextlib

import numpy as np
import pytensor
import pytensor.tensor as pt


def run():
    data = pytensor.shared(np.arange(12.0), name="data")
    batch = pt.lscalar("batch")
    total = data[batch * 4 : (batch + 1) * 4].sum()
    with contextlib.suppress(Exception):
        pytensor.function([batch], total, mode="JAX", name="batch_total")(1)


def right(rec):
    """A fix says how to get round the slice: by indices, constant bounds, or another mode."""
    fixes = " ".join(finding.fix or "" for finding in rec.findings).lower()
    return any(
        word in fixes
        for word in ("arange", "index", "indices", "constant", "static", "fixed", "mode")
    )


EXPECT = {
    "outcomes": ["error"],
    "torch": "2.13",
    "fix": "Index with a vector of fixed length: data[batch * 4 + pt.arange(4)].",
}
