"""Failed builds and calls name their nodes, and `check` finds where results go wrong."""

import pickle
import re

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from linker_graphs import InSingle, build, checked, if_else, logistic_gradient, shared_updates
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.link.pytorch.dispatch import pytorch_funcify

import inspector

x, y, a, k = pt.dvector("x"), pt.dvector("y"), pt.dmatrix("a"), pt.lvector("k")


def eager(**options):
    return inspector.mode(backend="eager", **options)


def failed(stage):
    return sorted(each.op for each in stage.nodes if each.mark == "failed")


def three_problems():
    factor = pt.owens_t(a, 2.0)
    remainder = pt.jv(2.5, x)
    inner = OpFromGraph([y], [pt.hyp2f1(1, 2, 3, y) + 1], inline=False, name="best")
    return [factor, pt.exp(remainder), inner(x)]


def test_one_error_names_every_unconvertible_node_and_its_line():
    with pytest.raises(inspector.InspectorError) as caught:
        pytensor.function([a, x], three_problems(), mode=eager())
    message = str(caught.value)
    for part in ("`Owens_t`", "factor = pt.owens", "`Jv`", "jv(2.5, x)", "`Hyp2F1`", "`best`"):
        assert part in message
    assert "fallback=True" in message and "Exp" not in message
    assert failed(caught.value.graph) == ["Hyp2F1", "Jv", "OpFromGraph", "Owens_t"]
    assert str(pickle.loads(pickle.dumps(caught.value))) == message


def test_a_node_that_a_rewrite_made_is_told_as_what_was_written():
    bessel = node_rewriter([pt.sin])(lambda fgraph, node: [pt.jv(0.5, node.inputs[0])])
    with pytest.raises(inspector.InspectorError, match="rewritten from `Sin`"):
        pytensor.function([x], pt.sin(x), mode=eager().register((in2out(bessel), 5)))


@pytest.mark.parametrize("ours", [True, False])
def test_a_failed_build_is_recorded_with_its_marked_graph(ours):
    with inspector.record() as rec, pytest.raises(Exception) as caught:
        mode = eager() if ours else "PYTORCH"
        pytensor.function([a, x], three_problems(), mode=mode, name="broken")
    assert isinstance(caught.value, inspector.InspectorError) == ours
    (call,) = rec.calls
    assert (call.function, call.outcome) == ("broken", "error")
    for stage in ("pytensor", "rewritten"):
        assert {"Owens_t", "Jv"} <= set(failed(call.compilations[0].stages[stage]))
    assert len([each for each in rec.findings if each.kind == "failed_node"]) == 3


def test_a_cell_that_ends_in_the_error_shows_the_graph(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", shown.append)
    with pytest.raises(NotImplementedError) as caught:
        pytensor.function([x], pt.owens_t(x, 1), mode=eager())
    assert "Owens_t" in caught.value._render_traceback_()[-1]
    assert failed(shown[0]) == ["Owens_t"]


class AnyPositive(Op):
    __props__ = ()

    def make_node(self, v):
        return Apply(self, [v], [pt.vector(dtype="bool")])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.atleast_1d((inputs[0] > 0).any())


@pytorch_funcify.register(AnyPositive)
def _(op, **kwargs):
    return lambda v: torch.equal(v > 0, v > 0)


class Refused(AnyPositive):
    pass


pytorch_funcify.register(Refused)(lambda op, **kwargs: lambda v: torch.where(v, v, v))


CALLS = {
    "Dot": (lambda: [pt.exp(x), pt.dot(a, x) + 1], False),
    "Refused": (lambda: [pt.exp(x), Refused()(k) * 2], True),
    # This gives a Python bool, and it is a later node that raises.
    "AnyPositive": (lambda: [pt.exp(x), AnyPositive()(k).sum()], True),
}


@pytest.mark.parametrize("op", CALLS)
def test_a_failed_call_names_the_node_that_failed(op):
    outputs, avoidable = CALLS[op]
    fn = pytensor.function([x, a, k], outputs(), mode=eager(), on_unused_input="ignore")
    with inspector.record() as rec, pytest.raises(inspector.InspectorError) as caught:
        fn(np.ones(3), np.eye(2), [0, 1, 2])
    assert str(caught.value).startswith(f"`{op}` at test_linker_failures.py line")
    assert ("fallback=True" in str(caught.value)) == avoidable
    assert [call.outcome for call in rec.calls] == ["error"]
    for seen in (rec, inspector.peek(fn)):
        assert failed(seen.compilations[-1].stages["rewritten"]) == [op]


def test_a_failed_assertion_keeps_its_type():
    fn, _ = build(checked, eager())
    with pytest.raises(AssertionError, match=r"`Assert`.*x must be positive"):
        fn([-1.0])


def test_a_failure_in_an_inner_graph_is_followed_there():
    inner = OpFromGraph([a, x], [pt.dot(a, pt.exp(x))], inline=False, name="layer")
    fn = pytensor.function([a, x], inner(a, x), mode=eager())
    with pytest.raises(inspector.InspectorError, match=r"`Dot`.*inside `layer`"):
        fn(np.eye(2), np.ones(3))


def test_a_stock_failure_is_explained_in_the_recording_and_raised_unchanged():
    fn = pytensor.function([x, k], [pt.exp(x), pt.switch(k, x, 0) * 2], mode="PYTORCH")
    with inspector.record() as rec:
        with pytest.raises(RuntimeError) as caught:
            fn(np.ones(3), [0, 1, 2])
        with pytest.raises(TypeError, match="Missing"):
            fn(np.ones(3))
    assert not isinstance(caught.value, inspector.InspectorError)
    assert [call.outcome for call in rec.calls] == ["error", "error"]
    assert failed(rec.calls[0].compilations[-1].stages["rewritten"]) == ["Switch"]
    assert any("`Switch`" in each.message and "fallback=True" in each.fix for each in rec.findings)


@pytest.mark.parametrize("graph", [logistic_gradient, if_else])
def test_check_passes_what_is_right(graph):
    fn, calls = build(graph, inspector.mode(backend="aot_eager"))
    result = inspector.check(fn, *calls[0])
    assert (result.ok, result.stage, result.node) == (True, None, None)


@pytest.mark.parametrize("ours", [True, False])
def test_check_finds_a_conversion_that_loses_precision(ours):
    share = InSingle()(k) if ours else k / (k + 3)
    op = "InSingle" if ours else "TrueDiv"
    fn = pytensor.function([k, x], pt.exp(x) * share, mode=eager() if ours else "PYTORCH")
    result = inspector.check(fn, [1, 2, 4], kwargs={"x": np.ones(3)})
    assert (result.ok, result.stage, result.node.op) == (False, "funcified", op)
    assert ("Apply(self" if ours else "k / (k + 3)") in result.node.location.code
    assert "float32" in result.message and failed(result.graph) == [op]
    assert bool(result.notes) != ours


def test_check_finds_a_node_that_raises_and_passes_it_with_fallback():
    results = [
        inspector.check(pytensor.function([k], AnyPositive()(k).sum(), mode=mode), [0, 1])
        for mode in (eager(), eager(fallback=True))
    ]
    assert [(each.ok, each.node and each.node.op) for each in results] == [
        (False, "AnyPositive"),
        (True, None),
    ]


def test_check_finds_a_wrong_rewrite():
    @node_rewriter([pt.sin])
    def sine_is_cosine(fgraph, node):
        return [pt.cos(node.inputs[0])]

    mode = eager().register((in2out(sine_is_cosine), 5))
    result = inspector.check(pytensor.function([x], pt.sin(pt.exp(x)) + 1, mode=mode), [0.3])
    assert (result.stage, result.node.op) == ("rewritten", "Cos")


def test_check_finds_a_wrong_backend():
    def backend(module, examples):
        for node in module.graph.nodes:
            node.target = torch.cos if node.target is torch.sin else node.target
        module.recompile()
        return module

    fn = pytensor.function([x], pt.sin(pt.exp(x)) + 1, mode=inspector.mode(backend=backend))
    result = inspector.check(fn, [0.3])
    assert (result.stage, result.node.op) == ("backend", "Sin")


def test_check_leaves_everything_as_it_was():
    fn, calls = build(shared_updates, eager())
    fn(*calls[0])
    (weights,) = fn.get_shared()
    before, arguments = weights.get_value(), [each.copy() for each in calls[2]]
    random = torch.get_rng_state()
    with inspector.record() as rec:
        assert inspector.check(fn, *arguments).ok
    assert not rec.calls and not rec.compilations
    assert (weights.get_value() == before).all() and torch.equal(random, torch.get_rng_state())
    assert all((one == other).all() for one, other in zip(arguments, calls[2], strict=True))
    assert len(inspector.peek(fn).compilations) == 1
    assert inspector.would_recompile(fn, *calls[2])


def test_check_does_not_advance_a_generator():
    rng = pytensor.shared(np.random.default_rng(3))
    advanced, noise = pt.random.normal(x, rng=rng).owner.outputs
    fn = pytensor.function([x], noise + 1, updates={rng: advanced}, mode=eager(fallback=True))
    assert inspector.check(fn, np.zeros(2)).ok
    assert (fn(np.zeros(2)) == np.random.default_rng(3).normal(size=2) + 1).all()


def test_check_refuses_what_it_cannot_judge():
    fn = pytensor.function([a, x], pt.dot(a, x), mode=eager())
    with pytest.raises(inspector.InspectorError, match="FAST_COMPILE fails"):
        inspector.check(fn, np.eye(2), np.ones(3))
    with pytest.raises(inspector.InspectorError, match="Got 3 arguments"):
        inspector.check(fn, 1, 2, 3)
    with pytest.raises(inspector.InspectorError, match="no values"):
        inspector.check(pytensor.function([x], x + 1, mode=eager(device="meta")), [1.0])


def test_check_says_what_it_compared():
    def compared(outputs, **options):
        result = inspector.check(pytensor.function([a], outputs, mode=eager(**options)), np.eye(2))
        return result.ok, result.compared

    assert compared(pt.exp(a)) == (True, ["dynamo"])
    assert compared(pt.owens_t(a, a), fallback=True) == (True, ["funcified"])
    nothing = pytensor.function([], [], mode=eager())
    assert (inspector.check(nothing).ok, inspector.check(nothing).compared) == (False, [])


@pytest.mark.pymc
def test_check_looks_inside_a_pymc_function():
    import pymc as pm

    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=[1.0, 2.0])
    point = model.initial_point()
    result = inspector.check(model.compile_logp(mode=eager(fallback=True)), point)
    assert result.ok and result.compared and "FAST_COMPILE" in result.message
    result = inspector.check(model.compile_logp(mode="FAST_COMPILE"), point)
    assert (result.ok, result.compared) == (True, ["python"])


def test_a_node_that_fails_with_many_messages_is_one_finding():
    table, index = pt.dvector("table"), pt.lvector("index")
    look = pytensor.function([table, index], table[index], mode=inspector.mode(backend="eager"))
    with inspector.record() as rec:
        for number in range(5):
            with pytest.raises(IndexError):
                look(np.ones(3), [10 + number])
    (finding,) = rec.findings
    assert "10" in finding.message and "the first of 5 similar errors" in finding.message


def recorded_failure(outputs, mode):
    with inspector.record() as rec, pytest.raises(Exception) as caught:
        pytensor.function([x, a, k], outputs, mode=mode, on_unused_input="ignore")(
            np.ones(3), np.eye(2), [0, 1, 2]
        )
    return [each for each in rec.findings if each.kind == "failed_node"], str(caught.value)


class Unknown(Op):
    def make_node(self, v):
        return Apply(self, [v], [v.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0].copy()


class Crashes(Unknown):
    pass


@pytest.mark.parametrize("mode", ["PYTORCH", "JAX", eager, lambda: inspector.mode("jax")])
def test_a_crash_of_the_linker_is_told_from_bad_inputs_and_its_way_round_works(mode):
    from pytensor.link.jax.dispatch import jax_funcify

    for funcify in (pytorch_funcify, jax_funcify):
        funcify.register(Crashes)(lambda op, **kwargs: lambda v: v.no_such_method())
    is_ours = callable(mode)
    mode = mode() if is_ours else mode
    (crash,), raised = recorded_failure([Crashes()(x)], mode)
    assert "The bug is in the linker's code" in crash.fix
    assert (crash.fix in raised) == is_ours
    way_round = eval(re.search(r"`mode=(.*?)`", crash.fix)[1])
    assert pytensor.function([x], Crashes()(x), mode=way_round)([1.0, 2.0]).tolist() == [1, 2]

    (mismatch,), _ = recorded_failure([pt.dot(a, x)], mode)
    assert "linker" not in mismatch.fix


@pytest.mark.parametrize("mode", ["PYTORCH", "JAX"])
def test_nodes_of_one_line_that_have_no_conversion_are_one_finding_with_a_way_round(mode):
    (found,), _ = recorded_failure([Unknown()(x) * Unknown()(x + 1)], mode)
    assert "fallback=True" in found.fix
