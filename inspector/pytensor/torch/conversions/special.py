"""Special functions that torch lacks, or has with less precision than SciPy."""

import math
from typing import Any

import torch

from inspector.pytensor.torch.conversions.operators import EAGER_STEPS, eager_step

_MOST_TERMS = 20_000
_TINY_SHAPE = 1e-8


def gamma(x: Any) -> Any:
    wide = x.double()
    value = torch.where((wide < 0) & (wide.floor() % 2 != 0), -1, 1) * wide.lgamma().exp()
    value = torch.where(wide == 0, 1 / wide, value)
    return torch.where((wide < 0) & (wide == wide.floor()), math.nan, value)


def zeta(s: Any, x: Any) -> Any:
    return torch.where(x == math.inf, 0, torch.special.zeta(s, x))


def gammainc(a: Any, x: Any) -> Any:
    return torch.where(a.isnan() | x.isnan(), math.nan, torch.special.gammainc(a, x))


def gammaincc(a: Any, x: Any) -> Any:
    a, x = a.double(), x.double()
    # Torch loses all digits as `a` nears 0, where the result is proportional to it.
    is_tiny = (a > 0) & (a < _TINY_SHAPE) & (x > 0)
    value = torch.special.gammaincc(torch.where(is_tiny, _TINY_SHAPE, a), x)
    value = torch.where(is_tiny, value * a / _TINY_SHAPE, value)
    return torch.where(a.isnan() | x.isnan(), math.nan, value)


def polygamma(n: Any, x: Any) -> Any:
    n, x = n.double(), x.double()
    by_zeta = torch.where(n % 2 == 0, -1, 1) * (n + 1).lgamma().exp() * zeta(n + 1, x)
    return torch.where(n == 0, x.digamma(), by_zeta)


def log1mexp(x: Any) -> Any:
    return torch.where(x < -math.log(2), (-x.exp()).log1p(), (-x.expm1()).log())


def ndtri_exp(y: Any) -> Any:
    y = y.double()
    # Where `exp` underflows, the tail's expansion starts Newton's method. Far out it is exact.
    x = -math.sqrt(2) * (-y - (math.log(4 * math.pi) + (-y).log()) / 2).sqrt()
    for _ in range(2):
        slope = math.sqrt(2 / math.pi) / torch.special.erfcx(-x / math.sqrt(2))
        x = torch.where(y < -1e12, x, x - (torch.special.log_ndtr(x) - y) / slope)
    lower, upper = torch.special.ndtri(y.exp()), -torch.special.ndtri(-y.expm1())
    return torch.where(y > -math.log(2), upper, torch.where((y < -700) & y.isfinite(), x, lower))


def betainc(a: Any, b: Any, x: Any) -> Any:
    return eager_step("betainc", 0, [each.double() for each in torch.broadcast_tensors(a, b, x)])


def _betainc(_: int, a: Any, b: Any, x: Any) -> Any:
    """By the continued fraction of DLMF 8.17.22, on the side where it converges quickly."""
    is_valid = (a > 0) & (b > 0) & (x >= 0) & (x <= 1) & (a + b).isfinite()
    if ((a == 0) | (b == 0) | a.isinf() | b.isinf() | (a + b > 1e6)).any():
        raise NotImplementedError("betainc is converted only where a, b > 0 and a + b <= 1e6")
    is_end, end = (x == 0) | (x == 1), x
    a, b, x = (torch.where(is_valid & ~is_end, each, 0.5) for each in (a, b, x))
    swaps = x > (a + 1) / (a + b + 2)
    front = (a + b).lgamma() - a.lgamma() - b.lgamma() + a * x.log() + b * (-x).log1p()
    a, b, x = torch.where(swaps, b, a), torch.where(swaps, a, b), torch.where(swaps, 1 - x, x)
    # The fraction is evaluated from the top, as a product of ratios that tend to 1.
    fraction, upper, lower = torch.ones_like(x), torch.ones_like(x), torch.zeros_like(x)
    for index in range(1, _MOST_TERMS):
        m = index // 2
        top = -(a + m) * (a + b + m) if index % 2 else m * (b - m)
        term = top * x / ((a + index - 1) * (a + index))
        upper, lower = _nonzero(1 + term / upper), 1 / _nonzero(1 + term * lower)
        fraction = fraction * upper * lower
        if index % 2 and ((upper * lower - 1).abs() < 1e-15).all():
            break
    value = front.exp() / (a * fraction)
    value = torch.where(is_end, end, torch.where(swaps, 1 - value, value))
    return torch.where(is_valid, value, math.nan)


def _nonzero(x: Any) -> Any:
    return torch.where(x == 0, 1e-300, x)


EAGER_STEPS["betainc"] = _betainc

FUNCTIONS: dict[str, Any] = {
    "BetaInc": betainc,
    "Erf": torch.erf,
    "Erfc": torch.erfc,
    "Erfcinv": lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2),
    "Erfcx": torch.special.erfcx,
    "Erfinv": torch.erfinv,
    "Gamma": gamma,
    "GammaInc": gammainc,
    "GammaIncC": gammaincc,
    "GammaLn": lambda x: torch.where(x == -math.inf, x, x.lgamma()),
    "I0": torch.special.i0,
    "I1": torch.special.i1,
    "Log1mexp": log1mexp,
    "NdtriExp": ndtri_exp,
    "PolyGamma": polygamma,
    "Psi": torch.digamma,
    "Sigmoid": torch.sigmoid,
    # Torch's own gives x itself from 20 on, which is off by 2e-9.
    "Softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "TriGamma": lambda x: zeta(torch.full_like(x, 2), x),
    "XlogX": lambda x: torch.xlogy(x, x),
    "XlogY0": torch.xlogy,
}
