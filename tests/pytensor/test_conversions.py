"""Our conversions against each Op's own `perform`: values, dtypes, gradients and empty shapes."""

from contextlib import suppress

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
import torch
from conversion_cases import FAMILIES, FLOATS, INPUTS, LOOPS, values
from linker_graphs import assert_same, ifelse
from pytensor.compile.mode import Mode
from pytensor.link.pytorch.dispatch import pytorch_funcify
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Argmax
from scipy import special, stats

import inspector
from inspector.pytensor.graphs import Graph
from inspector.pytensor.reference import Evaluate
from inspector.pytensor.torch.conversions import elementwise
from inspector.pytensor.torch.conversions.base import conversion_of

CASES = {
    f"{family}: {name}": make for family, cases in FAMILIES.items() for name, make in cases.items()
}
PERFORM = Mode("py", "minimum_compile")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def outputs_of(make):
    made = make()
    return list(made) if isinstance(made, list | tuple) else [made]


def pair(outputs, **options):
    modes = inspector.mode(**{"backend": "eager"} | options), PERFORM
    with pytensor.config.change_flags(mode=PERFORM, cxx=""):
        return [
            pytensor.function(INPUTS, outputs, mode, on_unused_input="ignore") for mode in modes
        ]


def agree(ours, plain, size, seed=0, rtol=None):
    with pytensor.config.change_flags(mode=PERFORM, cxx=""):
        expected = plain(*values(size, seed))
    assert_same(ours(*values(size, seed)), [np.asarray(each) for each in expected], rtol)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_is_one_graph_and_agrees_with_perform(name):
    ours, plain = pair(outputs_of(CASES[name]), fullgraph=True)
    # The second size makes the sizes symbolic.
    for size in (4, 5):
        agree(ours, plain, size)
    with torch.compiler.set_stance("force_eager"):
        for seed in range(1, 5):
            agree(ours, plain, 3 + seed, seed)
        for size in (0, 1):
            if (expected := performed(ours, size)) is not None:
                assert_same(ours(*values(size)), expected)


def performed(fn, size):
    """Rewrites may change an empty result, so this runs the rewritten graph. It may refuse."""
    inputs = list(map(np.asarray, values(size)))
    with suppress(Exception), pytensor.config.change_flags(mode=PERFORM, cxx=""):
        return [np.asarray(each) for each in Evaluate(Graph.of(fn.maker.fgraph)).outputs(inputs)]


GRADIENTS = ["elementwise: smooth", "elementwise: conditions", "special: error functions"]
GRADIENTS += [f"reductions: {n}" for n in ("products", "extremes", "running", "softmax", "sorting")]
GRADIENTS += [f"shapes: {n}" for n in ("reshape", "diagonals", "joins", "splits", "repeats")]
GRADIENTS += [f"indexing: {n}" for n in ("negative steps", "arrays", "writes", "writes by arrays")]
GRADIENTS += [f"linalg: {n}" for n in ("cholesky", "solve", "triangular", "determinants", "svd")]
GRADIENTS += [name for name in CASES if name.startswith(("convolution", "control"))]


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.slow
@pytest.mark.portable
def test_its_gradient_is_one_graph_and_agrees_too(name):
    outputs = [each for each in outputs_of(CASES[name]) if each.dtype == "float64"]
    cost = pt.add(*[pt.sin(each).sum() for each in outputs], 0)
    found = pytensor.grad(cost, FLOATS, disconnected_inputs="ignore", return_disconnected="none")
    ours, plain = pair([each for each in found if each is not None], fullgraph=True)
    agree(ours, plain, 4, rtol=1e-7)
    with torch.compiler.set_stance("force_eager"):
        agree(ours, plain, 6, 1, rtol=1e-7)


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.slow
@pytest.mark.portable
def test_a_loop_that_cannot_be_unrolled_runs_outside_the_graph(name):
    ours, plain = pair(outputs_of(LOOPS[name]))
    for size in (3, 4):
        agree(ours, plain, size)


@pytest.mark.parametrize(
    "names",
    [
        ["elementwise: division", "elementwise: rounding", "special: incomplete beta"],
        ["indexing: negative steps", "indexing: writes by arrays", "reductions: argmax"],
        ["linalg: failed cholesky", "linalg: solve", "control: taps", "control: assertion"],
    ],
    ids=["arithmetic", "indexing", "solves and loops"],
)
@pytest.mark.slow
@pytest.mark.portable
def test_on_inductor(names):
    outputs = [each for name in names for each in outputs_of(CASES[name])]
    agree(*pair(outputs, backend="inductor", fullgraph=True), 4)


@pytest.mark.parametrize("fallback", [False, True])
def test_a_mask_is_counted_past_the_range_of_its_dtype(fallback):
    mask = pt.vector("mask", dtype="bool")
    counts = mask.cumsum()
    mode = inspector.mode(backend="eager", fallback=fallback)
    fn = pytensor.function([mask], [counts[-1], (counts > 1).sum()], mode)
    assert fn(np.ones(300, bool)) == [300, 299]
    assert inspector.check(fn, np.ones(300, bool)).ok


@pytest.mark.parametrize("make", [lambda v: v > v[0], lambda v: v // v[0], lambda v: v.max()])
def test_unsigned_integers_too_large_to_order_are_refused(make):
    wide = pt.vector("wide", dtype="uint64")
    small = np.array([4, 9], "uint64")
    ours, plain = (
        pytensor.function([wide], make(wide), mode)
        for mode in (inspector.mode(backend="eager"), PERFORM)
    )
    assert_same([ours(small)], [plain(small)])
    with pytest.raises(OverflowError, match="uint64"):
        ours(np.array([4, 2**63 + 1], "uint64"))


@pytest.mark.parametrize("name", CASES)
def test_a_result_shares_no_memory_with_an_input_or_another_result(name):
    ours, _ = pair(outputs_of(CASES[name]))
    given = [np.asarray(each) for each in values(4)]
    with torch.compiler.set_stance("force_eager"):
        results = [np.asarray(each) for each in ours(*given)]
    for index, result in enumerate(results):
        assert not any(np.shares_memory(result, other) for other in [*given, *results[:index]])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_ifelse_does_not_return_the_callers_array(backend):
    c, x, z = pt.dscalar("c"), pt.dvector("x"), pt.dvector("z")
    fn = pytensor.function([c, x, z], ifelse(c > 0, x, z), inspector.mode(backend=backend))
    short, long = np.ones(2), np.ones(3)
    assert not np.shares_memory(fn(1.0, short, long), short)
    assert not np.shares_memory(fn(-1.0, short, long), long)


def test_an_integer_to_a_negative_power_raises_as_in_numpy():
    j, k = pt.lvector("j"), pt.lvector("k")
    fn = pytensor.function([j, k], j**k, inspector.mode(backend="eager"))
    assert fn([2, -3], [0, 3]).tolist() == [1, -27]
    with pytest.raises(ValueError, match="negative integer powers"):
        fn([2, 3], [1, -1])


EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 1e-150, 1e150, -1e150, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    "op",
    [
        each
        for name, each in {**vars(ps), **vars(ps.math)}.items()
        if type(each).__name__ in elementwise.FUNCTIONS | elementwise.ON_OPERANDS
        and each.nin in (1, 2)
        and type(each).__name__ not in ("Cast", "Invert", "AND", "OR", "XOR", "PolyGamma")
    ],
    ids=str,
)
def test_a_scalar_op_agrees_with_numpy_at_the_edges_of_its_domain(op):
    inputs = [pt.dvector() for _ in range(op.nin)]
    given = [each.ravel() for each in np.meshgrid(*[EDGES] * op.nin)]
    graph = Graph.between(inputs, [Elemwise(op)(*inputs)])
    fn = pytensor.function(inputs, graph.outputs[0], inspector.mode(backend="eager"))
    with torch.compiler.set_stance("force_eager"):
        np.testing.assert_allclose(fn(*given), Evaluate(graph).outputs(given)[0], 1e-5, 1e-299)


@pytest.mark.skipif(not hasattr(ps, "ndtri_exp"), reason="this PyTensor has no ndtri_exp")
def test_the_normal_quantile_of_a_logarithm_is_right_where_exp_underflows():
    given = np.concatenate(
        [-np.logspace(-300, 300, 601), [-np.inf, -699, -701, -0.7, 0, 1, np.nan]]
    )
    y = pt.dvector("y")
    fn = pytensor.function([y], Elemwise(ps.ndtri_exp)(y), inspector.mode(backend="eager"))
    np.testing.assert_allclose(fn(given), special.ndtri_exp(given), rtol=1e-12)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_on_cuda(name):
    agree(*pair(outputs_of(CASES[name]), device="cuda"), 4)


def test_a_conversion_that_the_user_registered_comes_first(monkeypatch):
    dispatch = pytorch_funcify.dispatch

    def own(op, **kwargs):
        return lambda v: v.new_tensor(7, dtype=torch.int64)

    monkeypatch.setattr(pytorch_funcify, "dispatch", lambda k: own if k is Argmax else dispatch(k))
    assert conversion_of(INPUTS[0].argmax().owner.op) is None
    assert conversion_of(INPUTS[0].sum().owner.op) is not None


R = pt.random
DRAWS = {
    "normal": (1.0, 2.0),
    "halfnormal": (1.0, 2.0),
    "lognormal": (0.5, 0.3),
    "uniform": (-1.0, 2.0),
    "exponential": (3.0,),
    "invgamma": (3.0, 2.0),
    "beta": (0.3, 2.0),
    "dirichlet": (np.array([0.2, 1.0, 3.0]),),
    "t": (3.0, 1.0, 2.0),
    "cauchy": (1.0, 2.0),
    "halfcauchy": (1.0, 2.0),
    "gumbel": (1.0, 2.0),
    "laplace": (1.0, 2.0),
    "logistic": (1.0, 2.0),
    "pareto": (3.0, 2.0),
    "weibull": (1.5,),
    "chisquare": (np.array([1.0, 5.0]),),
    "bernoulli": (0.3,),
    "binomial": (9, 0.3),
    "betabinom": (9, 2.0, 0.5),
    "poisson": (4.0,),
    "negative_binomial": (3, 0.4),
    "geometric": (0.3,),
    "categorical": (np.array([0.2, 0.0, 0.8]),),
    "multinomial": (5, np.array([0.2, 0.3, 0.5])),
    "multivariate_normal": (np.array([1.0, -1.0]), np.array([[2.0, -1.2], [-1.2, 1.0]])),
    "integers": (-2, 5),
}


def drawing(name, mode, *parameters, size=None, seed=0):
    rng = pytensor.shared(np.random.default_rng(seed))
    advanced, draws = getattr(R, name)(*parameters, size=size, rng=rng).owner.outputs
    return pytensor.function([], draws, mode, updates={rng: advanced})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_numpys_distribution_and_their_state_advances(name):
    size = (4000, 2) if name == "chisquare" else 4000
    modes = inspector.mode(backend="eager", fullgraph=True), PERFORM
    ours, plain = (drawing(name, mode, *DRAWS[name], size=size) for mode in modes)
    first, second, expected = ours(), ours(), plain()
    assert (first.shape, first.dtype) == (expected.shape, expected.dtype)
    assert (first != second).any()
    columns = [np.c_[each, each.reshape(4000, -1).sum(1)].round(9) for each in (first, expected)]
    assert stats.ks_2samp(*columns).pvalue.min() > 1e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_draws_follow_their_seed_check_their_parameters_and_pass_check():
    same, again, other = (
        drawing("normal", inspector.mode(), 0, 1, size=3, seed=s) for s in (1, 1, 2)
    )
    assert inspector.check(same).ok
    assert [same().tolist(), same().tolist()] == [again().tolist(), again().tolist()]
    assert same().tolist() != other().tolist()
    with pytest.raises(ValueError, match="out of its domain"):
        drawing("normal", inspector.mode(backend="eager"), 0, -1)()
