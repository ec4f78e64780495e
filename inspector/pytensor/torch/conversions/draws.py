"""Random variables. In a graph, a generator is a seed, which each draw gives to one of torch's."""

import math
from typing import Any

import torch

from inspector.compat.torch.private import standard_gamma
from inspector.pytensor.graphs import Apply
from inspector.pytensor.torch.conversions.base import (
    Functor,
    Linking,
    NoConversion,
    converts,
    dtype_of,
    is_pytensors,
    number,
)
from inspector.pytensor.torch.conversions.operators import EAGER_STEPS, eager_step, required

#: NumPy's limit, under which a draw fits in 64 bits.
_LARGEST_RATE = 2**63 - 10 * 2**31.5
#: CUDA's draws have 32 bits. From here on, the normal distribution is as good.
_NORMAL_RATE = 2**30


def _mixed(seed: int, salt: int) -> int:
    """SplitMix64's output function, which takes near numbers far apart."""
    value = (seed + (salt + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ value >> shift) * factor % 2**64
    return (value ^ value >> 31) >> 1


def _drawing(draw: Functor) -> Functor:
    def step(salt: int, seed: Any, *given: Any) -> Any:
        generator = torch.Generator(given[-1].device).manual_seed(_mixed(int(seed), salt))
        return draw(*[each.contiguous() for each in given], generator=generator)

    return step


def _multinomial(n: Any, p: Any, generator: Any) -> Any:
    left, counts, rests = n, [], p.flip(-1).cumsum(-1).flip(-1)
    for share, rest in zip(p.unbind(-1), rests.unbind(-1), strict=True):
        counts.append(torch.binomial(left, (share / rest).nan_to_num(0).clamp(0, 1), generator))
        left = left - counts[-1]
    return torch.stack(counts, -1)


def _poisson(rate: Any, generator: Any) -> Any:
    """On an accelerator, torch checks the rate by an assertion in its kernel."""
    largest = float(rate.max()) if rate.numel() else 0
    if not largest <= _LARGEST_RATE:
        raise ValueError("the rate of a Poisson draw is NaN or too large")
    if largest <= _NORMAL_RATE:
        return torch.poisson(rate, generator)
    small = torch.poisson(rate.clamp(max=_NORMAL_RATE), generator)
    large = rate + rate.sqrt() * torch.empty_like(rate).normal_(generator=generator)
    return torch.where(rate <= _NORMAL_RATE, small, large.round())


EAGER_STEPS.update(
    advance=lambda salt, seed: torch.tensor(_mixed(int(seed), salt)),
    uniform=_drawing(lambda like, generator: torch.empty_like(like).uniform_(generator=generator)),
    normal=_drawing(lambda like, generator: torch.empty_like(like).normal_(generator=generator)),
    gamma=_drawing(standard_gamma),
    poisson=_drawing(_poisson),
    binomial=_drawing(torch.binomial),
    multinomial=_drawing(_multinomial),
)


def _draw(seed: Any, kind: str, *given: Any, salt: int = 1) -> Any:
    """Two draws from one seed are independent if their salts differ. 0 is for the next seed."""
    return eager_step(kind, salt, [seed, *given])


def _open_uniform(seed: Any, like: Any, salt: int = 1) -> Any:
    return _draw(seed, "uniform", like, salt=salt).clamp(min=torch.finfo(like.dtype).eps / 4)


def _dirichlet(seed: Any, alpha: Any) -> Any:
    # In logarithms, since a gamma draw with a small shape underflows.
    boosted = _draw(seed, "gamma", alpha + 1).log()
    return (boosted + _open_uniform(seed, alpha, 2).log() / alpha).softmax(-1)


def _beta(seed: Any, a: Any, b: Any) -> Any:
    return _dirichlet(seed, torch.stack([a, b], -1))[..., 0]


def _cauchy(seed: Any, like: Any) -> Any:
    return (math.pi * (_open_uniform(seed, like) - 0.5)).tan()


def _exponential(seed: Any, like: Any, salt: int = 1) -> Any:
    return -_open_uniform(seed, like, salt).log()


def _student(seed: Any, df: Any, loc: Any, scale: Any) -> Any:
    spread = (df / 2 / _draw(seed, "gamma", df / 2, salt=2)).sqrt()
    return loc + scale * _draw(seed, "normal", loc) * torch.where(df.isinf(), 1, spread)


def _multivariate_normal(seed: Any, mean: Any, covariance: Any) -> Any:
    values, vectors = torch.linalg.eigh(covariance)
    fits = (values >= -1e-8 * values.abs().amax(-1, True)).all()
    values = required(values, fits, ValueError, "the covariance is not positive semidefinite")
    noise = values.clamp(min=0).sqrt() * _draw(seed, "normal", mean)
    return mean + (vectors @ noise.unsqueeze(-1)).squeeze(-1)


def _categorical(seed: Any, p: Any) -> Any:
    below = p.cumsum(-1) < _open_uniform(seed, p[..., :1])
    return below.sum(-1).clamp(max=p.shape[-1] - 1)


def _integers(seed: Any, low: Any, high: Any) -> Any:
    fits = ((low < high) & (high - low <= 2**40) & (low.abs() < 2**52)).all()
    low = required(low, fits, ValueError, "integers are drawn from a range of 1 to 2**40")
    return low + ((high - low) * _draw(seed, "uniform", low)).floor()


#: By the Op's class: the draw, and for each parameter whether it is any number (`.`), one that is
#: not negative (`+`), a probability (`p`), or a count (`n`).
DISTRIBUTIONS: dict[str, tuple[Functor, str]] = {
    "Normal": (lambda s, loc, scale: loc + scale * _draw(s, "normal", loc), ".+"),
    "HalfNormal": (lambda s, loc, scale: loc + scale * _draw(s, "normal", loc).abs(), ".+"),
    "LogNormal": (lambda s, mean, sigma: (mean + sigma * _draw(s, "normal", mean)).exp(), ".+"),
    "Uniform": (lambda s, low, high: low + (high - low) * _draw(s, "uniform", low), ".."),
    "Exponential": (lambda s, scale: scale * _exponential(s, scale), "+"),
    "Gamma": (lambda s, shape, scale: scale * _draw(s, "gamma", shape), "++"),
    "InvGamma": (lambda s, shape, scale: scale / _draw(s, "gamma", shape), "++"),
    "Beta": (_beta, "++"),
    "Dirichlet": (_dirichlet, "+"),
    "StudentT": (_student, "+.+"),
    "Cauchy": (lambda s, loc, scale: loc + scale * _cauchy(s, loc), ".+"),
    "HalfCauchy": (lambda s, loc, scale: loc + scale * _cauchy(s, loc).abs(), ".+"),
    "Gumbel": (lambda s, loc, scale: loc - scale * _exponential(s, loc).log(), ".+"),
    "Laplace": (lambda s, m, b: m + b * (_exponential(s, m) - _exponential(s, m, 2)), ".+"),
    "Logistic": (lambda s, loc, scale: loc + scale * _open_uniform(s, loc).logit(), ".+"),
    "Pareto": (lambda s, b, scale: scale * (_exponential(s, b) / b).exp(), "++"),
    "Weibull": (lambda s, shape: _exponential(s, shape) ** (1 / shape), "+"),
    "Bernoulli": (lambda s, p: _draw(s, "uniform", p) < p, "p"),
    "Binomial": (lambda s, n, p: _draw(s, "binomial", n, p), "np"),
    "BetaBinomial": (lambda s, n, a, b: _draw(s, "binomial", n, _beta(s, a, b), salt=3), "n++"),
    "Poisson": (lambda s, rate: _draw(s, "poisson", rate), "+"),
    "NegBinomial": (
        lambda s, n, p: _draw(s, "poisson", _draw(s, "gamma", n) * (1 - p) / p, salt=2),
        "np",
    ),
    "Geometric": (lambda s, p: (_exponential(s, p) / -(-p).log1p()).floor() + 1, "p"),
    "Categorical": (_categorical, "p"),
    "Multinomial": (lambda s, n, p: _draw(s, "multinomial", n, p), "np"),
    "MvNormal": (_multivariate_normal, ".."),
    "Integers": (_integers, ".."),
}
_DOMAINS: dict[str, Functor] = {
    "+": lambda x: ~(x < 0),
    "p": lambda x: (x >= 0) & (x <= 1),
    # With a count of NaN, torch's binomial kernel never ends.
    "n": lambda x: (x >= 0) & x.isfinite(),
}


@converts("RandomVariable", reads=slice(1, 2))
def random_variable(op: Any, node: Apply, linking: Linking) -> Functor:
    known = DISTRIBUTIONS.get(type(op).__name__.removesuffix("RV"))
    if not (known and linking.draws and is_pytensors(type(op))) or op.inplace:
        raise NoConversion
    (function, domains), ranks = known, list(op.ndims_params)
    dtype = dtype_of(node.outputs[1])
    working = torch.float32 if linking.device.type == "mps" else torch.float64

    def draw(seed: Any, size: Any, *parameters: Any) -> Any:
        cut = [each.ndim - ranks[n] for n, each in enumerate(parameters)]
        batches = [each.shape[: cut[n]] for n, each in enumerate(parameters)]
        batch = torch.broadcast_shapes(*batches) if size is None else number(size)
        given = []
        for n, each in enumerate(parameters):
            if domains[n] != ".":
                fits = _DOMAINS[domains[n]](each)
                each = required(each, fits.all(), ValueError, "a parameter is out of its domain")
            given.append(each.to(working).expand([*batch, *each.shape[cut[n] :]]))
        return eager_step("advance", 0, [seed]), function(seed, *given).to(dtype)

    return draw
