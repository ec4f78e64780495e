"""Small PyTensor graphs for the linker tests.

Each builder returns `(inputs, outputs, calls)`, with a fresh graph and the same data every time.
Unless it says otherwise, the calls are: a first shape, that shape again, and a second shape.
"""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.link.pytorch.dispatch import pytorch_funcify

try:
    from pytensor.conditional.op import ifelse  # PyTensor 3.4
except ImportError:
    from pytensor.ifelse import ifelse  # PyTensor 3.0


def updates_for(outputs):
    """The `updates=` argument for a graph of this module (usually empty)."""
    return {var: var.tag.next_value for var in ancestors(outputs) if hasattr(var.tag, "next_value")}


def _calls(make, sizes=(4, 4, 6)):
    rng = np.random.default_rng(0)
    return [tuple(make(rng, n)) for n in sizes]


def _spd(rng, *shape):
    a = rng.normal(size=(*shape, shape[-1]))
    return a @ a.swapaxes(-1, -2) + shape[-1] * np.eye(shape[-1])


def elemwise():
    """Pointwise maths with a constant and a switch."""
    x, y = pt.dvector("x"), pt.dvector("y")
    out = pt.switch(x > 0, pt.exp(-x) * y, pt.tanh(y) + 2.5)
    return [x, y], [out], _calls(lambda r, n: r.normal(size=(2, n)))


def broadcasting():
    """Matrix, vector and scalar inputs with names that are not identifiers."""
    m, v, s = pt.dmatrix("my data"), pt.dvector("lambda"), pt.dscalar("σ")
    calls = _calls(lambda r, n: (r.normal(size=(n, 3)), r.normal(size=3), np.array(1.5)))
    return [m, v, s], [((m - v) / s).T], calls


def reductions():
    """Sum, max, prod and mean, as four outputs."""
    m = pt.dmatrix("m")
    outs = [m.sum(axis=0), m.max(axis=1), m.prod(), m.mean()]
    return [m], outs, _calls(lambda r, n: [r.normal(size=(n, 3))])


def dot():
    """A float32 dense layer."""
    x, w, b = pt.fmatrix("x"), pt.fmatrix("w"), pt.fvector("b")
    calls = _calls(lambda r, n: [r.normal(size=s).astype("float32") for s in [(n, 3), (3, 2), 2]])
    return [x, w, b], [pt.tanh(x @ w + b)], calls


def slicing():
    """Constant slices."""
    m = pt.dmatrix("m")
    return [m], [m[1:] - m[:-1], m[0, ::2]], _calls(lambda r, n: [r.normal(size=(n, 5))])


def gather():
    """Indexing by an integer vector."""
    x, idx = pt.dvector("x"), pt.lvector("idx")
    calls = _calls(lambda r, n: (r.normal(size=3), r.integers(3, size=n)))
    return [x, idx], [pt.exp(x)[idx]], calls


def inc_subtensor():
    """A scatter-add with repeated indices, and a slice assignment."""
    x, y, idx = pt.dvector("x"), pt.dvector("y"), pt.lvector("idx")
    outs = [pt.inc_subtensor(x[idx], y), pt.set_subtensor(x[:2], y[:2])]
    calls = _calls(lambda r, n: (r.normal(size=3), r.normal(size=n), r.integers(3, size=n)))
    return [x, y, idx], outs, calls


def logistic_gradient():
    """Logistic loss and its gradient."""
    x, y, w = pt.dmatrix("x"), pt.dvector("y"), pt.dvector("w")
    p = pt.sigmoid(x @ w)
    loss = -(y * pt.log(p) + (1 - y) * pt.log(1 - p)).sum()
    calls = _calls(
        lambda r, n: (r.normal(size=(n, 3)), r.integers(2, size=n) * 1.0, r.normal(size=3))
    )
    return [x, y, w], [loss, pytensor.grad(loss, w)], calls


def mlp_gradient():
    """A two-layer network and its gradients."""
    x, w1, w2 = pt.dmatrix("x"), pt.dmatrix("w1"), pt.dmatrix("w2")
    loss = ((pt.tanh(x @ w1) @ w2) ** 2).sum()
    calls = _calls(lambda r, n: [r.normal(size=s) for s in [(n, 3), (3, 5), (5, 2)]])
    return [x, w1, w2], [loss, *pytensor.grad(loss, [w1, w2])], calls


def softmax():
    """Softmax, and a log of softmax for the rewriter to stabilise."""
    z = pt.dmatrix("z")
    outs = [pt.special.softmax(z, axis=-1), pt.log(pt.special.softmax(z, axis=0))]
    return [z], outs, _calls(lambda r, n: [r.normal(size=(n, 3))])


def rewritten():
    """log(1 + x) and x * y / y, which the rewriter replaces."""
    x, y = pt.dvector("x"), pt.dvector("y")
    out = pt.log(1 + x) + x * y / y
    return [x, y], [out], _calls(lambda r, n: r.uniform(0.5, 2, size=(2, n)))


def linalg():
    """Inverse, determinant and eigenvalues."""
    a = pt.dmatrix("a")
    outs = [pt.linalg.inv(a), pt.linalg.det(a), pt.linalg.eigh(a)[0]]
    return [a], outs, _calls(lambda r, n: [_spd(r, n)])


def blockwise():
    """A batched inverse and a batched matrix product (inner graphs under vmap)."""
    a, b = pt.dtensor3("a"), pt.dtensor3("b")
    calls = _calls(lambda r, n: (_spd(r, n, 3), r.normal(size=(n, 3, 2))))
    return [a, b], [pt.linalg.inv(a), a @ b], calls


def op_from_graph():
    """Nested OpFromGraphs, with the inner one used twice."""
    a, b = pt.dvector("a"), pt.dvector("b")
    inner = OpFromGraph([a, b], [pt.sin(a) * b], inline=False, name="inner")
    outer = OpFromGraph([a, b], [inner(a, b) + a, a - b], inline=False, name="outer")
    x, y = pt.dvector("x"), pt.dvector("y")
    return [x, y], [inner(*outer(x, y))], _calls(lambda r, n: r.normal(size=(2, n)))


def join_and_cumsum():
    """Concatenation, cumulative sum and sort."""
    x, y = pt.dvector("x"), pt.dvector("y")
    joined = pt.concatenate([x, y])
    return [x, y], [pt.cumsum(joined), pt.sort(joined)], _calls(lambda r, n: r.normal(size=(2, n)))


def shared_updates():
    """Gradient descent on a shared variable. Pass `updates=updates_for(outputs)`."""
    w = pytensor.shared(np.zeros(3), name="w")
    x, y = pt.dmatrix("x"), pt.dvector("y")
    loss = ((x @ w - y) ** 2).sum()
    w.tag.next_value = w - 0.01 * pytensor.grad(loss, w)
    return [x, y], [loss], _calls(lambda r, n: (r.normal(size=(n, 3)), r.normal(size=n)))


def if_else():
    """A two-output IfElse branches on a tensor. Calls: true, false, true."""
    c, x = pt.dscalar("c"), pt.dvector("x")
    a, b = ifelse(c > 0, (pt.exp(x), x + 1), (pt.sin(x), x - 1))
    return [c, x], [a * b], [(np.array(v), np.arange(4.0)) for v in (1.0, -1.0, 2.0)]


def uneven():
    """GRAPH BREAK: the sides of an IfElse differ in shape. Calls: true, true, false."""
    c, x = pt.dscalar("c"), pt.dvector("x")
    a, b = ifelse(c > 0, (pt.exp(x), x + 1), (pt.sin(x[1:]), x[1:] - 1))
    return [c, x], [a * b], [(np.array(v), np.arange(4.0)) for v in (1.0, 2.0, -1.0)]


def checked():
    """Assert branches on a tensor."""
    from pytensor.raise_op import Assert

    x = pt.dvector("x")
    positive = Assert("x must be positive")(x, pt.all(x > 0))
    return [x], [pt.log(positive).sum()], _calls(lambda r, n: [r.uniform(0.5, 2, size=n)])


def scan():
    x = pt.dvector("x")
    out = pytensor.scan(
        lambda v, acc: 0.5 * acc + v,
        sequences=x,
        outputs_info=pt.zeros((), dtype="float64"),
        return_updates=False,
    )
    return [x], [out], _calls(lambda r, n: [r.normal(size=n)])


def cholesky():
    a = pt.dmatrix("a")
    return [a], [pt.linalg.cholesky(a)], _calls(lambda r, n: [_spd(r, n)])


def owens_t():
    """UNCONVERTIBLE: torch has no such function."""
    x = pt.dvector("x")
    return [x], [pt.owens_t(x, 2.0)], _calls(lambda r, n: [r.normal(size=n)])


class InSingle(Op):
    """Divides a vector by 3. Its conversion does so in single precision."""

    __props__ = ()

    def make_node(self, v):
        return Apply(self, [v], [pt.dvector()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] / 3


pytorch_funcify.register(InSingle)(lambda op, **kwargs: lambda v: v.float() / 3)


WORKING = [
    elemwise,
    broadcasting,
    reductions,
    dot,
    slicing,
    gather,
    inc_subtensor,
    logistic_gradient,
    mlp_gradient,
    softmax,
    rewritten,
    linalg,
    blockwise,
    op_from_graph,
    join_and_cumsum,
    if_else,
    checked,
    scan,
    cholesky,
    shared_updates,
]
GRAPH_BREAKS = [uneven]
UNCONVERTIBLE = [owens_t]


def build(graph, mode, **options):
    """The function of a builder, and the calls to make."""
    inputs, outputs, calls = graph()
    updates = updates_for(outputs)
    options.setdefault("name", graph.__name__)
    return pytensor.function(inputs, outputs, mode=mode, updates=updates, **options), calls


def assert_same(actual, expected, rtol=None):
    """Equal in value, shape and dtype, and NumPy's."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert isinstance(got, np.ndarray | np.generic)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        tolerance = rtol or (1e-5 if wanted.dtype == "float32" else 1e-9)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance / 100)
