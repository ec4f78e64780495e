"""No bad value reaches a kernel that would assert on it, and repeated writes end as NumPy's do.

Each test runs on a real device, and on the CPU under `StrictKernels`, which is a simulation.
"""

from contextlib import suppress

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.graph.replace import vectorize_graph
from torch.utils._python_dispatch import TorchDispatchMode

import inspector

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::RuntimeWarning", "ignore:RandomVariable Ops"
)


class StrictKernels(TorchDispatchMode):
    """Imitates CUDA's kernels. The paths are under aten/src/ATen/native/ in torch's source."""

    def __init__(self):
        super().__init__()
        self.asserted, self.waits = [], 0

    def require(self, holds, op):
        if not holds:
            self.asserted.append(op)
            raise RuntimeError("device-side assert triggered")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, op.overloadpacket
        if op.namespace == "inspector":
            # Our operators read data, and call kernels of their own.
            self.waits += op is torch.ops.inspector.require.default
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if kind in (aten.index, aten.index_put, aten.index_put_):
            self.require_in_range(op, *args[:2])
        if kind is aten.index_put and not any(args[3:]) and args[2].ndim == len(args[1]) == 1:
            # cuda/IndexKernel.cu gives each write a thread, so the first may be the last to land.
            return op(args[0], [args[1][0].flip(0)], args[2].flip(0))
        if kind is aten.repeat_interleave and kwargs.get("output_size") is not None:
            # cuda/Repeat.cu asserts `repeat >= 0`. Repeat.h checks first only if it has no size.
            self.require((args[0] >= 0).all(), op)
        if kind is aten.lu_unpack:
            # `unpack_pivots_cuda_kernel` writes where a pivot points, and checks nothing.
            self.require(((args[1] >= 1) & (args[1] <= args[0].shape[-2])).all(), op)
        if kind is aten.binomial:
            # `binomial_inversion` in Distributions.h loops until a sum passes the count.
            self.require(args[0].isfinite().all(), op)
        if kind is aten.poisson:
            # cuda/Distributions.cu asserts `lambda >= 0`, and `curand_poisson` gives 32 bits.
            self.require((args[0] >= 0).all(), op)
            return op(args[0].clamp(max=2**33), *args[1:], **kwargs).clamp(max=2**32 - 1)
        return op(*args, **kwargs)

    def require_in_range(self, op, x, indices):
        """cuda/IndexKernel.cu asserts `-sizes[i] <= index && index < sizes[i]`."""
        axis = 0
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool
            if index is not None and not is_mask:
                self.require(((index >= -x.shape[axis]) & (index < x.shape[axis])).all(), op)
            axis += index.ndim if is_mask else 1


class Simulated:
    def __init__(self):
        self.kernels = StrictKernels()

    def function(self, inputs, outputs):
        def backend(graph, _):
            def run(*given):
                with self.kernels:
                    return graph(*given)

            return run

        fn = pytensor.function(inputs, outputs, inspector.mode(backend=backend, fullgraph=True))

        def call(*values):
            try:
                return fn(*values)
            except Exception:
                # A failed call is run again eagerly, to find its node.
                with self.kernels, torch.compiler.set_stance("force_eager"), suppress(Exception):
                    fn(*values)
                raise

        return call

    def is_usable(self):
        return not self.kernels.asserted


class Cuda:
    def function(self, inputs, outputs):
        return pytensor.function(inputs, outputs, inspector.mode(device="cuda", fullgraph=True))

    def is_usable(self):
        return torch.ones(2, device="cuda").sum().item() == 2


@pytest.fixture
def simulated(monkeypatch):
    checks = "inspector.pytensor.torch.conversions.bounds.is_accelerator"
    monkeypatch.setattr(checks, lambda device: True)
    return Simulated()


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return Cuda() if request.param == "cuda" else request.getfixturevalue("simulated")


def performed(inputs, output, *values):
    return pytensor.function(inputs, output, pytensor.compile.Mode("py", None))(*values)


m, k, i, batch = pt.dmatrix("m"), pt.lvector("k"), pt.lscalar("i"), pt.lmatrix("batch")
M = np.arange(12.0).reshape(3, 4)
# An expression, its index, a value that fits, and some that do not.
INDEXED = {
    "rows": (lambda: m[k], k, [2, -3], [[0, 3], [-4, 0]]),
    "columns, reversed": (lambda: m[::-1, k], k, [3, -4], [[4, 0]]),
    "after a new axis": (lambda: m[None, :, k], k, [3, -4], [[0, -5]]),
    "an integer": (lambda: m[1:, i], i, 3, [4, -5]),
    "take_along_axis": (lambda: pt.take_along_axis(m, k[None], 1), k, [3, 0], [[4, 0]]),
    "set": (lambda: m[k].set(m[:2] * 2), k, [2, 0], [[3, 0]]),
    "inc": (lambda: m[:, k].inc(1), k, [3, 3], [[0, 4]]),
    "set at an integer": (lambda: m[i].set(7), i, -3, [3]),
    "a gradient": (lambda: pytensor.grad(m[k].sum(), m), k, [1, 1], [[1, 3]]),
    "a batch": (lambda: vectorize_graph(m[i, ::2], {i: k}), k, [2, 0], [[0, 3]]),
    "a batch of writes": (
        lambda: vectorize_graph(m[k].set(m[:2]), {k: batch}),
        batch,
        [[2, 0], [1, 1]],
        [[[2, 0], [1, 3]]],
    ),
    "a sorter": (
        lambda: pt.searchsorted(m[0], m[:, 1] / 4, sorter=k),
        k,
        [0, 1, 2, 3],
        [[0, 4, 9, 3]],
    ),
    "pivots": (lambda: pt.linalg.lu_solve((m[:, :3] + 9, k), m[:, 0]), k, [1, 2, 2], [[1, 3, 2]]),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_raises_and_the_device_goes_on(device, name):
    make, index, good, bad = INDEXED[name]
    fn, expected = device.function([m, index], make()), performed([m, index], make(), M, good)
    for value in bad:
        with pytest.raises((IndexError, ValueError)):
            fn(M, value)
        assert device.is_usable()
    np.testing.assert_allclose(fn(M, good), expected)


@pytest.mark.parametrize(
    "index", [[0, 2, 1], [-3, 1, 0], [2, 0] * 20], ids=["end", "start", "long"]
)
def test_a_constant_index_is_compared_with_each_new_size(device, index):
    fn = device.function([m], m[index])
    for rows in (np.tile(M, (2, 1)), M):
        np.testing.assert_equal(fn(rows), rows[index])
    with pytest.raises(IndexError):
        fn(M[:2])
    assert device.is_usable()


def test_only_an_index_that_is_data_waits_for_the_device(simulated):
    simulated.function([m], [m[[0, 2, 1]], m[:, [1, -1, 0]].set(m[:, :3]), m[1], m[m > 1]])(M)
    assert simulated.kernels.waits == 0
    simulated.function([m, k], m[k, [0, 3, 1]])(M, [0, 1, 1])
    assert simulated.kernels.waits == 1


def test_an_index_is_checked_on_the_cpu_too_where_a_thread_that_fails_ends_the_process():
    cpu = Simulated()
    with pytest.raises(IndexError):
        cpu.function([m, k], m[k])(M, [0, 99])
    assert cpu.is_usable()


def test_a_negative_count_of_repeats_raises(device):
    fn = device.function([m], pt.repeat(m[0, :2], pt.stack([m.shape[0] - 3, m.shape[1]]), axis=0))
    with pytest.raises(ValueError, match="negative"):
        fn(M[:2])
    assert device.is_usable()
    assert fn(M).tolist() == [1] * 4


REPEATED = {
    "set": lambda: m[k].set(m * 2),
    "columns": lambda: m[:, k].set(m[:, 1:] * 2),
    "pairs": lambda: m[k, k].set(m[:, 0] + 20),
    "ignore_duplicates": lambda: pt.inc_subtensor(m[k], m * 2, ignore_duplicates=True),
    "a batch": lambda: vectorize_graph(m[i * [1, 0, 1]].set(m * 2), {i: k}),
    "constants": lambda: m[[1, 0, 1]].set(m * k[0]),
    "constants of both signs": lambda: m[[2, 0, -1]].set(m * k[0]),
}


@pytest.mark.parametrize("name", REPEATED)
def test_the_last_of_repeated_writes_wins(device, name):
    output = REPEATED[name]()
    found = device.function([m, k], output)(M, [2, 2, -1])
    np.testing.assert_equal(found, performed([m, k], output, M, [2, 2, -1]))


@pytest.mark.parametrize("name", REPEATED)
def test_the_last_write_wins_on_the_cpu(name):
    test_the_last_of_repeated_writes_wins(Simulated(), name)


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
@pytest.mark.portable
def test_the_last_write_wins_among_real_threads(on):
    x, y = pt.dvector("x"), pt.dvector("y")
    fn = pytensor.function([x, k, y], x[k].set(y), inspector.mode(device=on))
    # Half way, where a second thread starts, is the last write to one element.
    places, values = np.repeat([0, 1, 0, 2], [99_999, 1, 1, 99_999]), np.arange(200_000.0)
    assert fn(np.zeros(3), places, values).tolist() == [100_000, 99_999, 199_999]


rate = pt.dvector("rate")
DRAWN = {
    "poisson": (lambda rng: pt.random.poisson(rate, rng=rng), [np.nan, np.inf, 1e19]),
    "negative binomial": (lambda rng: pt.random.negative_binomial(rate, 0.5, rng=rng), [np.nan]),
    "binomial": (lambda rng: pt.random.binomial(rate, 0.5, rng=rng), [np.nan]),
}


@pytest.mark.parametrize("name", DRAWN)
def test_a_parameter_that_numpy_refuses_reaches_no_kernel(device, name):
    make, bad = DRAWN[name]
    fn = device.function([rate], make(pytensor.shared(np.random.default_rng(0))))
    for value in bad:
        with pytest.raises(ValueError):
            fn([2, value])
        assert device.is_usable()
    assert (fn([2, 3]) >= 0).all()


def test_a_poisson_draw_may_pass_32_bits(device):
    draws = pt.random.poisson(rate, size=(2000, 2), rng=pytensor.shared(np.random.default_rng(0)))
    rates = np.array([3, 1e12])
    scores = (device.function([rate], draws)(rates) - rates) / np.sqrt(rates)
    np.testing.assert_allclose([scores.mean(0), scores.std(0)], [[0, 0], [1, 1]], atol=0.1)
