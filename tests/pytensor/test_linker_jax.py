"""PyTensor functions on JAX, through our mode and the stock one."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from linker_graphs import (
    assert_same,
    build,
    if_else,
    logistic_gradient,
    op_from_graph,
    scan,
    shared_updates,
)
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.linker import JAXLinker

import inspector

x, n = pt.dvector("σ"), pt.lscalar("n")


@pytest.fixture(params=["ours", "stock"])
def mode(request):
    return inspector.mode("jax") if request.param == "ours" else "JAX"


def outcomes(rec):
    return [call.outcome for call in rec.calls]


def told(call):
    return [(cause.kind, cause.name, cause.before, cause.after) for cause in call.causes]


@pytest.mark.parametrize("graph", [logistic_gradient, op_from_graph, if_else, scan])
def test_results_are_numpy_and_every_operation_is_linked(graph):
    ours, calls = build(graph, inspector.mode("jax"))
    plain, _ = build(graph, "FAST_COMPILE")
    assert isinstance(ours.maker.linker, JAXLinker)
    with inspector.record() as rec:
        results = ours(*calls[0])
    assert_same(results, plain(*calls[0]))
    (compilation,) = rec.compilations
    assert list(compilation.stages) == ["pytensor", "rewritten", "funcified", "jaxpr", "stablehlo"]
    for stage in ("jaxpr", "stablehlo"):
        operations = [each for each in compilation.stages[stage].nodes if each.kind == "op"]
        lines = compilation.stages[stage].text.splitlines()
        assert operations
        for each in operations:
            assert "rewritten" in compilation.related(stage, each.name)
            assert each.op.split()[0] in "".join(lines[each.spans[0][0] - 1 : each.spans[0][1]])


def test_an_op_links_to_its_own_equation_and_instruction(mode):
    with inspector.record() as rec:
        fn = pytensor.function([x], pt.exp(pt.sin(x)).sum() * 2, mode=mode)
        fn(np.ones(3))
    (compilation,) = rec.compilations
    sine = next(each for each in compilation.stages["stablehlo"].nodes if each.op == "sine")
    related = compilation.related("stablehlo", sine.name)
    assert [each.op for each in related["jaxpr"]] == ["sin"]
    assert "Sin" in [each.op for each in related["rewritten"]]
    assert [each.op for each in related["pytensor"]] == ["Sin"]
    assert sine.type == "f64[3]" and "pt.sin(x)" in sine.location.code
    assert "loc(" not in compilation.stages["stablehlo"].text


def test_hits_and_recompiles(mode):
    fn = pytensor.function([x], pt.exp(x), mode=mode, name="grow")
    with inspector.record() as rec:
        for size in (3, 3, 5, 3):
            fn(np.ones(size))
    assert outcomes(rec) == ["compile", "hit", "recompile", "hit"]
    assert told(rec.calls[2]) == [("shape", "σ", "3", "5")]
    first, second = rec.compilations
    assert rec.calls[3].compilations == [first] and second.previous == first.id
    assert first.seconds > 0 and str(first.guards[0]) == "σ: is f64[3]"
    assert inspector.peek(fn).compilations == [first, second]
    assert inspector.would_recompile(fn, np.ones(5)) == []
    assert [cause.name for cause in inspector.would_recompile(fn, np.ones(6))] == ["σ"]


def test_a_function_that_ran_before(mode, caplog):
    fn = pytensor.function([x], pt.exp(x), mode=mode)
    assert [cause.kind for cause in inspector.would_recompile(fn, np.ones(3))] == ["unknown"]
    fn(np.ones(3))
    assert ("jaxpr" in inspector.peek(fn).compilations[0].stages) == (mode != "JAX")
    with inspector.record() as rec:
        fn(np.ones(4)), fn(np.ones(3))
    assert outcomes(rec) == ["recompile", "hit"]
    assert told(rec.calls[0]) == [("shape", "σ", "3", "4")]
    assert "stablehlo" in rec.calls[1].compilations[0].stages
    assert not caplog.records


def test_a_size_that_is_compiled_in(mode):
    fn = pytensor.function([x, n], x.reshape((n, -1)), mode=mode)
    with inspector.record() as rec:
        for rows in (2, 2, 3):
            fn(np.ones(6), rows)
    assert outcomes(rec) == ["compile", "hit", "recompile"]
    assert told(rec.calls[2]) == [("value", "n", "2", "3")]


def test_a_shared_update_is_no_recompile(mode):
    fn, calls = build(shared_updates, mode)
    with inspector.record() as rec:
        for _ in range(3):
            fn(*calls[0])
    assert outcomes(rec) == ["compile", "hit", "hit"] and len(rec.compilations) == 1


def test_copied_generators_are_noted(mode):
    rng = pytensor.shared(np.random.default_rng(0), name="noise")
    advanced, draw = pt.random.normal(x, rng=rng).owner.outputs
    with pytest.warns(UserWarning, match="copy"):
        fn = pytensor.function([x], draw, updates={rng: advanced}, mode=mode)
    with inspector.record() as rec:
        assert fn(np.zeros(1)) != fn(np.zeros(1))
    assert outcomes(rec) == ["compile", "hit"]
    assert any("copy of the shared random generator `noise`" in note for note in rec.notes)
    assert inspector.check(fn, np.zeros(2)).ok


class Halve(Op):
    __props__ = ()

    def make_node(self, v):
        return Apply(self, [v], [v.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] / 2


class Miscoded(Halve):
    pass


@jax_funcify.register(Miscoded)
def _(op, **kwargs):
    return lambda v: v / 3


def test_failures_name_their_nodes(mode):
    with inspector.record() as rec:
        with pytest.raises(NotImplementedError, match="Halve"):
            pytensor.function([x], Halve()(x) + 1, mode=mode)
        fn = pytensor.function([x], [pt.exp(x), pt.dot(np.arange(2.0), x)], mode=mode)
        with pytest.raises(TypeError, match=None if mode == "JAX" else "`Dot`"):
            fn(np.ones(3))
    assert outcomes(rec) == ["error", "error"]
    marked = [n.op for each in rec.compilations for n in each.stages["rewritten"].nodes if n.mark]
    assert marked == ["Halve", "Dot"]


def test_check(mode):
    fn, calls = build(logistic_gradient, mode)
    assert inspector.check(fn, *calls[0]).ok
    with inspector.record() as rec:
        fn(*calls[0])
    assert outcomes(rec) == ["compile"]
    result = inspector.check(pytensor.function([x], Miscoded()(x) + 1, mode=mode), [1.0])
    assert (result.stage, result.node.op) == ("funcified", "Miscoded")
