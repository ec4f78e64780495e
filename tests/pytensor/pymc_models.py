"""Six small models of kinds that PyMC's users write. Each is defined inside a `pm.Model()`."""

import numpy as np


def linear(pm, rng):
    covariate = rng.normal(size=20)
    mean = pm.Normal("intercept") + pm.Normal("slope") * covariate
    pm.Normal("y", mean, pm.HalfNormal("σ"), observed=2 * covariate + rng.normal(size=20))


def eight_schools(pm, rng):
    effects = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("offsets", shape=8)
    pm.Normal("y", effects, rng.uniform(9, 18, 8), observed=rng.normal(8, 10, 8))


def radon(pm, rng):
    counties = pm.Normal("counties", pm.Normal("mu"), pm.HalfCauchy("tau", 5), shape=4)
    level = counties[rng.integers(4, size=20)] + pm.Normal("floor") * rng.integers(2, size=20)
    pm.Normal("y", level, pm.Exponential("noise", 1), observed=rng.normal(size=20))


def logistic(pm, rng):
    logits = rng.normal(size=(20, 3)) @ pm.Normal("w", shape=3)
    pm.Bernoulli("y", logit_p=logits, observed=rng.integers(2, size=20))


def mixture(pm, rng):
    weights, means = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", shape=2)
    pm.NormalMixture("y", weights, means, sigma=1.0, observed=rng.normal(size=20))


def gaussian_process(pm, rng):
    kernel = pm.HalfNormal("height") ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 1))
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood(
        "y", np.linspace(0, 1, 8)[:, None], rng.normal(size=8), pm.HalfNormal("noise")
    )


MODELS = [linear, eight_schools, radon, logistic, mixture, gaussian_process]


def built(pm, define):
    with pm.Model() as model:
        define(pm, np.random.default_rng(0))
    return model
