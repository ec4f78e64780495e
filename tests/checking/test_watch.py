import gzip
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import inspector
from inspector.views.markup import html
from inspector.views.panels.values import values

sees_results = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")


def miscompiling(old, new):
    def backend(module, inputs):
        for node in module.graph.nodes:
            node.target = new if node.target is old else node.target
        module.recompile()
        return module

    return backend


def root_of_size(x):
    return torch.where(x < 1e3, x.abs(), -x)


def spread(x):
    size = torch.abs(x)
    return size.sqrt() + 0.3125


def mismatches(rec):
    return [each for each in rec.findings if each.kind == "mismatch"]


def watched(rec):
    (found,) = rec._journal.watched
    return found


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize("options", [{"backend": "aot_eager", "fullgraph": True}, {}])
def test_a_watched_run_is_the_same_run(options):
    def train(check):
        torch.compiler.reset()
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        model, optimizer = torch.compile(net, **options), torch.optim.Adam(net.parameters())
        with inspector.record(check=check) as rec:
            for size in (8, 8, 8, 6, 5):
                model(torch.randn(size, 4)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        story = [c.outcome for c in rec.calls], [sorted(c.stages) for c in rec.compilations]
        return rec, story, (net.state_dict(), torch.get_rng_state())

    (_, story, state), (rec, watched_story, watched_state) = train(False), train(True)
    assert_close(watched_state, state, rtol=0, atol=0)
    assert watched_story == story and not mismatches(rec)
    assert watched(rec).verdict in ("equal", "rounding") and {1, 2, 4, 5} <= {*watched(rec).calls}


def test_a_backward_pass_that_is_still_to_come_is_not_spoilt():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(3))

        def forward(self, x):
            return x * self.scale.add_(1)

    x = torch.ones(3, requires_grad=True)
    with inspector.record(check=True) as rec:
        torch.compile(Counting(), backend="eager")(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2] and watched(rec).verdict == "equal"


@pytest.fixture
def late_nan():
    compiled = torch.compile(spread, backend=miscompiling(torch.abs, root_of_size))
    with inspector.record(check=True) as rec:
        for step in range(1, 21):
            compiled(torch.tensor([4321.5 if step == 17 else 1.0, 2.0]))
    return rec


@pytest.mark.slow
@sees_results
def test_a_late_nan_names_its_step_and_its_line(late_nan):
    (finding,) = mismatches(late_nan)
    assert finding.message.startswith("Call 17 of `spread`")
    assert finding.location.code == "size = torch.abs(x)" and not finding.is_untried
    assert "size = run_eagerly(lambda: torch.abs(x))" in str(late_nan)
    assert len(late_nan.calls) == 20 and len(late_nan.compilations) == 1
    first = next(each for each in watched(late_nan).nodes if each.departs)
    assert first.compilation == late_nan.compilations[0].id and first.spreads[1].low == -4321.5


@pytest.mark.slow
@sees_results
def test_a_saved_recording_keeps_the_errors_and_no_data(late_nan, tmp_path):
    late_nan.save(file := tmp_path / "run.inspector")
    document = json.loads(gzip.decompress(file.read_bytes()))
    assert "432" not in json.dumps([document["watched"], document["reported"]])
    loaded = inspector.load(file)
    assert watched(loaded) == watched(late_nan) and mismatches(loaded) == mismatches(late_nan)
    live, saved = ("".join(map(html, values(each._journal))) for each in (late_nan, loaded))
    assert "error jumps here" in saved and "Histogram" in live and "Histogram" not in saved


@pytest.mark.slow
def test_a_gradient_that_turns_nan_is_caught_before_the_optimizer_spreads_it():
    def unsafe_norm(x):
        return (x * x).sum().sqrt()

    weight = nn.Parameter(torch.ones(2))

    def loss(x):
        return torch.linalg.vector_norm(weight * x)

    compiled = torch.compile(loss, backend=miscompiling(torch.linalg.vector_norm, unsafe_norm))
    optimizer = torch.optim.SGD([weight], 0.01)
    with inspector.record(check=True) as rec:
        for step in range(1, 15):
            compiled(torch.ones(2) * (step != 11)).backward()
            optimizer.step()
            optimizer.zero_grad()
    (finding,) = mismatches(rec)
    assert "Call 11 " in finding.message and "gradient" in finding.message
    assert "vector_norm" in finding.location.code


@sees_results
def test_a_nan_that_eager_gives_too_is_no_mismatch():
    compiled = torch.compile(lambda x: x.log(), backend="aot_eager")
    with inspector.record(check=True) as rec:
        for value in (1.0, 1.0, -1.0):
            compiled(torch.tensor([value]))
    assert not mismatches(rec) and any("call 3" in note and "agrees" in note for note in rec.notes)


def test_later_calls_thin_out(monkeypatch):
    monkeypatch.setattr("inspector.checking.watch._SHARE_OF_RUN", float("inf"))
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with inspector.record(check=True) as rec:
        for _ in range(100):
            compiled(torch.ones(2))
    assert 5 < len(watched(rec).calls) < 15 and watched(rec).calls[-1] > 60


def test_a_call_that_cannot_be_made_again_is_left_alone():
    batches = iter(torch.arange(3.0))
    compiled = torch.compile(lambda x: x + next(batches), backend="eager")
    with inspector.record(check=True) as rec:
        assert [compiled(torch.zeros(())).item() for _ in range(3)] == [0, 1, 2]
    assert watched(rec).verdict == "not_compared" and "batches" in " ".join(rec.notes)


@pytest.mark.slow
@pytest.mark.portable
def test_the_command(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "def f(x):\n"
        "    return x * (2 if torch.compiler.is_compiling() else 3)\n"
        "print(torch.compile(f, backend='eager')(torch.ones(())).item())\n"
    )
    command = [sys.executable, "-m", "inspector", "run", "--check", "job.py"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ran.stdout == "2.0\n"
    assert mismatches(inspector.load(tmp_path / "job.inspector"))[0].location.line == 3
