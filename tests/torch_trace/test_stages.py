"""Stages and their links on the real inductor, cold and from a cache that has no links kept."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch._inductor.utils import clear_caches

import inspector
from inspector.torch_trace.kept_links import FOLDER

pytestmark = pytest.mark.slow

SOURCE = """
import torch
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(8)
        self.up = torch.nn.Linear(8, 16)
        self.down = torch.nn.Linear(16, 8)
    def forward(self, x):
        h = torch.nn.functional.gelu(self.up(self.norm(x)))
        return x + self.down(h).sin()
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])
    def forward(self, tokens):
        for block in self.blocks:
            tokens = block(tokens)
        return tokens.square().mean()
"""


def restart():
    torch._dynamo.reset()
    clear_caches()
    shutil.rmtree(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], FOLDER), ignore_errors=True)


def train_from(path, source):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    restart()
    with inspector.record() as rec:
        torch.compile(module.Model())(torch.ones(2, 3, 8)).backward()
    assert rec.notes == []
    return rec.compilations[0]


@pytest.fixture(scope="module")
def cold_and_warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "cache"))
        cold = train_from(folder / "first.py", SOURCE)
        entries = sorted((folder / "cache").glob("[af]*graph*/*"))
        warm = train_from(folder / "moved.py", "\n" * 20 + SOURCE)
        assert entries == sorted((folder / "cache").glob("[af]*graph*/*"))
    return cold, warm


def test_a_training_step_has_every_stage(cold_and_warm):
    for compilation, verdict in zip(cold_and_warm, ("miss", "hit"), strict=True):
        assert compilation.disk_cache == verdict
        names = "dynamo aten backward inductor kernels backward_inductor backward_kernels"
        assert list(compilation.stages) == names.split()
        for stage in compilation.stages.values():
            seen = set()
            for node in stage.nodes:
                assert seen.issuperset(node.inputs) and node.name not in seen
                seen.add(node.name)


def test_a_line_links_to_its_kernel_and_back(cold_and_warm):
    for compilation in cold_and_warm:
        sine = [node for node in compilation.stages["dynamo"].nodes if node.op == "sin"][1]
        assert (sine.module, sine.type) == ("blocks.1", "f32[2, 3, 8]")
        related = compilation.related("dynamo", sine.name)
        assert [node.op for node in related["aten"]] == ["aten.sin.default"]
        assert related["aten"][0].schema.startswith("aten::sin(")
        assert "aten.cos.default" in [node.op for node in related["backward"]]
        (kernel,) = related["kernels"]
        first, last = kernel.spans[0]
        assert "sin" in kernel.fused
        assert "sin" in "".join(compilation.stages["kernels"].text.split("\n")[first:last])
        assert sine in compilation.related("kernels", kernel.name)["dynamo"]
        labels = {node.label for node in compilation.stages["aten"].nodes}
        assert {"tokens", "self.blocks[0].up.weight"} <= labels


def test_a_warm_cache_cites_todays_lines(cold_and_warm):
    cold, warm = cold_and_warm
    for name, stage in warm.stages.items():
        assert "first.py" not in stage.text
        for node, twin in zip(stage.nodes, cold.stages[name].nodes, strict=True):
            if node.location:
                assert Path(node.location.file).name == "moved.py"
                assert (
                    warm.sources[node.location.file][node.location.line - 1].strip()
                    == node.location.code
                )
            if node.location and twin.location and "kernels" not in name:
                assert node.location.line == twin.location.line + 20


@pytest.mark.parametrize(
    ("stage", "agreement"),
    [("aten", 1), ("inductor", 1), ("kernels", 0.9), ("backward", 0.8), ("backward_kernels", 0.7)],
)
def test_links_matched_from_text_agree_with_the_live_ones(cold_and_warm, stage, agreement):
    live, matched = (
        {
            (node.name, call.name)
            for node in each.stages[stage].nodes
            for call in each.related(stage, node.name).get("dynamo", ())
        }
        for each in cold_and_warm
    )
    assert len(live & matched) >= agreement * max(len(live), len(matched)), live ^ matched


def test_a_cache_filled_without_us_under_other_text_gives_every_stage():
    def earlier(x):
        scaled = x * 3
        return scaled.tanh() - 1

    def reworded(x):
        scaled = x * 3  # The same graph, so the same cache key.
        return scaled.tanh() - 1  # Only the text differs.

    torch.compile(earlier)(torch.ones(5))
    with inspector.record() as rec:
        torch.compile(reworded)(torch.ones(5))
    (compilation,) = rec.compilations
    assert compilation.disk_cache == "hit"
    related = compilation.related("dynamo", "tanh")
    assert list(related) == ["dynamo", "aten", "inductor", "kernels"]
    assert [node.op for node in related["aten"]] == ["aten.tanh.default"]
    assert "tanh()" in related["inductor"][0].location.code
    assert "same cache key" in compilation.stages["aten"].node("mul").location.code


def test_a_missing_compiler_is_an_error_call_with_its_stages(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    clear_caches()
    missing = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
    with missing, inspector.record() as rec, pytest.raises(Exception, match="compiler"):
        torch.compile(lambda x: x.erf() * 7)(torch.ones(3))
    (call,) = rec.calls
    assert call.outcome == "error"
    assert {"dynamo", "aten"} <= call.compilations[0].stages.keys()
    assert [each.kind for each in rec.findings] == ["toolchain"]


def test_the_closing_copy_links_to_the_mutation():
    def fn(x):
        x.mul_(2)
        return x.sum()

    with inspector.record() as rec:
        torch.compile(fn, backend="aot_eager")(torch.ones(3))
    related = rec.compilations[0].related("dynamo", "mul_")
    assert [node.op for node in related["aten"]] == ["aten.mul.Tensor", "aten.copy_.default"]


def test_statements_and_inner_graphs_become_nodes():
    def fn(x):
        y = -x[1:] @ x.T
        y += 1
        y[0] = 2
        return torch.cond(y.sum() >= 0, lambda t: t.sin(), lambda t: t.cos(), (y,))

    with inspector.record() as rec:
        torch.compile(fn, backend="aot_eager")(torch.ones(3, 3))
    stages = rec.compilations[0].stages
    ops = {node.op for node in stages["dynamo"].nodes}
    assert {"getitem", "neg", "matmul", "iadd", "setitem", "ge", "higher_order.cond"} <= ops
    for stage in stages.values():
        (cosine,) = [node for node in stage.nodes if node.op in ("cos", "aten.cos.default")]
        assert "false" in cosine.module and "t.cos()" in cosine.location.code


def _accumulate(x, index, weight):
    total = torch.zeros(10, 4)
    total = total.index_add(0, index, x.sin())
    product = total @ weight
    product[index] = x.cos()
    spread = torch.ones(10, 4)
    spread = spread.scatter_add(0, index[:, None].expand(-1, 4), x.tanh())
    noise = torch.rand(10, 4)
    return (product * spread + noise).relu()


@pytest.fixture(scope="module")
def accumulated(tmp_path_factory):
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("in_place")))
        for _ in range(2):
            restart()
            with inspector.record() as rec:
                torch.compile(_accumulate)(torch.ones(6, 4), torch.arange(6), torch.ones(4, 4))
            found[rec.compilations[0].disk_cache] = rec.compilations[0]
    return found


@pytest.mark.parametrize("cache", ["miss", "hit"])
def test_work_done_in_place_belongs_to_the_launch_that_does_it(accumulated, cache):
    launches = [node for node in accumulated[cache].stages["kernels"].nodes if node.kernel]
    library = sorted(node.fused for node in launches if node.kernel.kind == "library")
    assert library == [("inductor_seeds",), ("mm",), ("scatter_add",)]
    fused = [{op.rstrip("_") for op in node.fused} for node in launches]
    product = fused.index({"mm"})
    assert {"sin", "index_put"} <= set().union(*fused[:product])
    assert {"cos", "index_put", "relu"} <= set().union(*fused[product + 1 :])
    assert sum("scatter_add" in each for each in fused) == 1


def _store(cache, at, row):
    cache[at] = row * 2


def _store_twice(cache, at, row):
    cache[at] = row * 2
    product = cache @ row.T
    cache[at + 1] = product.sum().sin()


def _fill(cache, at, row):
    cache.copy_(row.cos())
    return row + 1


@pytest.mark.parametrize("fn", [_store, _store_twice, _fill])
def test_a_write_into_an_input_has_its_kernel_on_a_warm_cache_too(fn, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    fused = {}
    for _ in range(2):
        restart()
        with inspector.record() as rec:
            torch.compile(fn)(torch.zeros(64, 16), torch.tensor([3]), torch.ones(1, 16))
        (compilation,) = rec.compilations
        fused[compilation.disk_cache] = [n.fused for n in compilation.stages["kernels"].nodes]
    assert fused["hit"] == fused["miss"]


@pytest.mark.parametrize("cache", ["miss", "hit"])
def test_constants_and_random_numbers_that_inductor_makes_anew_keep_their_lines(accumulated, cache):
    nodes = [node for node in accumulated[cache].stages["inductor"].nodes if node.kind == "op"]
    made = [node for node in nodes if "full" in node.op or "inductor_" in node.op]
    assert {node.location and node.location.code for node in made} == {
        "total = torch.zeros(10, 4)",
        "spread = torch.ones(10, 4)",
        "noise = torch.rand(10, 4)",
    }
