"""Expressions for each family of Ops, over inputs of seeded sizes and values."""

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from linker_graphs import ifelse
from pytensor.raise_op import Assert
from pytensor.scan.utils import until
from pytensor.tensor import extra_ops, linalg, signal, special
from pytensor.tensor.elemwise import Elemwise

#: `x` is positive and below 1, `z` has both signs, and `a` is positive definite. `m` is not square.
x, z, single = pt.dvector("x"), pt.dvector("z"), pt.fvector("single")
a, m, stack = pt.dmatrix("a"), pt.dmatrix("m"), pt.dtensor3("stack")
k, small, flags = pt.lvector("k"), pt.bvector("small"), pt.vector("flags", dtype="bool")
n, c = pt.lscalar("n"), pt.dscalar("c")
INPUTS = [x, z, single, a, m, stack, k, small, flags, n, c]
FLOATS = [x, z, a, m, stack, c]


def values(size, seed=0):
    rng = np.random.default_rng([size, seed])
    roots = rng.normal(size=(3, size, size))
    definite = roots @ roots.swapaxes(1, 2) + size * np.eye(size)
    return (
        rng.uniform(0.1, 0.9, size),
        rng.normal(size=size) * 3,
        rng.normal(size=size).astype("float32"),
        definite[0],
        rng.normal(size=(size, size + 1)),
        definite[1:],
        rng.integers(-size, max(size, 1), size),
        rng.integers(-9, 9, size).astype("int8"),
        rng.random(size) < 0.5,
        np.int64(2),
        rng.normal(),
    )


def scan(step, *given, **options):
    return pytensor.scan(step, *given, return_updates=False, **options)


def composite():
    p, q = ps.float64("p"), ps.int64("q")
    return Elemwise(ps.Composite([p, q], [ps.exp(p) / (q + 99), q * 2]))(z[:, None], k[None])


def scalar_loop():
    state, rate = ps.float64("state"), ps.float64("rate")
    return Elemwise(ps.ScalarLoop([state], [state * rate + 0.1], [rate]))(3, x, z)


def eigen(values, vectors):
    """The signs of eigenvectors are arbitrary."""
    return [values, (vectors * values) @ vectors.T]


def singular(u, s, v):
    return [s, (u[:, : s.shape[0]] * s) @ v[: s.shape[0]]]


SMOOTH = [pt.sin, pt.cos, pt.tan, pt.sinh, pt.cosh, pt.tanh, pt.exp, pt.exp2, pt.expm1, pt.log]
SMOOTH += [pt.log2, pt.log10, pt.log1p, pt.sqrt, pt.arcsin, pt.arccos, pt.arctan, pt.arcsinh]
SMOOTH += [pt.arctanh, pt.reciprocal, pt.sqr, pt.sigmoid, pt.softplus, pt.deg2rad]
ROUNDING = [pt.ceil, pt.floor, pt.trunc, pt.round, pt.round_half_away_from_zero, pt.sign, pt.abs]
COMPARISONS = [pt.eq, pt.neq, pt.lt, pt.le, pt.gt, pt.ge, pt.maximum, pt.minimum]

ELEMENTWISE = {
    "smooth": lambda: [f(x) for f in SMOOTH],
    "out of their domains": lambda: [f(z) for f in SMOOTH],
    "of integers": lambda: [f(v) for f in (pt.exp, pt.sqrt, pt.sin, pt.sign) for v in (k, small)],
    "rounding": lambda: [f(v) for f in ROUNDING for v in (z, k / 2, pt.log(z))],
    "comparisons": lambda: [
        f(p, q) for f in COMPARISONS for p, q in [(k, single), (z[:, None], x)]
    ],
    "division": lambda: [
        k / (k + 99),
        k // small,
        k % small,
        z // x,
        z % -x,
        single / k,
        small / 3,
    ],
    "powers": lambda: [x**z, z**3, z**-2, k**2, 2.0**k, single**c, x**0.5, pt.arctan2(z, k)],
    "logic": lambda: [flags & (z > 0), flags | ~flags, k ^ small, ~k, flags + flags, flags * z],
    "conditions": lambda: [pt.switch(k, x, -1), pt.switch(z, k, single), pt.clip(z, -x, c)],
    "tests": lambda: [pt.isnan(pt.log(z)), pt.isinf(1 / k), pt.isclose(x, x + z * 1e-5)],
    "casts": lambda: [
        z.astype("int32"),
        z.astype("bool"),
        abs(k).astype("uint32") + 1,
        pt.fill(m, c),
    ],
    "composite": composite,
    "scalar loop": scalar_loop,
}
SPECIAL = {
    "error functions": lambda: [pt.erf(z), pt.erfc(z), pt.erfcx(z), pt.erfinv(x), pt.erfcinv(x**9)],
    "gamma": lambda: [f(v) for f in (pt.gamma, pt.gammaln, pt.psi) for v in (z, x * 40)],
    "polygamma": lambda: [pt.tri_gamma(x * 9), pt.polygamma(2, x), pt.polygamma(abs(k), x)],
    "incomplete gamma": lambda: [f(x * 9, abs(z)) for f in (pt.gammainc, pt.gammaincc)],
    "incomplete beta": lambda: [pt.betainc(abs(z) * s, abs(c) + 1, x) for s in (0.01, 1, 99)],
    "bessel": lambda: [pt.i0(z), pt.i1(z)],
    "logarithms": lambda: [pt.log1mexp(-abs(z)), pt.softplus(z * 20), pt.logaddexp(z, x)],
}
REDUCTIONS = {
    "sums": lambda: [stack.sum(), stack.sum((0, 2)), single.sum(dtype="float64"), small.sum()],
    "products": lambda: [m.prod(0), m.prod(), small.prod(), flags.all(), (m > 0).any(1)],
    "moments": lambda: [m.mean(1), m.std(), k.mean(), pt.logsumexp(m, 1)],
    "extremes": lambda: [stack.max((1, 2)), m.min(0), k.max(), flags.max(), pt.log(z).max()],
    "argmax": lambda: [m.argmax(), m.argmin(1), stack.argmax((0, 2)), flags.argmax(), k.argmax()],
    "running": lambda: [m.cumsum(1), m.cumprod(0), k.cumsum(), m.cumsum(), pt.diff(z)],
    # Narrow integers are totalled in 64 bits, whatever the Op declares.
    "counts": lambda: [flags.cumsum(), flags.astype("uint8").cumsum(), small.cumprod() > 99],
    "softmax": lambda: [special.softmax(m, 0), special.log_softmax(stack, axis=None)],
    "sorting": lambda: [
        pt.sort(m, 0),
        pt.argsort(z),
        pt.argsort(k, kind="stable"),
        pt.sort(m, None),
    ],
    "searching": lambda: [
        pt.searchsorted(pt.sort(pt.log(z)), pt.log(m)),
        pt.searchsorted(pt.sort(k), small, side="right"),
        pt.searchsorted(z, x, sorter=pt.argsort(z)),
    ],
    "nonzero": lambda: pt.nonzero(m > 0),
}
SHAPES = {
    "reshape": lambda: [m.reshape((m.shape[1], m.shape[0])), stack.flatten(2), m.ravel(), m.T],
    "sizes": lambda: [z / z.shape[0], m.shape * 2, pt.zeros((m.shape[1] // 2, n)), m.size + k],
    "ranges": lambda: [pt.arange(z.shape[0]) * z, pt.arange(n, -5, -2), pt.arange(0.5, 3.0, 0.75)],
    "diagonals": lambda: [pt.eye(*m.shape, 1), pt.diag(z), pt.diag(m, 1), pt.tril(m), pt.trace(a)],
    "filled diagonals": lambda: [pt.fill_diagonal(m.T, c), pt.fill_diagonal_offset(m, c, -1)],
    "joins": lambda: [pt.concatenate([z, k, x]), pt.stack([a, a.T], 1), pt.stack([c, n, c])],
    "splits": lambda: pt.split(m, pt.stack([1, m.shape[1] - 1]), n_splits=2, axis=1),
    "repeats": lambda: [
        pt.repeat(z, n),
        pt.tile(m, (2, 1)),
        pt.roll(z, 1),
        pt.alloc(z, n, *z.shape),
    ],
    "repeats by data": lambda: pt.repeat(z, abs(k)),
    "padding": lambda: [pt.pad(m, 1), pt.pad(z, 2, mode="edge")],
    "window": lambda: extra_ops.bartlett(z.shape[0]),
}
INDEXING = {
    "slices": lambda: [m[1:, :n], z[-n:], m[..., ::2], stack[1, :, -1:], z[None, 9:]],
    "negative steps": lambda: [z[::-1], m[n::-1, :0:-2], z[-9::-1], z[9:-9:-3], z[:-1:-1]],
    "integers": lambda: [z[n], m[-1, n], m[z.argmax()], stack[:, k[0], ::-1]],
    "arrays": lambda: [z[k], m[:, k], a[k, k], a[k[:, None], k], stack[1, :, k], m[::-1, k]],
    "masks": lambda: [z[flags], m[m > 0], stack[::-1, flags]],
    "writes": lambda: [
        m[1:, ::-2].set(c),
        m[::-1, 0].inc(z),
        z[:n].inc(1),
        m[:, z.argmax()].set(x),
    ],
    "writes by arrays": lambda: [
        z[k].inc(x),
        m[:, k].inc(a),
        a[k, k].inc(1),
        stack[0, :, k].inc(a),
    ],
    "writes by masks": lambda: [z[flags].set(c), m[m > 0].inc(1)],
    "flat indices": lambda: [
        *pt.unravel_index(abs(k), m.shape),
        pt.ravel_multi_index((k, small), m.shape, mode="wrap", order="F"),
    ],
}
LINALG = {
    "products": lambda: [a @ m, single @ a, k @ k, stack @ m, pt.outer(k, z), linalg.kron(a, m)],
    "einsum": lambda: pt.einsum("bij,jk,i->bk", stack, m, z),
    "cholesky": lambda: [linalg.cholesky(a), linalg.cholesky(stack, lower=False)],
    "failed cholesky": lambda: linalg.cholesky(pt.stack([a, -a])),
    "solve": lambda: [linalg.solve(a + m[:, 1:], z), linalg.solve(stack, z[None], b_ndim=1)],
    "symmetric solve": lambda: [
        linalg.solve(pt.triu(a), m, assume_a="sym"),
        linalg.solve(a, m, assume_a="pos"),
    ],
    "triangular": lambda: [
        linalg.solve_triangular(a, z, lower=True),
        linalg.solve_triangular(stack, m),
    ],
    "unit diagonal": lambda: linalg.solve_triangular(a, m, unit_diagonal=True),
    "by a factor": lambda: [linalg.cho_solve((a, lower), m) for lower in (True, False)],
    "determinants": lambda: [linalg.det(stack), *linalg.slogdet(-a)],
    "inverses": lambda: [linalg.inv(stack), linalg.pinv(m), linalg.matrix_power(a, 3)],
    "eigh": lambda: [*eigen(*linalg.eigh(a + a.T)), linalg.eigvalsh(a + a.T, stack[0])],
    "eig": lambda: pt.sort(abs(linalg.eig(a)[0])),
    "svd": lambda: [*singular(*linalg.svd(m, False)), linalg.svd(stack, compute_uv=False)],
    "qr": lambda: [*linalg.qr(m.T, mode="economic"), *linalg.qr(m)],
    "lu": lambda: [*linalg.lu(m[:, 1:]), linalg.lu_solve(linalg.lu_factor(m[:, 1:]), z)],
    "expm": lambda: [linalg.expm(a / 9), linalg.expm(a / 999)],
    "blocks": lambda: [linalg.block_diag(a, m), linalg.block_diag(stack, m)],
}
CONVOLUTION = {
    "in one dimension": lambda: [signal.convolve1d(z, x[:2], mode) for mode in ("full", "valid")],
    "with the longer second": lambda: signal.convolve1d(k[:2], z, "valid"),
    "in batches": lambda: signal.convolve1d(m, a[:, :2]),
    "in two dimensions": lambda: [signal.convolve2d(m, a[:2], mode) for mode in ("full", "valid")],
}
CONTROL = {
    "branch": lambda: [ifelse(c > 0, x + 1, z), ifelse(z.shape[0] > 3, m, a)],
    "assertion": lambda: Assert("positive")(z, (x > 0).all(), x.shape[0] < 99),
    "vectorized": lambda: pt.vectorize(lambda v: v[::-1].cumsum(), "(n)->(n)")(stack),
    "map": lambda: scan(lambda row, v: row * v + c, sequences=[m, z]),
    "recurrence": lambda: scan(lambda v, h: pt.tanh(a @ h / 9 + v), sequences=z, outputs_info=x),
    "last state": lambda: scan(lambda h: h * x + 1, outputs_info=z, n_steps=n + 1)[-1],
    "taps": lambda: scan(
        lambda u, v, p, q: [p * u - q * v, p + q],
        sequences={"input": z, "taps": [-1, 0]},
        outputs_info=[{"initial": x[:3], "taps": [-3, -1]}, None],
    ),
    "backwards": lambda: scan(
        lambda v, s: s * c + v, z, pt.zeros((), "float64"), go_backwards=True
    ),
}
FAMILIES = {
    "elementwise": ELEMENTWISE,
    "special": SPECIAL,
    "reductions": REDUCTIONS,
    "shapes": SHAPES,
    "indexing": INDEXING,
    "linalg": LINALG,
    "convolution": CONVOLUTION,
    "control": CONTROL,
}
#: These are right, but loop on data or for long, and so run outside the graph.
LOOPS = {
    "long scan": lambda: scan(lambda h: h * 0.9 + x, outputs_info=z, n_steps=70),
    "while": lambda: scan(lambda h: (h * 2, until(h.sum() > 9)), outputs_info=x, n_steps=20),
    "gradient of gammainc": lambda: pytensor.grad(pt.gammainc(x * 3, abs(z)).sum(), x),
}
