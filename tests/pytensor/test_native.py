"""Recording functions on Numba, C and Python."""

import shutil
from contextlib import nullcontext
from uuid import uuid4

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.graph.op import Op

import inspector

MODES = {"numba": "NUMBA", "c": "CVM", "python": "FAST_COMPILE"}
ONES = np.ones(3)


@pytest.fixture(params=MODES)
def backend(request):
    with pytensor.config.change_flags(cxx=shutil.which("g++") if request.param == "c" else ""):
        yield request.param


class Twice(Op):
    """An Op with no code for any compiler."""

    __props__ = ()
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] * 2


def penalty(backend, offset=1):
    σ = pt.dvector("σ")
    logs = pt.log(offset + σ)
    return pytensor.function([σ], logs.sum(), mode=MODES[backend], name="penalty")


def test_a_build_and_its_calls_are_recorded(backend):
    with inspector.record() as rec:
        fn = penalty(backend)
        results = [fn(np.ones(size)) for size in (3, 3, 5)]
    np.testing.assert_allclose(results, np.log(2) * np.array([3, 3, 5]))
    assert [call.outcome for call in rec.calls] == ["compile", "hit", "hit"]
    (compilation,) = rec.compilations
    assert (compilation.function, compilation.backend) == ("penalty", backend)
    assert compilation.seconds == pytest.approx(sum(compilation.timings.values()))
    assert compilation.timings["rewrite"] > 0 and not rec.findings and not rec.notes
    (log,) = [node for node in compilation.stages["pytensor"].nodes if node.op == "Log"]
    assert log.location.code == "logs = pt.log(offset + σ)"
    assert compilation.related("pytensor", log.name)["rewritten"]


@pytest.mark.parametrize("backend", ["numba", "c"], indirect=True)
def test_a_line_reaches_its_generated_source(backend):
    with inspector.record() as rec:
        penalty(backend)(ONES)
    (compilation,) = rec.compilations
    assert any("log1p" in each.name.lower() for each in compilation.rewrites)
    (log,) = [node for node in compilation.stages["pytensor"].nodes if node.op == "Log"]
    stage = compilation.stages["c" if backend == "c" else "funcified"]
    lines = stage.text.splitlines()
    spans = [
        s for node in compilation.related("pytensor", log.name)[stage.name] for s in node.spans
    ]
    code = " ".join(" ".join(lines[first - 1 : last]) for first, last in spans)
    assert ("log1p(" if backend == "c" else "elemwise") in code.lower()


def test_pytensors_own_traces_are_as_without_a_recording():
    def traced():
        x = pt.dmatrix("x")
        return (x @ x).tag.trace[0][-2:]

    traces = []
    for context in (nullcontext(), inspector.record()):
        with context:
            traces.append(traced())
    assert traces[0] == traces[1]


def test_a_gradient_is_at_the_line_that_it_is_the_gradient_of():
    x = pt.dvector("x")
    with inspector.record() as rec:
        waves = pt.sin(x)
        pytensor.function([x], pytensor.grad(waves.sum(), x))
    (cos,) = [node for node in rec.compilations[0].stages["pytensor"].nodes if node.op == "Cos"]
    assert cos.location.code == "waves = pt.sin(x)"


@pytest.mark.parametrize("backend", ["numba", "c"], indirect=True)
def test_the_second_build_comes_from_the_disk_cache(backend):
    # The constant becomes part of the code, so no earlier run has cached it.
    x, offset = pt.dvector("x"), uuid4().int % 10**9 + 0.5
    with inspector.record() as rec:
        for name in ("first", "second"):
            pytensor.function([x], pt.exp(x + offset), mode=MODES[backend], name=name)(-ONES * 1e9)
    assert [each.disk_cache for each in rec.compilations] == ["miss", "hit"]


def test_a_function_built_earlier_only_hits(backend):
    fn = penalty(backend)
    fn(ONES)
    with inspector.record() as rec:
        for _ in range(50):
            fn(ONES)
    assert [call.outcome for call in rec.calls] == ["hit"] * 50
    assert "rewritten" in rec.compilations[0].stages
    assert not inspector.would_recompile(fn, np.ones(9))


def test_a_function_that_is_never_called_is_shown(backend):
    with inspector.record() as rec:
        fn = penalty(backend)
    assert not rec.calls and [each.function for each in rec.compilations] == ["penalty"]
    assert "penalty" in str(rec) and "No compiled function" not in str(rec)
    assert inspector.peek(fn).compilations[0].seconds == rec.compilations[0].seconds > 0


def test_a_failed_call_is_an_error_and_the_next_is_not(backend):
    fn = penalty(backend)
    fn(ONES)
    with inspector.record() as rec:
        with pytest.raises(TypeError):
            fn(np.ones((2, 2)))
        fn(ONES)
    assert [call.outcome for call in rec.calls] == ["error", "hit"]


@pytest.mark.slow
def test_the_functions_inside_a_scan_are_not_calls(backend):
    x = pt.dvector("x")
    with inspector.record() as rec:
        totals, _ = pytensor.scan(lambda each, total: total + each, x, pt.zeros((), "float64"))
        result = pytensor.function([x], totals, mode=MODES[backend], name="totals")(ONES)
    assert list(result) == [1, 2, 3]
    assert [call.function for call in rec.calls] == ["totals"]


def test_it_is_saved_whole(backend, tmp_path):
    with inspector.record() as rec:
        penalty(backend)(ONES)
    rec.save(tmp_path / "run.inspector")
    (loaded,), (live,) = inspector.load(tmp_path / "run.inspector").compilations, rec.compilations
    assert {n: s.text for n, s in loaded.stages.items()} == {
        n: s.text for n, s in live.stages.items()
    }


def test_a_call_inside_a_torch_function_is_part_of_that_call():
    fn = penalty("python")
    opaque = torch.compiler.disable(lambda x: float(fn(x.numpy())))

    @torch.compile(backend="eager")
    def outer(x):
        return x.sin() + opaque(x)

    with inspector.record() as rec:
        result = outer(torch.zeros(2, dtype=torch.float64))
    assert not result.any() and [call.function for call in rec.calls] == ["outer"]


def test_numba_compiles_again_for_a_layout_and_the_advice_ends_that():
    strided = np.ones(6)[::2]
    with inspector.record() as rec:
        fn = penalty("numba")
        fn(ONES)
        assert [each.kind for each in inspector.would_recompile(fn, strided)] == ["stride"]
        for given in (strided, ONES, strided):
            fn(given)
    assert [call.outcome for call in rec.calls] == ["compile", "recompile", "hit", "hit"]
    assert [call.compilations[0] for call in rec.calls] == [*rec.compilations] * 2
    (cause,) = rec.calls[1].causes
    assert "σ" in str(cause) and "C-contiguous to not contiguous" in str(cause)
    (finding,) = rec.findings
    assert '`np.require(σ, requirements="CW")`' in finding.fix
    with inspector.record() as followed:
        fn = penalty("numba")
        for given in (ONES, strided, np.broadcast_to(1.0, 3)):
            fn(np.require(given, requirements="CW"))
    assert [call.outcome for call in followed.calls] == ["compile", "hit", "hit"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_object_mode_is_told_at_its_line_with_the_name_that_it_serves():
    x = pt.dvector("x")
    with inspector.record() as rec:
        doubled = Twice()(x)
        rate = pt.exp(doubled)
        rate.name = "rate"
        pytensor.function([x], rate, mode="NUMBA")(ONES)
        pytensor.function([x], pt.exp(x * 2), mode="NUMBA")(ONES)
    (finding,) = rec.findings
    assert finding.kind == "object_mode" and finding.location.code == "doubled = Twice()(x)"
    assert "`Twice`" in finding.message and "`rate`" in finding.message
    marked = [[n.op for n in c.stages["rewritten"].nodes if n.mark] for c in rec.compilations]
    assert marked == [["Twice"], []] and rec.compilations[0].disk_cache == "bypass"


def test_check_agrees_and_leaves_shared_variables_alone(backend):
    total, x = pytensor.shared(np.zeros(3), "total"), pt.dvector("x")
    with inspector.record():
        fn = pytensor.function([x], x.sum(), updates={total: total + x}, mode=MODES[backend])
    result = inspector.check(fn, ONES)
    assert result.ok and not total.get_value().any()


def test_check_finds_a_numba_conversion_that_is_wrong():
    from pytensor.link.numba.dispatch.basic import numba_funcify, numba_njit

    class Miscoded(Twice):
        pass

    numba_funcify.register(Miscoded)(lambda op, **_: numba_njit(lambda x: x * 3))
    x = pt.dvector("x")
    result = inspector.check(pytensor.function([x], Miscoded()(x).sum(), mode="NUMBA"), ONES)
    assert not result.ok and (result.stage, result.node.op) == ("numba", "Miscoded")
