"""Real wrappers for a CUDA device, from `scripts/make_wrapper_fixture.py`, and for the CPU."""

import ast
import gzip
import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import inspector
from inspector.model import Detail
from inspector.torch_trace import tuning
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.kernel_links import Step

FIXTURES = {
    path.name.removeprefix("wrappers-").removesuffix(".json.gz"): json.load(gzip.open(path))  # noqa: SIM115
    for path in sorted((Path(__file__).parent / "data").glob("wrappers-*"))
}
EVERY = [(torch, case) for torch, cases in FIXTURES.items() for case in cases]
versions = pytest.mark.parametrize("version", FIXTURES)


def kernels_of(version, case, live=True, **more):
    texts = dict(FIXTURES[version][case])
    schedule = [Step(*each) for each in texts.pop("schedule")]
    detail = Detail()
    Artifacts(texts, schedules={"kernels": schedule} if live else {}, **more).build(detail)
    return detail.stages["kernels"]


def launches(stage):
    return [node for node in stage.nodes if node.kind == "op"]


def calls_in(text):
    """Each launch as its line, found with none of our code."""
    for call in (each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.Call)):
        name = ast.unparse(call.func)
        starts = ("extern_kernels.", "torch.ops.", "aten.", "cpp_fused")
        if name.startswith(starts) or name.endswith((".run", ".copy_")):
            yield call.lineno


def test_each_version_set_has_fixtures():
    assert list(FIXTURES) == ["2.11", "2.13", "2.16"]
    assert min(map(len, FIXTURES.values())) >= 16


@pytest.mark.parametrize(("version", "case"), [e for e in EVERY if e[1] != "cpp_wrapper"])
def test_the_launches_are_those_that_ast_finds(version, case):
    stage = kernels_of(version, case)
    lines = Counter(node.spans[-1][0] for node in launches(stage))
    assert lines == Counter(calls_in(stage.text)) != Counter()


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize(("version", "case"), EVERY)
def test_every_launch_has_a_kind_its_nodes_and_a_way_to_the_result(version, case, live):
    stage = kernels_of(version, case, live)
    needed = {"output"}
    for node in reversed(stage.nodes):
        needed |= set(node.inputs) if node.name in needed else set()
    for node in launches(stage):
        assert node.kernel.kind != "other"
        assert node.origins, node.name
        # A loop's counter leads only back to its test, which is listed once.
        assert node.name in needed or "while_loop" in node.kernel.within


@versions
@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("pointwise", [("pointwise", "mul relu")]),
        ("template", [("reduction", "exp sin sum"), ("template", "add mm relu")]),
        ("foreach", [("foreach", "_foreach_mul")]),
        ("combo", [("combo", "exp tanh")]),
        (
            "user_kernel",
            [
                ("pointwise", "sin"),
                ("user", "triton_kernel_wrapper_mutation"),
                ("pointwise", "add"),
            ],
        ),
        (
            "collective",
            [
                ("pointwise", "sin"),
                ("collective", "all_reduce"),
                ("collective", "wait_tensor"),
                ("pointwise", "add"),
            ],
        ),
        (
            "partitions",
            [
                ("pointwise", "sin"),
                ("copy", "device_put"),
                ("pointwise", "add"),
                ("copy", "device_put"),
                ("pointwise", "mul"),
            ],
        ),
    ],
)
def test_kinds_and_contents_along_a_chain(version, live, case, expected):
    found = launches(kernels_of(version, case, live))
    told = [(n.kernel.kind, " ".join(sorted({op.rstrip("_") for op in n.fused}))) for n in found]
    assert told == expected
    assert all(one.name in other.inputs for one, other in pairwise(found))


@versions
def test_two_kernels_that_write_one_buffer_each_have_their_own_nodes(version):
    fill, scatter, *rest = (set(n.fused) for n in launches(kernels_of(version, "accumulate")))
    assert fill & {"sin", "cos"} == {"sin"}
    assert scatter & {"sin", "cos", "index_put_"} == {"cos", "index_put_"}
    assert rest == [{"mm"}, {"relu"}]


@versions
def test_each_side_of_cond_follows_the_test_and_reaches_the_result(version):
    found = launches(kernels_of(version, "cond"))
    sides = [node for node in found if node.kernel.within]
    (test,) = [node for node in found if "gt" in node.fused]
    assert sorted(node.fused for node in sides) == [("exp",), ("tanh",)]
    assert all(test.name in node.inputs for node in sides)
    assert set(found[-1].inputs) == {node.name for node in sides}


@versions
def test_a_multi_kernel_is_one_launch_that_shows_both_versions(version):
    node = launches(kernels_of(version, "multi_kernel"))[0]
    assert (node.kernel.kind, len(node.kernel.variants), len(node.spans)) == ("reduction", 2, 4)
    assert node.kernel.size_hints == {"x": 64, "r0": 64}


@versions
def test_flex_attention_is_a_template_without_its_operands_work(version):
    found = launches(kernels_of(version, "flex_attention"))
    (template,) = [node for node in found if node.kernel.kind == "template"]
    assert "flex_attention" in template.fused
    assert "sin" not in template.fused


@versions
def test_logged_settings_and_tuning_time_reach_their_kernel(version):
    first, second = (node.op for node in launches(kernels_of(version, "template")))
    info = json.dumps({first: {"best_config": [["XBLOCK", 8], ["num_warps", 2]]}})
    phase = json.dumps({"args": {"kernel_name": first, "is_backward": False}})
    tunings = [
        *tuning.of_kernels(info, is_backward=False),
        *tuning.of_kernels(info.replace(first, second), is_backward=True),
        *tuning.of_phase("CachingAutotuner.benchmark_all_configs", phase, 0.25),
    ]
    tuned, other = (n.kernel for n in launches(kernels_of(version, "template", tunings=tunings)))
    assert (tuned.choice, tuned.tuning_seconds) == ("XBLOCK=8, num_warps=2", 0.25)
    assert not other.choice


@pytest.mark.slow
@pytest.mark.portable
def test_the_autotuners_choice_on_the_cpu(tmp_path):
    model = torch.nn.Linear(64, 32).eval()
    options = {"max_autotune": True, "force_disable_caches": True, "freezing": True}
    with torch._inductor.config.patch(options), torch.no_grad(), inspector.record() as rec:
        torch.compile(lambda x: model(x.sin()))(torch.ones(16, 64))
    rec.save(tmp_path / "saved")
    for each in (rec, inspector.load(tmp_path / "saved")):
        sine, product = launches(each.compilations[0].stages["kernels"])[:2]
        assert (sine.kernel.kind, sine.kernel.choice) == ("pointwise", "")
        assert product.kernel.kind in ("template", "library")
        assert "the fastest of" in product.kernel.choice
        assert 0 < product.kernel.seconds < product.kernel.tuning_seconds


@pytest.mark.slow
@pytest.mark.portable
def test_a_cpp_wrapper_has_the_launches_of_the_python_one():
    layer = torch.nn.Linear(8, 8)

    def shapes(**options):
        torch._dynamo.reset()
        with inspector.record() as rec:
            step = torch.compile(lambda x: layer(x.sin()).tanh().sum(), options=options)
            step(torch.ones(4, 8)).backward()
        stages = rec.compilations[0].stages
        return [
            [(node.kernel.kind, node.fused, len(node.inputs)) for node in launches(stages[name])]
            for name in ("kernels", "backward_kernels")
        ]

    with torch._inductor.config.patch(force_disable_caches=True):
        assert shapes(cpp_wrapper=True) == shapes()
