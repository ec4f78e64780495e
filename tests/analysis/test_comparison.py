"""Two runs compared."""

import pytest
import torch

import inspector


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


def test_kernels_and_memory():
    def profiled(source):
        with inspector.record(profile=True) as rec:
            run(source, sizes=[(64, 64)] * 4, backend="inductor")
        return rec

    found = dict(told(profiled("y = x"), profiled("y = (x @ x).sin() @ x")))
    assert "kernels instead of 1" in found["kernels"] and "peaks at" in found["memory"]


def test_runs_with_nothing_in_common_get_one_sentence():
    ((_, words),) = told(run(), run(name="other"))
    assert "no compiled function in common" in words and "`step`" in words and "`other`" in words
    with inspector.record() as empty:
        pass
    assert not told(empty, empty)


@pytest.mark.portable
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


def test_the_command_exits_1_only_if_the_second_run_is_worse(command, tmp_path):
    run().save(tmp_path / "good")
    run(sizes=(4, 6)).save(tmp_path / "bad")
    pairs = [("good", "bad"), ("bad", "good"), ("good", "good"), ("good", "absent")]
    results = [command("diff", *pair) for pair in pairs]
    assert [each.returncode for each in results] == [1, 0, 0, 2]
    assert "graphs 1 → 2" in results[0].stdout and "cannot open absent" in results[3].stderr
