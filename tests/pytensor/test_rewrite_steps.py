"""PyTensor's rewrites as differences, which add up to the graph that is linked."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.features import Feature, ReplaceValidate
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.utils import InconsistencyError

import inspector
from inspector.views.markup import html
from inspector.views.requests import RequestHandler

x, odd, a = pt.dvector("x"), pt.dvector("β, (y)"), pt.dmatrix("a")
total = pytensor.shared(0.0, "total")


def looped():
    sums, _ = pytensor.scan(lambda each, so_far: so_far + each * 1, x, outputs_info=total)
    return [sums[-1], odd]


GRAPHS = {
    "gradient": lambda: [pytensor.grad(pt.log(1 + x**2).sum(), x), x],
    "odd_name": lambda: [pt.exp(odd) * pt.exp(odd) + x / x * odd, pt.constant(2.0) + 1],
    "two_results": lambda: [*pt.linalg.eigh(a @ a.T), pt.inc_subtensor(pt.exp(x)[1:], 1)],
    "loop": looped,
}


def built(outputs, mode):
    with inspector.record() as rec:
        pytensor.function(
            [x, odd, a], outputs, updates={total: total + 1}, mode=mode, on_unused_input="ignore"
        )
    return rec


def rewriting(name):
    """The rewrites of that mode, with nothing to compile."""
    return Mode("py", get_mode(name).provided_optimizer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("mode", ["FAST_COMPILE", "NUMBA"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_the_rewrites_give_the_rewritten_graph(graph, mode):
    compilation = built(GRAPHS[graph](), rewriting(mode)).compilations[-1]
    found, steps = compilation.statements("pytensor"), compilation.steps("rewritten")
    for step in steps:
        found = step.apply(found)
        assert all(name in found for each in found.values() for name in each.inputs)
    assert found == compilation.statements("rewritten")
    assert {each.kind for each in steps} == {"rewrite", "naming"}


def test_a_rewrite_that_is_taken_back_is_no_step():
    class Refusing(Feature):
        def validate(self, fgraph):
            if any("Cos" in str(node.op) for node in fgraph.apply_nodes):
                raise InconsistencyError

        on_validate = validate

    class Trying(GraphRewriter):
        def apply(self, fgraph):
            fgraph.attach_feature(ReplaceValidate())
            fgraph.attach_feature(Refusing())
            (old,) = [n.outputs[0] for n in fgraph.apply_nodes if str(n.op) == "Exp"]
            with pytest.raises(InconsistencyError):
                fgraph.replace_validate(old, pt.cos(fgraph.inputs[0]), reason="refused")
            fgraph.replace_validate(old, pt.sin(fgraph.inputs[0]), reason="kept")

    shared = pt.exp(x)
    compilation = built([shared + odd, shared * odd], Mode("py", Trying())).compilations[0]
    (step,) = [each for each in compilation.steps("rewritten") if each.changes]
    assert (step.name, step.removed) == ("kept", ("exp",))
    assert [str(each) for each in step.added] == ["sin = Sin(x)"] and len(step.rewired) == 2


def test_a_step_shows_whole_lines_and_no_data():
    data = np.array([1234.5])
    rec = built([pt.log(1 + x) + pt.exp(pt.constant(data))], rewriting("NUMBA"))
    handler, name = RequestHandler(rec._journal), rec.compilations[0].id
    titles = [title for title, _ in handler.answer(["steps", name])[0]["steps"]]
    steps = [handler.answer(["step", name, number, 0]) for number in range(len(titles))]
    log1p = steps[titles.index("local_log1p")]
    assert "log = Log(add" in html(log1p["code"]) and "log1p = Log1p(x)" in html(log1p["code"])
    assert log1p["lines"] and "1234" not in str(steps)


def test_the_rewrites_of_a_released_file_are_shown_as_text(data):
    rec = next(
        rec
        for rec in map(inspector.load, sorted(data.glob("*.inspector")))
        if any(each.rewrites for each in rec.compilations)
    )
    compilation = next(each for each in rec.compilations if each.rewrites)
    step = RequestHandler(rec._journal).answer(["step", compilation.id, 0, 0])
    assert step["sides"] == [] and compilation.rewrites[0].before in html(step["code"])
    assert compilation.steps("rewritten") == compilation.rewrites
