"""PyMC's models: on our linker with no fallback, and as PyMC itself runs them."""

from contextlib import suppress

import numpy as np
import pytest
from linker_graphs import assert_same
from pymc_models import MODELS, built

import inspector
from inspector.views.requests import RequestHandler

with suppress(ImportError):
    import pymc as pm

pytestmark = pytest.mark.pymc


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
    expected = [plain(start), plain(moved)]
    with inspector.record() as rec:
        for point, wanted in zip((start, moved), expected, strict=True):
            assert_same(ours(point), wanted, rtol=1e-7)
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


def counts():
    with pm.Model() as model:
        level = pm.Normal("level")
        pm.Poisson("seen", pm.math.exp(level), observed=np.arange(20_000) % 7)
    return model


def sampled(**options):
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    with inspector.record() as rec, counts():
        pm.sample(5, tune=5, random_seed=0, nuts_sampler="pymc", **quiet, **options)
    return rec


@pytest.mark.filterwarnings("ignore")
def test_sampling_shows_its_functions_at_the_lines_of_the_model():
    rec = sampled(chains=1, compile_kwargs={"mode": "NUMBA"})
    (gradient,) = [each for each in rec.compilations if each.function == "logp_dlogp"]
    assert gradient.backend == "numba" and not rec.notes
    assert sum(call.function == "logp_dlogp" for call in rec.calls) > 10
    assert RequestHandler(rec._journal).overview()["default"]["compilation"] == gradient.id
    placed = [node for node in gradient.stages["rewritten"].nodes if node.location]
    assert any("pm.Poisson" in node.location.code for node in placed)
    assert not any("pm.sample" in node.location.code for node in placed)


@pytest.mark.filterwarnings("ignore")
def test_chains_in_other_processes_are_told():
    rec = sampled(chains=2, cores=2, mp_ctx="spawn")
    assert "logp_dlogp" in [each.function for each in rec.compilations]
    (note,) = rec.notes
    assert "other processes" in note and "`cores=1`" in note


def test_a_model_stands_for_its_logp_and_gradient():
    model = counts()
    assert [each.function for each in inspector.peek(model).compilations] == ["logp_dlogp"]
    assert inspector.check(model).ok and inspector.check(model, {"level": 2}).ok
    (profile,) = inspector.profile(model, backends=[]).profiles
    assert "pm.Poisson" in profile.lines[0].location.code
    with pytest.raises(inspector.InspectorError, match=r"no value `height`\. It has: level"):
        inspector.check(model, {"height": 2})
    with pytest.raises(inspector.InspectorError, match="no free variable"):
        inspector.peek(pm.Model())


@pytest.mark.parametrize("ravel", [True, False])
def test_wrappers_are_taken_with_their_own_arguments(ravel):
    model = counts()
    point, gradient = model.initial_point(), model.logp_dlogp_function(ravel_inputs=ravel)
    gradient.set_extra_values({})
    raveled = pm.blocking.DictToArrayBijection.map(point)
    for wrapper, given in ((model.compile_logp(), point), (gradient, raveled)):
        assert "rewritten" in inspector.peek(wrapper).compilations[0].stages
        assert inspector.check(wrapper, given).ok
        assert not inspector.would_recompile(wrapper, given)
    with pytest.raises(inspector.InspectorError, match="initial_point"):
        inspector.check(model.compile_logp(), 1.0)
