"""A training graph's links, against torch's own stack traces, and from one run to the next."""

import shutil

import pytest
import torch
from torch import nn
from torch._inductor.utils import clear_caches
from torch.utils.checkpoint import checkpoint

import inspector
from inspector.compat.torch import frames
from inspector.torch_trace.parsers.graphs import parse_graph

pytestmark = pytest.mark.slow

first, second, head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)
norm = nn.LayerNorm(16)


def _inner(h):
    h = h.cos()
    return h.tanh()


def _step(x):
    h = first(x).relu() + 1
    h = second(h) + second(h.flip(0))
    h = norm(h)
    h = checkpoint(_inner, h, use_reentrant=False)
    h = (h * 0.5).softmax(-1)
    return head(h)


def _train(fn):
    torch._dynamo.reset()
    clear_caches()
    with inspector.record() as rec:
        torch.compile(fn)(torch.ones(6, 8, requires_grad=True)).sum().backward()
    assert rec.notes == []
    (compilation,) = rec.compilations
    return compilation


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training_links")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
        found = {"cold": _train(_step), "warm": _train(_step)}
        for kept in folder.glob("inspector_links/*"):
            kept.write_text(kept.read_text().replace("mm", "nn"))
        found["damaged"] = _train(_step)
        shutil.rmtree(folder / "inspector_links", ignore_errors=True)
        found["missing"] = _train(_step)
        (folder / "inspector_links").write_text("not a folder")
        found["blocked"] = _train(_step)
    assert [each.disk_cache for each in found.values()] == ["miss", *["hit"] * 4]
    return found


def _links(compilation):
    return {
        (name, node.name): (node.origins, node.location, node.module, node.fused)
        for name, stage in compilation.stages.items()
        for node in stage.nodes
    }


@pytest.mark.portable
@pytest.mark.parametrize("run", ["cold", "warm", "missing"])
@pytest.mark.parametrize("name", ["aten", "backward", "inductor", "backward_inductor"])
def test_each_node_has_the_line_of_torchs_stack_trace(runs, run, name):
    printed = parse_graph(name, runs["cold"].stages[name].text)
    cited = {node.name: node.location.code for node in printed.nodes if node.location}
    ours = {n.name: n.location and n.location.code for n in runs[run].stages[name].nodes}
    assert len(set(cited.values())) >= 6
    if name == "aten":
        # These two come from the backward pass, and stand after the last line's product.
        assert [each.op for each in printed.nodes[-3:-1]] == ["aten.div.Tensor", "aten.le.Scalar"]
    assert {each: ours[each] for each in cited} == cited


@pytest.mark.portable
@pytest.mark.parametrize("run", ["cold", "warm", "missing"])
def test_the_last_line_lights_only_its_own_product(runs, run):
    last = [node for node in runs[run].stages["dynamo"].nodes if node.op == "linear"][-1]
    related = runs[run].related("dynamo", last.name)
    assert {node.op.split(".")[1] for node in related["aten"]} == {"permute", "addmm"}
    assert [node.fused for node in related["kernels"]] == [("addmm",)]


@pytest.mark.portable
@pytest.mark.parametrize("run", ["cold", "missing"])
def test_what_a_pattern_put_in_has_the_line_that_it_serves(runs, run):
    nodes = [node for node in runs[run].stages["aten"].nodes if node.kind == "op"]
    assert [node.name for node in nodes if node.location is None] == []
    assert {n.location.code for n in nodes if "amax" in n.op} == {"h = (h * 0.5).softmax(-1)"}


@pytest.mark.portable
def test_a_warm_cache_gives_the_links_of_the_cold_compile(runs):
    assert _links(runs["warm"]) == _links(runs["cold"])
    assert {stage.note for stage in runs["warm"].stages.values()} == {""}


@pytest.mark.portable
@pytest.mark.parametrize("run", ["damaged", "blocked"])
def test_without_a_sound_file_the_links_are_matched_from_text(runs, run):
    assert _links(runs[run]) == _links(runs["missing"])
    for name in ("backward", "kernels", "backward_kernels"):
        assert "matched from the printed text" in runs[run].stages[name].note


@pytest.mark.parametrize("is_seen", [True, False])
def test_saved_values_of_torchs_own_layers_stay_in_their_layers(is_seen, monkeypatch):
    if not is_seen:
        logged = frames.logged_graph
        monkeypatch.setattr(frames, "logged_graph", lambda s: logged(s) if s == "dynamo" else None)
    model = nn.Sequential(first, nn.ReLU(), nn.Dropout(), second, head)
    with inspector.record() as rec:
        compiled = torch.compile(model, backend="aot_eager_decomp_partition")
        compiled(torch.ones(6, 8, requires_grad=True))
    stages = rec.compilations[0].stages
    in_head = [n for n in stages["aten"].nodes if n.kind == "op" and n.module == "4"]
    assert {node.op.split(".")[1] for node in in_head} == {"permute", "addmm"}
    assert {node.module for node in stages["aten"].nodes if ".le." in node.op} == {"1"}


class _Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].expm1()


def test_a_custom_gradient_is_on_the_line_of_its_backward():
    with inspector.record() as rec:
        compiled = torch.compile(lambda x: _Exp.apply(x.sin()), backend="aot_eager")
        compiled(torch.ones(3, requires_grad=True))
    (node,) = [each for each in rec.compilations[0].stages["backward"].nodes if "expm1" in each.op]
    assert node.location.code == "return gradient * ctx.saved_tensors[0].expm1()"
