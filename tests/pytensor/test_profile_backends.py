"""`profile` of a PyTensor function: its Ops, its lines, and the table of backends."""

import random
import shutil
import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op

import inspector
from inspector.analysis.profiles.backends import with_wins
from inspector.model.profiles import Backend
from inspector.profiling import measuring
from inspector.pytensor import backends, functions

MATRIX = np.random.default_rng(0).normal(size=(300, 300))


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS", 0.2)
    monkeypatch.setattr(backends, "_SECONDS", 0.05)


def planted(mode):
    x = pt.dmatrix("x")
    with inspector.record():
        row = x[0] + 1
        slow = x @ x
        return pytensor.function([x], [row, slow], mode=mode, name="planted")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "c", "python", "torch", "jax"])
def test_the_slow_line_and_its_op_come_first(backend):
    mode = inspector.mode() if backend == "torch" else backends.MODES[backend].strip('"')
    with pytensor.config.change_flags(cxx=shutil.which("g++") if backend == "c" else ""):
        (profile,) = inspector.profile(planted(mode), MATRIX, backends=[backend]).profiles
    assert profile.lines[0].location.code == "slow = x @ x"
    assert profile.ops[0].name in ("Dot", "Dot22", "Blockwise")
    (row,) = profile.backends
    assert row.in_use and row.agrees and row.seconds == profile.seconds
    if backend != "jax":
        inside = sum(each.seconds for each in profile.lines)
        assert inside + profile.outside_seconds == pytest.approx(profile.seconds)


@pytest.mark.slow
def test_the_table_has_each_installed_backend_and_is_saved(tmp_path):
    rec = inspector.profile(planted("FAST_COMPILE"), MATRIX)
    rows = rec.profiles[0].backends
    assert [each.name for each in rows] == ["python", "numba", "jax", "torch"]
    assert all(each.agrees and each.seconds > 0 for each in rows)
    assert [each.name for each in rows if each.in_use] == ["python"]
    assert all(f"backend: {each.name}" in str(rec) for each in rows)
    rec.save(tmp_path / "run.inspector")
    assert inspector.load(tmp_path / "run.inspector").profiles == rec.profiles


@pytest.mark.slow
def test_a_backend_that_is_wrong_or_cannot_run_says_so_and_never_wins():
    from pytensor.link.numba.dispatch.basic import numba_funcify, numba_njit

    class Miscoded(Op):
        __props__ = ()
        itypes = otypes = (pt.dvector,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0] * 2

    numba_funcify.register(Miscoded)(lambda op, **_: numba_njit(lambda x: x * 3))
    x = pt.dvector("x")
    fn = pytensor.function([x], Miscoded()(x))
    rec = inspector.profile(fn, np.ones(3), backends=["python", "numba", "torch"])
    python, numba, torch = rec.profiles[0].backends
    assert python.wins == (1, None) and numba.wins is torch.wins is None
    assert numba.agrees is False and "3 of 3 differ" in numba.problem
    assert torch.seconds is None and "Miscoded" in torch.problem


@pytest.mark.slow
def test_shared_variables_and_generators_stay_as_they_were():
    total, rng = pytensor.shared(0.0, "total"), pytensor.shared(np.random.default_rng(0))
    next_rng, draw = pt.random.normal(rng=rng).owner.outputs
    fn = pytensor.function([], draw, updates={total: total + 1, rng: next_rng}, mode="NUMBA")
    rec = inspector.profile(fn, backends=["python", "numba"])
    assert all(each.agrees for each in rec.profiles[0].backends)
    assert total.get_value() == 0 and fn() == np.random.default_rng(0).normal()


@pytest.mark.slow
def test_products_rewritten_for_c_run_on_other_backends():
    a, v = pt.dmatrix("a"), pt.dvector("v")
    outputs = [a @ v, v + 2 * (a @ v), a + pt.outer(v, v), 3 * (a @ a), a + 2 * (a.T @ a)]
    with pytensor.config.change_flags(cxx=shutil.which("g++")):
        fn = pytensor.function([a, v], outputs, mode="CVM")
    given = [MATRIX[:3, :3], MATRIX[0, :3]]
    task = backends.Task.of(fn, functions.bind(fn, given, {}))
    for got, wanted in zip(task.built("jax")(), fn(*given), strict=True):
        np.testing.assert_allclose(got, wanted)


def test_an_unknown_backend_is_refused_with_those_that_there_are():
    with pytest.raises(inspector.InspectorError, match=r"'cuda' is not .* python, numba"):
        inspector.profile(planted("FAST_COMPILE"), MATRIX, backends=["cuda"])
    with pytest.raises(inspector.InspectorError, match="for a PyTensor function"):
        inspector.profile(abs, 1, backends=["numba"])


@pytest.mark.slow
@pytest.mark.portable
def test_timing_jax_does_not_load_it():
    program = """
import sys, pytensor, pytensor.tensor as pt, inspector
x = pt.dscalar("x")
rec = inspector.profile(pytensor.function([x], x + 1, mode="FAST_COMPILE"), 1.0, backends=["jax"])
assert rec.profiles[0].backends[0].agrees and "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("seed", range(20))
def test_a_backend_wins_exactly_where_its_total_is_least(seed):
    rng = random.Random(seed)
    rows = with_wins(
        [Backend(name, "", rng.randint(0, 60), rng.randint(1, 9) / 4, True) for name in "abcde"]
    )
    for calls in range(1, 300):
        totals = [each.compile_seconds + calls * each.seconds for each in rows]
        (winner,) = [e for e in rows if e.wins and e.wins[0] <= calls <= (e.wins[1] or calls)]
        assert totals[rows.index(winner)] == min(totals)
