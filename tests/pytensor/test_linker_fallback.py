"""`fallback=True` makes every graph right, whatever torch does with its nodes."""

from copy import deepcopy

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from linker_graphs import UNCONVERTIBLE, InSingle, assert_same, build, ifelse
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.pytorch.dispatch import pytorch_funcify
from pytensor.printing import Print
from pytensor.scalar import ScalarLoop, float64
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.fft import rfft
from pytensor.tensor.signal import convolve1d

import inspector

x, a, k, single = pt.dvector("x"), pt.dmatrix("a"), pt.lvector("k"), pt.fvector("single")
n, c = pt.lscalar("n"), pt.dscalar("c")
INPUTS = [x, a, k, single, n, c]


def values(size):
    rng = np.random.default_rng(size)
    root = rng.normal(size=(size, size))
    return (
        rng.uniform(0.1, 0.9, size),
        root @ root.T + size * np.eye(size),
        rng.integers(0, 3, size),
        rng.normal(size=size).astype("float32"),
        2,
        size - 4.5,
    )


def scalar_loop():
    state, rate = float64("state"), float64("rate")
    loop = ScalarLoop(init=[state], constant=[rate], update=[state * rate + 0.1])
    return Elemwise(loop)(3, x, x)


def running_sum():
    zero = pt.zeros((), dtype="float64")
    return pytensor.scan(lambda v, s: s + v, sequences=x, outputs_info=zero, return_updates=False)


EXPRESSIONS = {
    # The stock linker has no conversion for these, gets them wrong, or breaks the graph.
    "solve": lambda: pt.linalg.solve(a, x),
    "solve_triangular": lambda: pt.linalg.solve_triangular(a, x, lower=True),
    "expm": lambda: pt.linalg.expm(a / 10),
    "argmax": lambda: pt.argmax(x),
    "nonzero": lambda: pt.nonzero(x > 0.5)[0],
    "diagonal": lambda: pt.diag(a),
    "searchsorted": lambda: pt.searchsorted(pt.sort(x), x),
    "fft": lambda: rfft(a),
    "convolution": lambda: convolve1d(x, x[:2]),
    "log1mexp": lambda: pt.log1mexp(-x),
    "negative_step": lambda: x[::-1] + 1,
    "cube": lambda: x**3,
    "scan_gradient": lambda: pytensor.grad((running_sum() ** 2).sum(), x),
    "batched_cholesky": lambda: pt.linalg.cholesky(pt.stack([a, 2 * a])),
    "power": lambda: x**c,
    "modulo": lambda: x % 0.3,
    "round": lambda: pt.round(x * 10),
    "roll": lambda: pt.roll(x, 1),
    "gamma": lambda: pt.gamma(x),
    "betainc": lambda: pt.betainc(2.0, 3.0, x),
    "eq": lambda: pt.eq(k, 1),
    "isclose": lambda: pt.isclose(x, x[0]),
    "max_gradient": lambda: pytensor.grad(x.max(), x),
    "single_ifelse": lambda: ifelse(c > 0, x + 1, x - 1),
    "integer_switch": lambda: pt.switch(k, x, -x),
    "mixed_dot": lambda: pt.dot(single, a),
    "inc_columns": lambda: pt.inc_subtensor(a[:, k], 1.0),
    "integer_division": lambda: k / (k + 3),
    "integer_exp": lambda: pt.exp(k),
    "integer_sqrt": lambda: pt.sqrt(k),
    "scalar_loop": scalar_loop,
    "wide_sum": lambda: single.sum(dtype="float64"),
    "reshape": lambda: a.reshape((a.shape[0] * a.shape[1],)),
    "index": lambda: x[n] + x[:n],
    "eye": lambda: pt.eye(x.shape[0]) * x,
    "repeat": lambda: pt.repeat(x, n),
    "tile": lambda: pt.tile(x, 2),
    "pad": lambda: pt.pad(x, 1),
    "join_gradient": lambda: pytensor.grad((pt.concatenate([x, x * c]) ** 2).sum(), x),
    "arange": lambda: pt.arange(x.shape[0]) * x,
    "tril": lambda: pt.tril(a),
    "mask": lambda: x[x > 0.5],
}


def lenient(**options):
    return inspector.mode(backend="eager", fallback=True, **options)


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.slow
@pytest.mark.portable
def test_expression_matches_fast_compile(name):
    output = EXPRESSIONS[name]()
    ours, plain = (
        pytensor.function(INPUTS, [output], mode=mode, on_unused_input="ignore")
        for mode in (lenient(), "FAST_COMPILE")
    )
    for size in (4, 5):
        assert_same(ours(*values(size)), plain(*values(size)))


@pytest.mark.parametrize("graph", UNCONVERTIBLE)
def test_unconvertible_graph_runs_and_is_marked(graph):
    ours, calls = build(graph, lenient())
    plain, _ = build(graph, "FAST_COMPILE")
    expected = [deepcopy(plain(*args)) for args in calls]
    with inspector.record() as rec:
        for args, wanted in zip(calls, expected, strict=True):
            assert_same(ours(*args), wanted)
    op = graph.__name__.capitalize()
    assert len(rec.calls) == len(calls)
    for compilation in rec.compilations:
        marked = [each.op for each in compilation.stages["rewritten"].nodes if each.mark]
        assert op in marked
    (finding,) = [each for each in rec.findings if each.kind == "fallback" and op in each.message]
    assert finding.location.file.endswith("linker_graphs.py")


def test_only_the_wrong_node_falls_back_and_the_trial_is_not_recorded():
    fn = pytensor.function([k, x], pt.sin(x) + InSingle()(k), mode=lenient())
    with inspector.record() as rec:
        for _ in range(2):
            fn(np.arange(3), np.ones(3))
    assert [call.outcome for call in rec.calls] == ["compile", "hit"]
    nodes = rec.compilations[0].stages["rewritten"].nodes
    (marked,) = [each for each in nodes if each.mark == "fallback"]
    assert (marked.op, marked.note) == ("InSingle", "gives float32 instead of float64")
    assert [site.culprit for site in rec.breaks] == ["InSingle"]


def test_a_recompile_after_a_fallback_is_blamed_on_the_input():
    fn = pytensor.function([a], pt.exp(pt.owens_t(a, 2.0)), mode=lenient())
    with inspector.record() as rec:
        fn(np.eye(2)), fn(np.eye(3))
    assert [(cause.kind, cause.name) for cause in rec.calls[1].causes] == [("shape", "a")]
    assert sorted(each.kind for each in rec.findings) == ["fallback", "varying_size"]


def test_random_draws_follow_the_generator():
    def draws(mode):
        rng = pytensor.shared(np.random.default_rng(7))
        advanced, noise = pt.random.normal(x, 1.0, rng=rng).owner.outputs
        fn = pytensor.function([x], noise * 2, updates={rng: advanced}, mode=mode)
        return [fn(np.zeros(3)) for _ in range(3)]

    assert_same(draws(lenient()), draws("FAST_COMPILE"))


def test_first_call_updates_shared_variables_once():
    total = pytensor.shared(np.zeros(2), name="total")
    fn = pytensor.function([x], [], updates={total: total + x**3}, mode=lenient())
    fn(np.array([1.0, 2.0]))
    assert total.get_value().tolist() == [1, 8]


def test_a_first_call_with_wrong_values_leaves_the_trial_open():
    fn = pytensor.function([a, k], pt.dot(a, k / (k + 3)), mode=lenient())
    with pytest.raises(ValueError, match="Dot"):
        fn(np.eye(2), np.arange(3))
    assert_same([fn(np.eye(3), np.arange(3))], [np.array([0, 1 / 4, 2 / 5])])


class Twice(Op):
    __props__ = ()

    def make_node(self, v):
        return Apply(self, [v], [v.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]


class Untraceable(Twice):
    pass


@pytorch_funcify.register(Untraceable)
def _(op, **kwargs):
    def twice(v):
        return v.reshape(7) if torch.compiler.is_compiling() else 2 * v

    return twice


def test_a_node_that_fails_only_under_the_compiler_falls_back():
    fn = pytensor.function([x], Untraceable()(pt.exp(x)), mode=lenient())
    assert fn(np.zeros(2)).tolist() == [2, 2]


class WrongBelowZero(Twice):
    pass


class RaisesBelowZero(Twice):
    pass


@pytorch_funcify.register(WrongBelowZero)
def _(op, **kwargs):
    return lambda v: 2 * v.abs()


@pytorch_funcify.register(RaisesBelowZero)
def _(op, **kwargs):
    return lambda v: 2 * torch.linalg.cholesky(v.diag()).diag() ** 2


@pytest.mark.parametrize("op", [WrongBelowZero, RaisesBelowZero])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_conversion_that_is_right_only_on_the_first_values_falls_back_later(
    op, is_nested, capsys
):
    twice = OpFromGraph([x], [op()(x)], inline=False) if is_nested else op()
    fn = pytensor.function([x], twice(Print("given")(x) - 1) + 1, mode=lenient())
    for given in ([2.0, 5.0], [5.0, 2.0], [-2.0, 5.0], [2.0, -5.0]):
        np.testing.assert_allclose(fn(np.array(given)), 2 * np.array(given) - 1)
    assert capsys.readouterr().out.count("given") == 4


def test_nothing_is_registered():
    before = dict(pytorch_funcify.registry)
    fn = pytensor.function([x], Twice()(x), mode=lenient())
    assert fn(np.ones(2)).tolist() == [2, 2]
    assert dict(pytorch_funcify.registry) == before
    with pytest.raises(NotImplementedError):
        pytensor.function([x], Twice()(x), mode=inspector.mode())


def test_meta_gives_the_shapes_of_nodes_that_fall_back():
    fn = pytensor.function([a], pt.owens_t(a, 2.0)[1:] * 2, mode=lenient(device="meta"))
    assert [fn(np.eye(size)).shape for size in (3, 5)] == [(2, 3), (4, 5)]
