"""The one comparison of arrays: rounding passes, and no large value hides a wrong small one."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.pytorch.dispatch import pytorch_funcify
from torch import nn

import inspector
from inspector.rerun import comparison
from inspector.rerun.tolerance import PRECISIONS

pytestmark = pytest.mark.portable


def masked(rng, size):
    live = np.arange(size) < max(size // 50, 1)
    return np.where(live, rng.uniform(1, 5, size), rng.choice([-1e4, -1e9, -3e38, -np.inf])), live


def added_mask(rng, size):
    live = np.arange(size) < max(size // 50, 1)
    return rng.uniform(1, 5, size) + np.where(live, 0, -1e4), live


def wide(rng, size):
    values = 10.0 ** np.linspace(-2, 12, size) * rng.choice([-1, 1], size)
    return values, abs(values) < 1


def tiny(rng, size):
    return rng.uniform(1, 5, size) * 10.0 ** rng.integers(-30, -6), np.ones(size, bool)


def differs(expected, actual):
    return comparison.compare(expected, actual, expected.dtype.name) is not None


@pytest.mark.parametrize("make", [masked, added_mask, wide, tiny])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_passes_and_one_wrong_element_does_not(make, dtype):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        values, live = make(rng, size := int(rng.choice([1, 3, 60, 900, 5000])))
        expected = values.astype(dtype)
        rounded = expected * (1 + rng.uniform(-4, 4, size) * np.finfo(dtype).eps).astype(dtype)
        assert not differs(expected, rounded)
        place = rng.choice(np.flatnonzero(live))
        for wrong in (np.nan, np.inf, -expected[place], 0):
            assert differs(
                expected, np.where(np.arange(size) == place, wrong, rounded).astype(dtype)
            )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_values_that_are_not_finite_agree_only_with_themselves(precision):
    values = [np.nan, np.inf, -np.inf, 0.0, 1e30]
    for one in values:
        for other in values:
            found = comparison.compare(one, other, precision, [np.inf, np.nan])
            assert (found is None) == (one is other)


def test_the_record_counts_and_names_the_first():
    expected, actual = np.array([[1e6, 1], [2, 3]]), np.array([[1e6, 50], [-50, 3]])
    assert comparison.compare(expected, actual, "float32") == comparison.Mismatch(
        count=2, size=4, index=(0, 1), expected=1, actual=50, largest_error=52
    )
    assert comparison.compare(np.array([2**62]), np.array([2**62 + 1]), "").count == 1


def flipped(make):
    def fn(x):
        is_live = torch.arange(len(x)) < 2
        return make(torch.where(is_live, -x, x) if torch.compiler.is_compiling() else x, is_live)

    return torch.compile(fn, backend="eager")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda x, live: x.masked_fill(~live, -1e9),
        lambda x, live: x + torch.where(live, 0, -1e9),
        lambda x, live: x * torch.where(live, 1, 1e8),
        lambda x, live: x * 1e-20,
        lambda x, live: (x * torch.where(live, 1e-9, 1)).bfloat16(),
        lambda x, live: (x * 1e-9)[0].item(),
    ],
)
def test_check_sees_a_wrong_value_beside_any_others(make):
    result = inspector.check(flipped(make), torch.linspace(0.3, 2, 100))
    assert (result.ok, result.stage) == (False, "dynamo")


class Block(nn.Module):
    """The gradients of the keys' bias, and of a bias before a norm, are nothing but rounding."""

    def __init__(self):
        super().__init__()
        self.keys, self.wide, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        mixed = (x @ self.keys(x).T).softmax(-1) @ x
        return nn.functional.gelu(self.norm(self.wide(mixed * 100)) * 5)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_check_passes_values_that_cancel(autocast):
    torch.manual_seed(0)
    with torch.autocast("cpu", enabled=autocast):
        result = inspector.check(torch.compile(Block()), torch.randn(64, 16))
    assert result.ok, result


class Keep(Op):
    __props__ = ()

    def make_node(self, v):
        return Apply(self, [v], [v.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0].copy()


@pytorch_funcify.register(Keep)
def _(op, **kwargs):
    return lambda v: torch.where(v.abs() < 10, -v, v)


@pytest.mark.parametrize("values", [[1e6, 1, 2], [1e15, 1, 2], [1e-14, 2e-14]])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pytensors_check_sees_a_wrong_value_beside_any_others(values, dtype):
    v = pt.vector("v", dtype=dtype)
    fn = pytensor.function([v], Keep()(v), inspector.mode(backend="eager"))
    result = inspector.check(fn, np.array(values, dtype))
    assert (result.ok, result.node.op) == (False, "Keep")


def test_pytensors_check_passes_values_that_cancel():
    a = pt.dmatrix("a")
    residuals = [a @ pt.linalg.inv(a) - pt.eye(20), (a - a.mean(0)).sum(0)]
    fn = pytensor.function([a], residuals, inspector.mode(backend="eager"))
    assert inspector.check(fn, np.random.default_rng(0).normal(size=(20, 20))).ok


def test_a_repro_sees_a_small_wrong_value():
    with inspector.record() as rec:
        torch.compile(lambda x: x.sin() * 1e-6, backend="eager")(torch.ones(3))
    script = rec.compilations[0].repro()
    exec(script, {})
    wrong = script.replace("backend='eager'", "backend=lambda g, _: lambda x: [-g(x)[0]]")
    with pytest.raises(AssertionError, match="result 0 has"):
        exec(wrong, {})
