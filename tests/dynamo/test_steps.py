"""The steps from each of torch's stages to the next: they add up, and say what happened."""

import random

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import fresh_cache

import inspector
from inspector.model import NodeKind, Rewrite
from inspector.model.rewrites import placements
from inspector.model.statements import Statement
from inspector.model.steps import routes
from inspector.observe import hub
from inspector.views.markup import html
from inspector.views.requests import RequestHandler

pytestmark = pytest.mark.slow

X = torch.linspace(-1, 1, 16).view(4, 4)


def update(x, w):
    x.add_(1)
    y = torch.nn.functional.layer_norm(x, (4,)).contiguous()
    return y.view(2, 8).view(4, 4) @ w + w[0]


def train(x, w):
    return torch.nn.functional.dropout((x @ w).view(2, 8).view(4, 4)).view(16).sum()


def branch(x, at):
    x[at] = 2.0
    return torch.cond(x.sum() > 0, lambda a: a.view(-1).sin(), lambda a: a.view(-1).cos(), (x,))


@pytest.fixture(scope="module")
def rec():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub, "strict", True)
        with inspector.record(passes=True, fresh=True) as rec:
            torch.compile(update)(X.clone(), X.clone())
            torch.compile(train)(X, X.clone().requires_grad_()).backward()
            torch.compile(branch, dynamic=True)(X.clone(), torch.tensor([0, 2]))
    return rec


def assert_adds_up(compilation):
    for end, start in routes(compilation.stages).items():
        graph = compilation.statements(start)
        for step in compilation.steps(end):
            graph = step.apply(graph)
        assert list(graph.items()) == list(compilation.statements(end).items())


def changes(compilation, stage):
    return [each for each in compilation.steps(stage) if each.changes]


def ops(step):
    return [each.op for each in step.added]


def notes(rec):
    outline = RequestHandler(rec._journal).answer(["steps", rec.compilations[0].id])
    return "".join(html(note) for route in outline for note in route["notes"])


def test_the_steps_give_the_next_stage_with_nothing_unseen(rec, tmp_path):
    rec.save(tmp_path / "run.inspector")
    for compilation in rec.compilations + inspector.load(tmp_path / "run.inspector").compilations:
        assert_adds_up(compilation)
        kinds = {step.kind for end in routes(compilation.stages) for step in compilation.steps(end)}
        assert "unseen" not in kinds and compilation.rewrites
    assert "backward_inductor" in routes(rec.compilations[1].stages)
    assert "--passes" not in notes(rec)


def test_a_write_is_made_functional_and_put_back_in_place(rec):
    compilation = rec.compilations[0]
    write, norm, contiguous, *_ = changes(compilation, "aten")
    assert (write.name, write.kind, write.written) == ("add_", "functionalization", ("x",))
    assert ops(write) == ["aten.add.Tensor", "aten.copy_.default"]
    assert write.location.code == "x.add_(1)"
    assert norm.kind == "decomposition" and "aten.rsqrt.default" in ops(norm)
    assert contiguous.kind == "elimination" and not contiguous.added
    (back,) = [each for each in compilation.steps("kernels") if each.kind == "in_place"]
    assert back.written == ("x",) and "copy_" in back.before


def test_a_copy_of_what_another_kernel_stored_is_not_called_in_place():
    with inspector.record() as rec:
        torch.compile(lambda x, w: x.copy_(x @ w))(X.clone(), X)
    assert [each.kind for each in changes(rec.compilations[0], "kernels")] == ["kernel", "kernel"]


def test_a_pattern_and_a_pass_say_what_they_replaced(rec):
    (addmm,) = [each for each in rec.compilations[0].rewrites if each.name == "addmm"]
    assert (addmm.kind, ops(addmm)) == ("pattern", ["aten.addmm.default"])
    assert "aten.mm." in addmm.before and "@ w + w[0]" in addmm.location.code
    by_name = {each.name: each for each in rec.compilations[2].rewrites}
    assert ops(by_name["reinplace_inplaceable_ops"]) == ["aten.index_put_.default"]
    assert all("_graph_0." in each.name for each in by_name["view_to_reshape"].added)
    idle = [each.name for each in rec.compilations[0].steps("inductor") if not each.changes]
    assert "reinplace_inplaceable_ops" in idle


def test_training_goes_through_the_joint_graph(rec):
    steps = changes(rec.compilations[1], "aten")
    kinds, names = [each.kind for each in steps], [each.name for each in steps]
    assert kinds.index("decomposition") < kinds.index("autograd") < names.index("replace_random")
    assert kinds[-1] == "partition" and "tangents_1" in steps[-1].removed
    # The call is shown as it was traced, before a pass replaced its draws.
    assert any(op.startswith("aten.rand") for op in ops(steps[names.index("dropout")]))


def test_a_node_lists_the_steps_that_made_it_and_no_others(rec):
    compilation, handler = rec.compilations[0], RequestHandler(rec._journal)

    def details(stage, op):
        node = next(each for each in compilation.stages[stage].nodes if op in each.op)
        return html(handler.answer(["node", compilation.id, stage, node.name])["details"])

    made = details("inductor", "addmm").partition("made by")[2].partition("changed next")[0]
    assert "matmul → mm" in made and "addmm" in made and "layer_norm" not in made
    assert "add_ → add, copy_" in details("dynamo", "add_")


def test_each_step_draws_all_that_it_touches(rec):
    handler = RequestHandler(rec._journal)
    for compilation in rec.compilations:
        for number, change in enumerate(handler.linked(compilation.id).steps.replay.changes):
            marked = [set(), set()]
            for part in range(handler.answer(["step", compilation.id, number, 0])["parts"]):
                sides = handler.answer(["step", compilation.id, number, part])["sides"]
                for names, side in zip(marked, sides, strict=False):
                    names |= {
                        b["node"]
                        for b in side["boxes"]
                        if b.get("mark", "unchanged") != "unchanged"
                    }
            assert marked[0] >= set(change.step.removed)
            assert marked[1] >= {each.name for each in change.step.added}


def test_passes_change_no_key_and_a_cached_compile_says_how_to_see_them(tmp_path):
    runs, results = [], []
    with fresh_cache(dir=tmp_path, delete=False):
        for passes in (True, False, True):
            torch._dynamo.reset()
            with inspector.record(passes=passes) as rec:
                results.append(torch.compile(lambda x: x.view(16).view(2, 8))(X))
            runs.append(rec)
    assert [each.compilations[0].disk_cache for each in runs] == ["miss", "hit", "hit"]
    assert all(torch.equal(results[0], each) for each in results)
    cached = runs[2].compilations[0]
    assert [each.kind for each in changes(cached, "inductor")] == ["unseen"]
    assert_adds_up(cached)
    assert "disk cache" in notes(runs[2]) and "--fresh" in notes(runs[2])


def test_a_users_own_pass_is_seen_and_only_when_asked_for():
    def flip(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.permute.default):
            node.args = node.args[0], [0, 1]

    with config.patch(post_grad_custom_post_pass=flip):
        with inspector.record() as plain:
            torch.compile(lambda x: x.t())(X)
        with inspector.record(passes=True) as outer, inspector.record(passes=True):
            torch.compile(lambda x: x.t())(X)
    assert plain.compilations[0].rewrites == [] and "--passes" in notes(plain)
    (step,) = outer.compilations[0].rewrites
    assert step.name == "post_grad_custom_post_pass"
    assert step.before.endswith("[1, 0])") and step.after.endswith("[0, 1])")


def test_a_long_string_stays_out_of_the_passes(tmp_path):
    secret = "the-users-own-text-" * 9
    with torch.library._scoped_library("steps_test", "FRAGMENT") as library:
        library.define("tag(Tensor(a!) x, str text) -> ()")
        library.impl("tag", lambda x, text: None, "CompositeExplicitAutograd")

        def tagged(by_name):
            torch.ops.steps_test.tag(by_name[secret], secret)

        with config.patch(force_disable_caches=True), inspector.record(passes=True) as rec:
            torch.compile(tagged)({secret: X.clone()})
    compilation = rec.compilations[0]
    assert "decompose_auto_functionalized" in [each.name for each in compilation.rewrites]
    steps = [step for end in routes(compilation.stages) for step in compilation.steps(end)]
    texts = [text for step in steps for text in (step.before, step.after, *map(str, step.added))]
    assert not [text for text in texts if secret[:60] in text.replace("_", "-")]


def test_a_difference_turns_any_graph_into_any_other():
    rng = random.Random(0)

    def graph():
        names = rng.sample("abcdefghij", rng.randint(0, 10))
        made = (Statement(n, NodeKind.OP, rng.choice("fg"), "", (rng.choice("ab"),)) for n in names)
        return {each.name: each for each in made}

    for _ in range(300):
        before, after = graph(), graph()
        step = Rewrite("", placed=placements(before, after)).between(before, after)
        assert list(step.apply(before).items()) == list(after.items())


def test_an_unknown_stage_or_step_is_refused(rec):
    with pytest.raises(inspector.InspectorError, match="they lead to: aten, inductor, kernels"):
        rec.compilations[0].steps("dynamo")
    with pytest.raises(inspector.InspectorError, match="there is no step 999"):
        rec.view("stages").selection = {"step": 999}


def test_each_tensor_that_one_call_writes_is_named():
    with inspector.record() as rec:
        torch.compile(torch.nn.BatchNorm1d(4).requires_grad_(False))(X)
    compilation = rec.compilations[0]
    (norm,) = [each for each in compilation.steps("aten") if each.name == "batch_norm"]
    (kernel,) = [each for each in compilation.steps("kernels") if each.kind == "in_place"]
    for step in (norm, kernel):
        assert {"self.running_mean", "self.running_var"} <= set(step.written)


def test_freezing_is_a_step_and_jit_has_steps_too():
    linear = torch.nn.Linear(4, 4)
    with config.patch(force_disable_caches=True), inspector.record(passes=True) as rec:
        inspector.jit(lambda x: x.view(16).view(2, 8))(X)
        with torch.no_grad(), config.patch(freezing=True):
            torch.compile(lambda x: linear(x))(X)
    jitted, frozen = rec.compilations
    assert routes(jitted.stages)["aten"] == "traced" and jitted.rewrites
    assert "freeze" in [each.name for each in frozen.rewrites]
    for compilation in rec.compilations:
        assert_adds_up(compilation)
        assert "unseen" not in [each.kind for each in compilation.steps("inductor")]
