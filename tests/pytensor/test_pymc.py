"""PyMC's models on our linker, with no fallback."""

import numpy as np
import pytest
from linker_graphs import assert_same
from pymc_models import MODELS, built

import inspector

pm = pytest.importorskip("pymc")


@pytest.mark.parametrize("define", MODELS)
def test_logp_and_gradient_are_one_graph(define):
    model, rng = built(pm, define), np.random.default_rng(1)
    outputs = [model.logp(), model.dlogp()]
    ours, plain = (
        model.compile_fn(outputs, inputs=model.value_vars, mode=mode)
        for mode in (inspector.mode(backend="eager"), "FAST_COMPILE")
    )
    start = model.initial_point(random_seed=0)
    moved = {name: value + rng.normal(size=value.shape) / 2 for name, value in start.items()}
    with inspector.record() as rec:
        for point in (start, moved):
            assert_same(ours(point), plain(point), rtol=1e-7)
    assert [call.outcome for call in rec.calls] == ["compile", "hit"] and not rec.breaks
    (compilation,) = rec.compilations
    assert "pytensor" in compilation.stages


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("define", MODELS)
def test_it_samples(define):
    options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
    options |= {"nuts_sampler": "pymc", "compile_kwargs": {"mode": inspector.mode(backend="eager")}}
    with built(pm, define) as model:
        draws = pm.sample(10, tune=15, random_seed=0, **options).posterior[model.free_RVs[0].name]
    assert np.isfinite(draws).all() and np.ptp(draws.values) > 0
