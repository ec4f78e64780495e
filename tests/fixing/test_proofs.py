"""Edits that look harmless and are not, and what a cell's namespace holds afterwards."""

import json
import logging

import numpy as np
import pytest
import torch

import inspector
from inspector.rerun.fix import digests
from inspector.rerun.fix.summary import summarize
from inspector.storage.summary import summary

CLIP = """
@torch.compile(backend="eager")
def clip(x):
    if x.sum() > 1:
        x = x / 2
    return x + 1
"""
CALLS = "print(clip(torch.ones(3)).tolist(), clip(torch.zeros(3)).tolist())"
PROFILE = "inspector.profile(clip, torch.ones(3));"

HARMFUL = {
    "a result that becomes a tensor": (
        """
        @torch.compile(backend="eager")
        def peak(x):
            top = x.max().item()
            return x + 1, top
        result = peak(torch.ones(3))
        """,
        "`result[1]` of `peak` went from the float 1 to a float32 tensor",
    ),
    "a mutation that becomes a tensor": (
        """
        seen = []
        @torch.compile(backend="eager")
        def note(x):
            seen.append(x.max().item())
            return x + 1
        note(torch.ones(3))
        """,
        "what `note` leaves in `seen[0]` went from the float 1",
    ),
    "a gradient where there was none": (
        """
        a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        @torch.compile(backend="aot_eager")
        def route(x):
            x = x.sin()
            if x.sum() > 0:
                x = x * a
            else:
                x = x * b
            return x
        route(torch.ones(2)).sum().backward()
        """,
        "the gradient of `b` from call 1 went from nothing to",
    ),
    "printing that is put off past a write": (
        """
        @torch.compile(backend="eager")
        def bump(x):
            y = x * 2
            print(y)
            return y.add_(1)
        bump(torch.ones(1))
        """,
        "line 1 of stdout went from `tensor([2.])` to `tensor([3.])`",
    ),
    "a list that would hold one tensor many times": (
        """
        class Count(nn.Module):
            def __init__(self):
                super().__init__()
                self.step = 0
            def forward(self, x):
                return x * self.step
        count, steps = Count(), []
        for number in (1, 2, 3):
            count.step = number
            torch.compile(count, backend="eager")(torch.ones(2))
            steps.append(count.step)
        """,
        "at the end, `steps[0]` went from 1 to 3",
    ),
}


@pytest.mark.parametrize(("source", "why"), HARMFUL.values(), ids=HARMFUL)
def test_an_edit_that_changes_what_the_program_does_is_refused(notebook, source, why):
    repair = notebook.fix(source)
    (finding, *_) = notebook.recording.findings
    refused = [each for each in finding.rejected if why in each.objection]
    assert refused, str(notebook.recording)
    assert refused[0].edit not in finding.fix and why in str(notebook.recording)
    assert refused[0].edit not in [each.edit for each in repair.attempts if not each.objection]


UNSAFE = {
    "a write would go to a copy": """
        @torch.compile(backend="eager")
        def bump(x):
            return x.add_(1).sum()
        bump(torch.ones(3, 3)), bump(torch.ones(3, 3).t())
        """,
    "a side that is never taken has another shape": """
        @torch.compile(backend="eager")
        def shrink(x):
            y = x + 1
            if y.sum() < 0:
                y = y.sum()
            return y * 2
        shrink(torch.ones(3))
        """,
    "a side that is never taken has another dtype": """
        @torch.compile(backend="eager")
        def narrow(x):
            y = x + 1
            if y.sum() < 0:
                y = y.half()
            return y * 2
        narrow(torch.ones(3))
        """,
    "a side that is never taken leaves the caller's tensor to be written": """
        @torch.compile(backend="eager")
        def bump(x):
            if x.sum() > 1:
                x = x / 2
            return x.add_(1)
        bump(torch.ones(3))
        """,
    "a test that keeps the next from failing": """
        @torch.compile(backend="eager")
        def weigh(x, weight):
            x = x + 1
            if weight is None or weight.sum() < 0:
                x = x * 2
            return x
        weigh(torch.ones(3), torch.ones(3))
        """,
    "a side that is never taken draws once for two values": """
        @torch.compile(backend="eager")
        def jitter(x, y):
            x = x + 1
            if x.sum() < 0:
                x = x + torch.randn_like(x)
                y = y + x
            return x, y
        jitter(torch.ones(3), torch.ones(3))
        """,
    "a side that is never taken raises": """
        @torch.compile(backend="eager")
        def guard(x):
            if x.isnan().any():
                raise ValueError("NaN")
            return x + 1
        guard(torch.ones(3))
        """,
}


@pytest.mark.parametrize("source", UNSAFE.values(), ids=UNSAFE)
def test_what_a_run_would_not_show_is_never_patched(notebook, source):
    assert notebook.fix(source).patch is None, str(notebook.recording)
    assert all(each.patch is each.proof is None for each in notebook.recording.findings)


@pytest.mark.portable
@pytest.mark.parametrize("size", [1, 50, 5000, 300_000])
@pytest.mark.parametrize("seed", range(3))
def test_a_digest_passes_rounding_and_notices_one_wrong_element(size, seed):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=size).astype("float32") * 10.0 ** generator.integers(-9, 9)
    place = generator.integers(size)

    def differs(other):
        pair = (digests.of_array(each, "float32", each.shape) for each in (values, other))
        return bool(digests.difference(*pair))

    assert not differs(values * (1 + generator.normal(size=size).astype("float32") * 1e-6))
    for wrong in (values[place] + values.std() + abs(values[place]), np.nan, -np.inf):
        assert differs(np.where(np.arange(size) == place, wrong, values).astype("float32"))
    assert differs(values * 1.001) and (size == 1 or differs(values[::-1]))


@pytest.mark.notebook
class TestCell:
    def test_the_namespace_ends_as_after_one_run(self, notebook):
        setup = """
            import numpy as np
            torch.manual_seed(0)
            model, log, array, rng = nn.Linear(3, 1), [], np.zeros(2), np.random.default_rng(0)
            norm, optimizer = nn.LazyBatchNorm1d(), torch.optim.Adam(model.parameters())
            class Tally:
                runs = 0
            """
        cell = """
            Tally.runs += 1
            array += rng.random()
            model.bias.register_hook(lambda gradient: gradient * 2)
            step = torch.compile(model, backend="aot_eager")
            for rows in (2, 3):
                step(norm(torch.randn(rows, 3))).sum().backward()
                optimizer.step()
                log.append(rows)
            print("done")
            """
        state = """print(log, array, Tally.runs, rng.random(), torch.rand(1), norm.state_dict(),
            model.state_dict(), model.bias.grad, optimizer.state_dict())"""
        notebook.run(setup)
        notebook.run(cell)
        expected, names = notebook.run(state), set(notebook.names)
        notebook.run(setup)
        model = notebook.names["model"]
        assert notebook.fix(cell).proof.graphs == (2, 1) and notebook.printed == "done\n"
        assert notebook.run(state) == expected and notebook.names["model"] is model
        assert all(name.startswith("_") for name in set(notebook.names) - names)

    def test_an_edit_in_an_earlier_cell_is_proven_saved_and_not_applied(self, notebook, tmp_path):
        notebook.run(CLIP)
        notebook.run("trained = []\nfor _ in range(2):\n    trained.append(clip(torch.ones(3)))")
        clip = notebook.names["clip"]
        repair = notebook.fix(CALLS)
        (finding,) = notebook.recording.findings
        assert "--- a/In[2]" in finding.patch and "+    x = torch.where(" in finding.patch
        assert (finding.proof.graphs, finding.proof.breaks) == ((3, 1), (1, 0))
        assert finding.proof.calls_compared == 2 and not finding.is_untried
        assert min(*finding.proof.compile_seconds, *finding.proof.call_seconds) > 0
        assert notebook.names["clip"] is clip and len(notebook.names["trained"]) == 2
        notebook.recording.save(tmp_path / "run")
        assert inspector.load(tmp_path / "run").findings == [finding]
        assert json.loads(json.dumps(summary(notebook.recording._journal)))["findings"][0]["patch"]
        with inspector.record() as rec:
            clip(torch.ones(3))
        assert rec.calls[0].outcome == "hit"
        assert notebook.run(repair.cell) == notebook.printed and "trained" not in repair.cell

    def test_an_edited_class_is_built_anew_with_what_was_set_on_it(self, notebook):
        notebook.run(
            """
            class Warm(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.step = 0
                def forward(self, x):
                    self.step += 1
                    return x * self.step * (2 if self.training else 3)
            def build():
                return Warm()
            unrelated = print("loading")
            """
        )
        notebook.run('model = build()\nmodel.eval()\nmodel = torch.compile(model, backend="eager")')
        repair = notebook.fix("print([model(torch.ones(1)).item() for _ in range(3)])")
        assert "register_buffer" in repair.patch and "This makes model anew" in repair.cell
        assert notebook.run(repair.cell) == notebook.printed == "[3.0, 6.0, 9.0]\n"

    def test_an_option_that_was_tried_is_not_left_set(self, notebook):
        source = '@torch.compile(backend="eager")\ndef f(x):\n    print(x + 1)\n    return x * 2\n'
        assert "reorderable" in notebook.fix(f"{source}f(torch.ones(1))").patch
        assert print not in torch._dynamo.config.reorderable_logging_functions

    def test_torchs_warnings_come_only_from_the_real_run(self, notebook, caplog):
        logger = logging.getLogger("torch._dynamo")
        logger.addHandler(caplog.handler)
        try:
            notebook.fix('logging.getLogger("torch._dynamo").warning("slow")')
        finally:
            logger.removeHandler(caplog.handler)
        assert caplog.messages == ["slow"]

    def test_the_runs_stay_out_of_an_open_recording(self, notebook):
        notebook.run(CLIP)
        with inspector.record() as outer:
            assert notebook.fix(CALLS).proof
        assert len(outer.calls) == 2

    @pytest.mark.parametrize(
        ("before", "cell", "why"),
        [
            ("data = iter([1, 2])", "clip(torch.ones(next(data)))", "`data` is an iterator"),
            ("import os", "clip(torch.ones(3) * hash(os.urandom(8)))", "differs between two runs"),
            ("loss = nn.Linear(1, 1)(torch.ones(1))", "loss.backward()", "an autograd graph"),
            ("", "print(1)", "No function made by `torch.compile` was called"),
        ],
    )
    def test_a_cell_that_cannot_be_proven_says_why_and_runs_once(self, notebook, before, cell, why):
        notebook.run(f"{CLIP}\n{before}\nruns = []")
        repair = notebook.fix(f"runs.append(1)\n{cell}")
        assert why in repair.note and why in str(notebook.recording) and repair.patch is None
        assert notebook.names["runs"] == [1]

    def test_calls_made_only_to_profile_are_no_part_of_the_proof(self, notebook, monkeypatch):
        monkeypatch.setattr("inspector.rerun.profile.measuring._SECONDS", 0.01)
        repair = notebook.fix(f"{CLIP}\n{CALLS}\nimport inspector\n{PROFILE}")
        assert "torch.where" in repair.patch and repair.proof.calls_compared == 2

    def test_what_is_built_once_is_charged_to_neither_side(self, notebook, monkeypatch):
        seen = set()

        def with_first_build(journal, watcher):
            run = summarize(journal, watcher)
            run.compile_seconds = 1 if run.graphs in seen else 60
            seen.add(run.graphs)
            return run

        monkeypatch.setattr("inspector.fixing.notebook.summarize", with_first_build)
        assert notebook.fix(f"{CLIP}\n{CALLS}").proof.compile_seconds == (1, 1)

    def test_a_cell_that_raises_does_so_once(self, notebook):
        notebook.run("runs = []")
        with pytest.raises(ZeroDivisionError):
            notebook.fix("runs.append(1)\n1 / 0")
        assert "fails with ZeroDivisionError" in str(inspector.last())
        assert notebook.names["runs"] == [1]

    def test_an_interrupt_leaves_the_namespace_as_it_was(self, notebook):
        notebook.run("runs = []")
        with pytest.raises(KeyboardInterrupt):
            notebook.fix("runs.append(1)\nmade = 1\nraise KeyboardInterrupt")
        assert notebook.names["runs"] == [] and "made" not in notebook.names

    def test_advice_that_was_not_run_is_labelled(self, notebook):
        notebook.run(
            f"%%inspect --fresh\n{CLIP}\n{CALLS}\nwith torch.no_grad(): clip(torch.ones(3))"
        )
        advice, accepted = sorted(inspector.last().findings, key=lambda each: each.kind)
        assert advice.is_untried and f"{advice.fix} [untried]" in str(inspector.last())
        assert not accepted.is_untried and advice.patch is advice.proof is None
