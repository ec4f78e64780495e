"""Two runs compared."""

import sys

import pytest
import torch

import inspector

pytestmark = pytest.mark.portable


def run(source="y = x.sin()", sizes=(4, 4), name="step", **options):
    text = f"def {name}(x):\n    {source}\n    return y + 1\n"
    exec(compile(text, "model.py", "exec"), namespace := {"torch": torch})
    torch._dynamo.reset()
    with inspector.record() as rec:
        compiled = torch.compile(namespace[name], **{"backend": "eager", **options})
        for size in sizes:
            compiled(torch.ones(size))
    return rec


def told(first, second):
    return [(each.kind, str(each)) for each in inspector.compare(first, second).differences]


def test_equal_runs_say_so_however_many_calls_hit():
    comparison = inspector.compare(run(), run(sizes=(4,) * 9))
    assert comparison.differences == [] and not comparison.is_worse
    assert str(comparison).startswith("The runs are alike")


def test_another_op_another_argument_and_another_input():
    assert told(run(), run("y = x.cos()")) == [
        ("graphs", "`step` gains `cos` (model.py line 2) and loses `sin` (model.py line 2).")
    ]
    assert "other arguments for `mul`" in told(run("y = x * 2"), run("y = x * 3"))[0][1]
    ((_, words),) = told(run(), run(sizes=(5,)))
    assert words == "`step` takes `x` as `f32[5]` instead of `f32[4]`."


def test_settings_lead_and_then_come_graphs_breaks_and_recompiles():
    with torch._dynamo.config.patch(recompile_limit=5):
        worse = run("y = x.sin(); print()", sizes=(4, 6), backend="aot_eager")
    found = told(run(), worse)
    assert list(dict(found)) == ["config", "graphs", "breaks", "recompiles"]
    assert ("config", "`dynamo.recompile_limit` went from `8` to `5`.") in found
    assert "dimension 0 of x went from 4 to 6" in dict(found)["recompiles"]
    assert "no longer has the graph break" in dict(told(worse, run()))["breaks"]


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


def define(source="y = x.sin()", **options):
    text = f"def step(x):\n    {source}\n    return y + 1\n"
    exec(compile(text, "model.py", "exec"), namespace := {"torch": torch})
    return torch.compile(namespace["step"], backend="eager", **options)


def again(compiled, sizes=(4, 6, 8), **options):
    with inspector.record(**options) as rec:
        for size in sizes:
            compiled(torch.ones(size))
    return rec


def test_options_and_global_settings_are_differences(precision, tmp_path):
    plain = run()
    run(fullgraph=True).save(tmp_path / "whole")
    assert told(plain, tmp_path / "whole") == [
        ("config", "`fullgraph` went from `False` to `True`.")
    ]
    with torch.no_grad():
        assert told(plain, run()) == [("config", "Grad mode went from `on` to `off`.")]
    precision("high")
    high = run()
    precision("medium")
    for first, second, change in (
        (plain, high, "highest` to `high"),
        (high, run(), "high` to `medium"),
    ):
        assert told(first, second) == [
            ("config", f"The float32 matmul precision went from `{change}`.")
        ]


def test_a_setting_is_the_only_difference_of_a_warm_run(precision):
    compiled = define()
    first = again(compiled, [4])
    whole = torch.compile(compiled.__wrapped__, backend="eager", fullgraph=True)
    assert [words for _, words in told(first, again(whole, [4]))] == [
        "`fullgraph` went from `False` to `True`."
    ]
    precision("high")
    assert [kind for kind, _ in told(first, again(compiled, [4]))] == ["config"]


@pytest.mark.parametrize("source", ["y = x.sin()", "print(); y = x.sin()"])
def test_warm_up_is_no_difference(source):
    compiled = define(source)
    cold = again(compiled)
    for warm in (again(compiled), again(define(source))):
        for pair, which in (((cold, warm), "second"), ((warm, cold), "first")):
            comparison = inspector.compare(*pair)
            assert not (comparison.differences or comparison.times or comparison.is_worse)
            assert "alike, apart from warm-up" in str(comparison)
            assert f"`step` started with warm caches in the {which} run" in str(comparison)
    assert not told(cold, again(compiled, fresh=True))


def test_a_warm_run_that_compiles_more_is_worse():
    compiled = define()
    cold = again(compiled, [4])
    comparison = inspector.compare(cold, again(compiled, [4, 6, (2, 2)]))
    assert comparison.is_worse and "compiles 2 graphs instead of 1" in str(comparison)


def test_the_start_up_of_torch_is_no_difference_in_time(monkeypatch):
    def importing(graph, inputs):
        monkeypatch.setitem(sys.modules, "loaded_late", sys)
        return graph

    first, second = run(backend=importing), run(backend=importing)
    first.compilations[0].seconds, second.compilations[0].seconds = 5.0, 0.1
    assert not inspector.compare(first, second).times
    second.compilations[0].seconds = 50.0
    assert "compiles in" in str(inspector.compare(first, second).times[0])


@pytest.mark.slow
def test_kernels_and_memory():
    def profiled(source):
        with inspector.record(profile=True) as rec:
            run(source, sizes=[(64, 64)] * 4, backend="inductor")
        return rec

    found = dict(told(profiled("y = x"), profiled("y = (x @ x).sin() @ x")))
    assert "kernels instead of 1" in found["kernels"] and "peak memory of" in found["memory"]


def test_runs_with_nothing_in_common_get_one_sentence():
    ((_, words),) = told(run(), run(name="other"))
    assert "no compiled function in common" in words and "`step`" in words and "`other`" in words
    with inspector.record() as empty:
        pass
    assert not told(empty, empty)


@pytest.mark.slow
def test_a_log_is_like_the_recording_of_the_same_run(command, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x)\n"
        "        print()\n"
        "        return y.relu()\n"
        "model = torch.compile(Net(2, 2), backend='aot_eager')\n"
        "for size in (3, 3, 5):\n"
        "    model(torch.ones(size, 2))\n"
    )
    monkeypatch.setenv("TORCH_TRACE", "logs")
    assert not command("run", "train.py").returncode
    assert told(tmp_path / "logs", tmp_path / "train.inspector") == []


@pytest.mark.slow
def test_the_command_exits_1_only_if_the_second_run_is_worse(command, tmp_path):
    run().save(tmp_path / "good")
    run(sizes=(4, 6)).save(tmp_path / "bad")
    pairs = [("good", "bad"), ("bad", "good"), ("good", "good"), ("good", "absent")]
    results = [command("diff", *pair) for pair in pairs]
    assert [each.returncode for each in results] == [1, 0, 0, 2]
    assert "graphs 1 → 2" in results[0].stdout and "cannot open absent" in results[3].stderr
