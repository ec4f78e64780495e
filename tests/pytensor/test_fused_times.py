"""The lines inside a fused node, a busy machine, and the lines of a recording's real calls."""

import itertools
import time
from functools import partialmethod

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op
from pytensor.tensor.blas import Dot22
from pytensor.tensor.math import Dot

import inspector
from inspector.profiling import measuring
from inspector.pytensor import functions
from inspector.pytensor.native import timing
from inspector.rerun import timing as timers

pytestmark = pytest.mark.portable

DOSE = np.random.default_rng(0).uniform(0.1, 10, 20_000)


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS", 0.1)


@pytest.fixture
def slow_products(monkeypatch):
    """In PyTensor's Python backend, each matrix product moves the clock by 100 s."""
    planted, real = [0], time.perf_counter_ns

    def slowly(op, perform, *given):
        planted[0] += 100 * 10**9
        perform(op, *given)

    for op in (Dot, Dot22):
        monkeypatch.setattr(op, "perform", partialmethod(slowly, op.perform))
    monkeypatch.setattr(time, "perf_counter_ns", lambda: real() + planted[0])
    monkeypatch.setattr(time, "perf_counter", lambda: time.perf_counter_ns() / 1e9)


@pytest.mark.slow
def test_a_power_is_not_shared_with_the_lines_that_square():
    dose, k = pt.dvector("dose"), pt.dscalar("k")
    with inspector.record():
        powered = dose**k
        error = (powered - dose) ** 2
        scaled = (error + dose) ** 2
        fn = pytensor.function([dose, k], scaled, mode="NUMBA")
    rec = inspector.profile(fn, DOSE, 1.3, backends=[])
    (profile,) = rec.profiles
    line, (power,) = profile.lines[0], [each for each in profile.ops if each.name == "Pow"]
    assert line.location.code == "powered = dose**k"
    assert line.seconds >= power.seconds * 0.999
    assert line.estimated > 0.9 and "line: test_fused_times.py" in str(rec) and "≈" in str(rec)


@pytest.mark.slow
def test_an_op_that_no_table_knows_is_timed_on_its_own_values():
    from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key, numba_njit
    from pytensor.scalar.basic import UnaryScalarOp

    def spin(x):
        for _ in range(300):
            x = np.sqrt(x + 1.0)
        return x

    class Spin(UnaryScalarOp):
        def output_types(self, types):
            return types

        def impl(self, x):
            return x

        def supports_c_code(self, inputs, outputs):
            return True

    numba_funcify_and_cache_key.register(Spin)(lambda op, **_: (numba_njit(spin), None))
    x = pt.dvector("x")
    with inspector.record():
        special = pt.gammaln(x)
        spun = pt.elemwise.Elemwise(Spin())(special)
        fn = pytensor.function([x], spun, mode="NUMBA")
    (profile,) = inspector.profile(fn, DOSE[:2000] + 3, backends=[]).profiles
    assert len(profile.kernels) == 1
    assert [each.name for each in profile.ops] == ["Spin", "GammaLn"]
    assert profile.lines[0].location.code.startswith("spun")


@pytest.mark.parametrize("mode", ["NUMBA", "FAST_COMPILE"])
def test_calls_that_another_process_holds_up_are_not_overhead(mode, monkeypatch):
    x = pt.dvector("x")
    # Nodes are timed by the real clock, so this one must take far longer than reading it does.
    fn = pytensor.function([x], pt.exp(x), mode=mode)
    fn(DOSE)
    now, lengths = [0.0], itertools.cycle([1e-4, 1e-4, 2e-3])

    def clock():
        now[0] += 5e-6
        return now[0]

    def held_up():
        now[0] += next(lengths)
        fn(DOSE)

    for module in (time, timers):
        monkeypatch.setattr(module, "perf_counter", clock)

    nodes, whole = timing.by_node(fn, held_up, functions.bind(fn, [DOSE], {}))
    assert sum(nodes) > 0
    assert whole == pytest.approx(1e-4, rel=0.1)


def test_a_profiled_recording_has_the_lines_of_its_calls(slow_products):
    x, calls = pt.dmatrix("x"), pytensor.shared(0, "calls")
    with inspector.record(profile=True) as rec:
        row = x[0] + 1
        slow = x @ x
        fn = pytensor.function([x], [row, slow], updates={calls: calls + 1}, mode="FAST_COMPILE")
        for _ in range(4):
            fn(np.ones((300, 300)))
    (profile,) = rec.profiles
    assert profile.lines[0].location.code == "slow = x @ x"
    assert profile.lines[0].seconds == pytest.approx(100, rel=0.02)
    inside = sum(each.seconds for each in profile.lines)
    assert inside + profile.outside_seconds == pytest.approx(profile.seconds)
    assert calls.get_value() == len(rec.calls) == 4
    assert "inductor" not in profile.note


def test_profile_times_the_nodes_once(monkeypatch):
    x, by_node, timed = pt.dvector("x"), timing.by_node, []
    monkeypatch.setattr(timing, "by_node", lambda *given: timed.append(given) or by_node(*given))
    inspector.profile(pytensor.function([x], x + 1, mode="FAST_COMPILE"), DOSE, backends=[])
    assert len(timed) == 1


def test_two_functions_of_one_name_keep_their_own_lines(slow_products):
    x = pt.dmatrix("x")
    with inspector.record(profile=True) as rec:
        quick = x[0]
        slow = x @ x
        for output in (quick, slow):
            fn = pytensor.function([x], output, mode="FAST_COMPILE", name="same")
            for _ in range(4):
                fn(np.ones((300, 300)))
    own = {each.compilations[0]: each for each in rec.profiles if each.lines}
    lines = own[rec.compilations[1].id].lines
    assert [each.location.code for each in lines] == ["slow = x @ x"]


def test_namesakes_that_cannot_be_timed_add_no_empty_profile():
    x = pt.dvector("x")
    with inspector.record(profile=True) as rec:
        for _ in range(2):
            result = pytensor.Out(x + 1, borrow=True)
            fn = pytensor.function([x], result, mode="FAST_COMPILE", name="same")
            for _ in range(4):
                fn(DOSE)
    (profile,) = rec.profiles
    assert "would overwrite its results" in profile.note


def test_a_recording_does_not_run_the_users_own_op_again():
    seen = []

    class Logged(Op):
        __props__ = ()
        itypes = otypes = (pt.dvector,)

        def perform(self, node, inputs, outputs):
            seen.append(True)
            outputs[0][0] = inputs[0].copy()

    x = pt.dvector("x")
    with inspector.record(profile=True) as rec:
        fn = pytensor.function([x], Logged()(x), mode="FAST_COMPILE")
        for _ in range(3):
            fn(DOSE)
    (profile,) = rec.profiles
    assert len(seen) == 3 and profile.lines == []
    assert "`Logged`" in profile.note and "inspector.profile" in profile.note


@pytest.mark.slow
@pytest.mark.parametrize("cores", [1, 2])
def test_sampling_leads_to_the_models_lines(cores):
    pm = pytest.importorskip("pymc")
    with inspector.record(profile=True) as rec, pm.Model():
        k = pm.HalfNormal("k")
        powered = DOSE**k
        pm.Normal("y", powered, 1, observed=DOSE)
        options = {"nuts_sampler": "pymc", "compute_convergence_checks": False}
        # The tests' default mode fuses nothing.
        options["compile_kwargs"] = {"mode": "NUMBA"}
        pm.sample(10, tune=10, chains=2, cores=cores, progressbar=False, **options)
    (profile,) = [each for each in rec.profiles if each.function == "logp_dlogp"]
    assert profile.lines[0].location.code == "powered = DOSE**k"
