"""What a recording, `peek` and `would_recompile` tell of PyTensor functions on torch."""

import gc
import weakref

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from linker_graphs import blockwise, build, checked, op_from_graph, rewritten, uneven
from pytensor.scalar import ScalarLoop, float64
from pytensor.tensor.elemwise import Elemwise

import inspector
from inspector.adapters.pytensor import Variables
from inspector.compat.pytensor import function_class, link


def eager():
    return inspector.mode(backend="eager")


@pytest.fixture(params=["ours", "stock"])
def mode(request, monkeypatch):
    """Our mode, and the stock one with `torch.compile` spared the C++ compiler."""
    if request.param == "ours":
        return eager()
    import torch

    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda fn, backend="eager", **kw: real(fn, backend=backend, **kw)
    )
    return "PYTORCH"


def node(compilation, stage, op):
    return next(each for each in compilation.stages[stage].nodes if each.op == op)


def text_of(compilation, stage, found):
    lines = compilation.stages[stage].text.splitlines()
    return "\n".join(line for first, last in found.spans for line in lines[first - 1 : last])


@pytest.mark.slow
def test_a_stock_function_on_inductor():
    with inspector.record() as rec:
        v = pt.dvector("v")
        total = pytensor.function([v], pt.exp(v).sum(), mode="PYTORCH")
        assert total(np.zeros(3)) == 3
        total(np.ones(3))
    assert [(call.function, call.outcome) for call in rec.calls] == [
        ("function(v)", "compile"),
        ("function(v)", "hit"),
    ]
    (compilation,) = rec.compilations
    related = compilation.related("rewritten", node(compilation, "rewritten", "Exp").name)
    assert {"pytensor", "funcified", "dynamo", "aten", "inductor", "kernels"} <= set(related)


def test_a_nameless_function_goes_by_the_global_that_holds_it(monkeypatch):
    v = pt.dvector("v")
    monkeypatch.setitem(globals(), "doubled", pytensor.function([v], v * 2, mode=eager()))
    with inspector.record() as rec:
        globals()["doubled"]([1.0])
    assert rec.calls[0].function == "doubled"


def test_causes_and_guards_use_the_inputs_names(mode):
    scale, data = pt.dvector("σ"), pt.dmatrix("my data")
    offset = pytensor.shared(np.zeros(2), name="lambda")
    fn = pytensor.function([scale, data], scale.sum() * data.sum() + offset, mode=mode, name="fit")
    with inspector.record() as rec:
        fn(np.ones(3), np.ones((2, 2)))
        fn(np.ones(4), np.ones((2, 2)))
        fn(np.ones(4), np.ones((2, 2)).T)
        offset.set_value(np.zeros(5))
        fn(**{"σ": np.ones(4), "my data": np.ones((2, 2))})
    told = [[(cause.kind, cause.name) for cause in call.causes] for call in rec.calls]
    assert told == [[], [("shape", "σ")], [("stride", "my data")], [("shape", "lambda")]]
    assert "dvector" in rec.calls[1].causes[0].location.code
    assert {"σ", "my data", "lambda"} <= {guard.name for guard in rec.compilations[0].guards}
    assert list(rec.compilations[1].symbols.values()) == ["σ.shape[0]"]


def test_a_break_is_told_as_the_op_on_the_users_line(mode):
    fn, calls = build(uneven, mode)
    with inspector.record() as rec:
        fn(*calls[0])
    (site,) = rec.breaks
    assert (site.kind, site.culprit, site.function) == ("data_branch", "IfElse", "uneven")
    assert "IfElse" in site.reason and "ifelse(c > 0" in site.location.code


def test_a_change_is_told_once_across_a_break(mode):
    fn, calls = build(checked, mode)
    with inspector.record() as rec:
        for args in calls:
            fn(*args)
    assert [(cause.name, cause.before, cause.after) for cause in rec.calls[2].causes] == [
        ("x", "4", "6")
    ]
    assert {cause.name for each in rec.compilations for cause in each.causes} == {"x"}


def test_a_line_links_to_its_node_its_generated_code_and_its_torch_op(mode):
    x = pt.dvector("x")
    wave = pt.sin(x)
    with inspector.record() as rec:
        pytensor.function([x], pt.exp(wave), mode=mode)(np.ones(2))
    (compilation,) = rec.compilations
    related = compilation.related("dynamo", node(compilation, "dynamo", "sin").name)
    assert {stage: [each.op for each in nodes] for stage, nodes in related.items()} == {
        "pytensor": ["Sin"],
        "rewritten": ["Sin"],
        "funcified": ["Sin"],
        "dynamo": ["sin"],
    }
    assert {nodes[0].location.code for nodes in related.values()} == {"wave = pt.sin(x)"}
    (generated,) = related["funcified"]
    assert f"{generated.name} = " in text_of(compilation, "funcified", generated)


def test_a_group_of_rewrites_goes_by_the_members_that_could_have_fired():
    x = pt.dvector("x")
    fn = pytensor.function([x], pytensor.grad(pt.log(1 + x**2).sum(), x), mode=eager())
    names = {each.name for each in inspector.peek(fn).compilations[0].rewrites}
    assert not [name for name in names if "Sequential" in name]
    assert any("local_useless_fill" in name.split(" or ") for name in names)


def test_rewrites_say_what_they_replaced():
    fn, _ = build(rewritten, eager())
    (compilation,) = inspector.peek(fn).compilations
    (log1p,) = [each for each in compilation.rewrites if each.name == "local_log1p"]
    assert log1p.before.startswith("Log(Add(") and log1p.after == "Log1p(x)"
    assert "pt.log(1 + x)" in log1p.location.code
    kept = node(compilation, "rewritten", "Log1p")
    assert {"Log", "Add"} <= {
        each.op for each in compilation.related("rewritten", kept.name)["pytensor"]
    }
    assert "TrueDiv" in compilation.stages["pytensor"].text
    assert "TrueDiv" not in compilation.stages["rewritten"].text


def looped():
    state = float64("state")
    loop = ScalarLoop(init=[state], update=[pytensor.scalar.sin(state)])
    x = pt.dvector("x")
    return [x], [Elemwise(loop)(2, x)], [(np.ones(2),)]


@pytest.mark.parametrize(
    ("graph", "op", "torch_op", "depth"),
    [
        (op_from_graph, "Sin", "sin", 2),
        (blockwise, "MatrixInverse", "inv", 1),
        (looped, "Sin", "sin", 1),
    ],
)
def test_inner_graphs_open_and_link(mode, graph, op, torch_op, depth):
    fn, calls = build(graph, mode)
    with inspector.record() as rec:
        fn(*calls[0])
    compilation, operation = next(
        (each, found)
        for each in rec.compilations
        for found in each.stages["dynamo"].nodes
        if torch_op in found.op
    )
    nodes = compilation.related("dynamo", operation.name)["rewritten"]
    (inner,) = [each for each in nodes if each.op == op]
    assert inner.module.split(".") == [each.name for each in nodes[::-1] if each is not inner]
    assert len(inner.module.split(".")) == depth
    for stage in compilation.stages.values():
        seen = set()
        for each in stage.nodes:
            assert each.name not in seen and seen.issuperset(each.inputs)
            seen.add(each.name)


def test_a_function_that_ran_before_is_recorded_and_peeked_at(mode):
    x = pt.dvector("x")
    fn = pytensor.function([x], pt.exp(x), mode=mode, name="grow")
    assert list(inspector.peek(fn).compilations[0].stages)[-1] == "funcified"
    fn(np.ones(3))
    with inspector.record() as rec:
        fn(np.ones(3))
    assert rec.calls[0].outcome == "hit"
    for seen in (rec, inspector.peek(fn)):
        (compilation,) = seen.compilations
        assert compilation.function == "grow"
        assert ("pytensor" in compilation.stages) == (mode != "PYTORCH")
        related = compilation.related("dynamo", node(compilation, "dynamo", "exp").name)
        assert [each.op for each in related["rewritten"]] == ["Exp"]


def test_would_recompile(mode):
    fn, calls = build(op_from_graph, mode)
    assert [(c.kind, c.name) for c in inspector.would_recompile(fn, *calls[0])] == [
        ("unknown", "op_from_graph")
    ]
    fn(*calls[0])
    assert inspector.would_recompile(fn, *calls[1]) == []
    causes = inspector.would_recompile(fn, calls[2][0], y=calls[2][1])
    assert {(cause.kind, cause.name) for cause in causes} == {("shape", "x"), ("shape", "y")}
    for args, message in [((calls[0][0],), "No value for the input `y`"), ((1, 2), "`x` does not")]:
        with pytest.raises(inspector.InspectorError, match=message):
            inspector.would_recompile(fn, *args)


@pytest.mark.slow
def test_hooks_are_restored_and_no_graph_or_array_is_kept(mode):
    hooks = [dict(vars(each)) for each in (function_class.get(), link.locate()[0])]
    with inspector.record() as rec:
        x, argument = pt.dvector("x"), np.ones(3)
        fn = pytensor.function([x], pt.exp(x), mode=mode)
        fn(argument)
    assert hooks == [dict(vars(each)) for each in (function_class.get(), link.locate()[0])]
    held = weakref.ref(fn.maker.fgraph), weakref.ref(argument)
    del fn, argument
    gc.collect()
    assert [each() for each in held] == [None, None]
    assert rec.compilations[0].stages["pytensor"].nodes


def test_a_variable_is_drawn_with_one_line_for_each_node():
    total = pt.dvector("x") * pytensor.shared(np.ones(2), name="w")
    for _ in range(40):
        total = total + total
    stage = Variables(total).view()
    assert stage.name == "pytensor" and len(stage.text.splitlines()) == len(stage.nodes) == 44
    assert {each.label for each in stage.nodes if each.kind == "input"} == {"x", "w"}
    assert Variables.accepts([total]) and not Variables.accepts([])
