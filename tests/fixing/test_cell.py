"""`%%inspect --fix` runs a cell once, and its button's cell reaches the live objects."""

import json
import logging
import os
import signal

import pytest
import torch
from IPython.core.error import UsageError

import inspector
from inspector.fixing.progress import Progress
from inspector.rerun import capture
from inspector.storage.summary import summary

pytestmark = [pytest.mark.notebook, pytest.mark.portable]

CLIP = """
@torch.compile(backend="eager")
def clip(x):
    if x.sum() > 1:
        x = x / 2
    return x + 1
"""
CALLS = "print(clip(torch.ones(3)).tolist(), clip(torch.zeros(3)).tolist())"
MODEL = """
class Warm(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 1)
        self.step = 0
    def forward(self, x):
        self.step += 1
        hidden = self.body(x)
        if hidden.sum() > 0:
            hidden = hidden / 2
        return self.head(hidden).square().mean() * (self.step / 10)
"""
SETUP = """
torch.manual_seed(0)
model, flag = Warm(), True
model.body.requires_grad_(False)
optimizer = torch.optim.Adam(model.head.parameters())
if flag:
    model = torch.compile(model, backend="aot_eager")
holder = [model]
"""
TRAIN = """
for rows in (2, 3, 4):
    loss = holder[0](torch.randn(rows, 3))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(round(loss.item(), 5))
"""


@pytest.mark.slow
def test_everything_ends_as_after_one_plain_run(notebook, tmp_path):
    setup = f"""
        import numpy as np
        torch.manual_seed(0)
        model, log, array, rng = nn.Linear(3, 1), [], np.zeros(2), np.random.default_rng(0)
        norm, optimizer = nn.LazyBatchNorm1d(), torch.optim.Adam(model.parameters())
        data, path = iter([2, 3]), {str(tmp_path / "log")!r}
        open(path, "w").close()
        class Tally:
            runs = 0
        def forward(x):
            Tally.runs += 1 - 1
            return model(norm(x)) * torch.rand(1)
        """
    cell = """
        Tally.runs += 1
        array += rng.random()
        step = torch.compile(forward, backend="aot_eager")
        norm(torch.ones(2, 3))
        for rows in data:
            step(torch.randn(rows, 3)).sum().backward()
            optimizer.step()
            log.append(rows)
            print(rows, file=open(path, "a"), flush=True)
        print("done")
        """
    state = """print(log, array, Tally.runs, rng.random(), torch.rand(1), norm.state_dict(),
        model.state_dict(), model.bias.grad, optimizer.state_dict(), open(path).read(),
        sorted(vars(model)))"""
    notebook.run(setup)
    notebook.run(cell)
    expected, names = notebook.run(state), set(notebook.names)
    notebook.run(setup)
    model = notebook.names["model"]
    assert notebook.fix(cell).proof.graphs == (2, 1) and notebook.printed == "done\n"
    assert notebook.run(state) == expected and notebook.names["model"] is model
    assert all(name.startswith("_") for name in set(notebook.names) - names)


@pytest.mark.slow
@pytest.mark.parametrize("header", ["", "%%time"])
def test_the_cell_of_the_button_fixes_the_live_model_and_keeps_its_training(notebook, header):
    def train_on(first):
        notebook.run(f"{header}{MODEL}")
        notebook.run(SETUP)
        first()
        with inspector.record(fresh=True) as rec:
            return notebook.run(TRAIN), rec

    def fix_and_apply():
        repair = notebook.fix(TRAIN)
        model, weight = notebook.names["model"], notebook.names["model"].head.weight
        assert "register_buffer" in repair.patch and "torch.where" in repair.patch
        assert "dynamic=True" in repair.patch, str(notebook.recording)
        for _ in range(2):
            assert notebook.run(repair.cell) == ""
        assert notebook.names["model"] is model and model.head.weight is weight
        assert not model.body.weight.requires_grad and int(model.step) == 3
        assert type(model._orig_mod) is notebook.names["Warm"]

    expected, before = train_on(lambda: notebook.run(TRAIN))
    printed, after = train_on(fix_and_apply)
    assert printed == expected
    assert len(before.compilations) > 3 and (len(after.compilations), len(after.breaks)) == (1, 0)


@pytest.mark.slow
def test_the_cell_of_the_button_gives_a_live_optimizer_its_rate_as_a_tensor(notebook):
    notebook.run(
        """
        weight = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.Adam([weight], lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        update = torch.compile(optimizer.step, backend="aot_eager")
        """
    )
    loop = "for _ in range(3):\n    weight.sum().backward()\n    update()\n    scheduler.step()"
    notebook.run(notebook.fix(loop).cell)
    with inspector.record() as rec:
        notebook.run(loop)
    (group,) = notebook.names["optimizer"].param_groups
    assert len(rec.compilations) == 1 and float(group["lr"]) == pytest.approx(0.1 / 64)


@pytest.mark.slow
def test_an_edit_of_a_loop_is_shown_in_the_cell_and_not_run(notebook):
    loop = "for x in (torch.ones(3, 3), torch.ones(3, 3).t()):\n    runs.append(total(x))"
    notebook.run('runs, total = [], torch.compile(lambda x: x.sum(), backend="eager")')
    cell = notebook.fix(loop).cell
    notebook.run(cell)
    assert "#       runs.append(total(x.contiguous()))" in cell and len(notebook.names["runs"]) == 2


@pytest.mark.parametrize(
    ("cell", "why"),
    [
        ("def clip(x, y):\n    return x", "different parameters"),
        ("def clip(x):\n    return x\nclip = torch.compile(clip, mode=None)", "only `dynamic=`"),
        ("def clip(x):\n    return x\nclass Net:\n    def new(self): ...", "no `Net.new` yet"),
    ],
)
def test_apply_changes_nothing_if_it_cannot_change_all(notebook, cell, why):
    notebook.run(f"{CLIP}\nclass Net:\n    def old(self): ...")
    with pytest.raises(UsageError, match=why):
        notebook.run(f"%%inspect --apply\n{cell}")
    assert notebook.names["clip"](torch.zeros(1)).item() == 1


@pytest.mark.slow
def test_an_edit_in_an_earlier_cell_is_proven_saved_and_not_applied(notebook, tmp_path):
    notebook.run(CLIP)
    notebook.run("trained = []\nfor _ in range(2):\n    trained.append(clip(torch.ones(3)))")
    clip = notebook.names["clip"]
    notebook.fix(CALLS)
    (finding,) = notebook.recording.findings
    assert "--- a/In[2]" in finding.patch and "+    x = torch.where(" in finding.patch
    assert (finding.proof.graphs, finding.proof.breaks) == ((3, 1), (1, 0))
    assert finding.proof.calls_compared == 2 and not finding.is_untried
    assert min(*finding.proof.compile_seconds, *finding.proof.call_seconds) > 0
    assert notebook.names["clip"] is clip and len(notebook.names["trained"]) == 2
    notebook.recording.save(tmp_path / "run")
    (loaded,) = inspector.load(tmp_path / "run").findings
    assert loaded == finding and loaded.remedy == finding.remedy
    (shown,) = json.loads(json.dumps(summary(notebook.recording._journal)))["findings"]
    assert shown["patch"] and shown["remedy"]["kind"] == finding.remedy.kind == "use_where"
    with inspector.record() as rec:
        clip(torch.ones(3))
    assert rec.calls[0].outcome == "hit"


@pytest.mark.slow
def test_an_option_that_was_tried_is_not_left_set(notebook):
    source = '@torch.compile(backend="eager")\ndef f(x):\n    print(x + 1)\n    return x * 2\n'
    assert "reorderable" in notebook.fix(f"{source}f(torch.ones(1));").patch
    assert print not in torch._dynamo.config.reorderable_logging_functions
    assert notebook.printed == "tensor([2.])\n"


@pytest.mark.slow
def test_torchs_warnings_come_only_from_the_real_run(notebook, caplog):
    logger = logging.getLogger("torch._dynamo")
    logger.addHandler(caplog.handler)
    try:
        notebook.fix(
            """
            count = torch.compile(lambda x, word: x + len(word), backend="eager")
            for word in "abcdefghij":
                count(torch.ones(2 + (word == "j")), word)
            """
        )
    finally:
        logger.removeHandler(caplog.handler)
    assert len([each for each in caplog.messages if "hit config.recompile_limit" in each]) == 1


@pytest.mark.slow
def test_neither_replays_nor_a_profile_count_among_the_users_calls(notebook, monkeypatch):
    monkeypatch.setattr("inspector.profiling.measuring._SECONDS", 0.01)
    notebook.run(CLIP)
    with inspector.record() as outer:
        repair = notebook.fix(f"{CALLS}\nimport inspector\ninspector.profile(clip, torch.ones(3));")
    assert repair.patch, str(notebook.recording)
    assert "torch.where" in repair.patch and repair.proof.calls == 2
    assert len(outer.calls) == len(notebook.recording.calls) == 2 and outer.profiles


@pytest.mark.slow
def test_with_nothing_to_fix_nothing_is_replayed(notebook, monkeypatch):
    monkeypatch.delattr("inspector.rerun.replay.Replay.run")
    repair = notebook.fix('torch.compile(torch.sin, backend="eager")(torch.ones(2))')
    assert repair.note == "There is no recompile and no graph break to remove."


@pytest.mark.slow
def test_hits_are_sampled_and_counted(notebook):
    proof = notebook.fix(f"{CLIP}\nfor n in range(300):\n    clip(torch.full((3,), n % 2.0))").proof
    assert proof.calls == 300 and proof.calls_compared < 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "argument", "why"),
    [
        ("x = x * next(source)", "torch.ones(3)", "iterator `source`"),
        ("x = x * (time.time() * 1e6 % 1000)", "torch.ones(3)", "differs from the run"),
        ("pass", "torch.ones(2**19)", "more than 1 MiB"),
    ],
)
def test_a_call_that_cannot_be_replayed_is_named_and_the_others_go_on(
    notebook, monkeypatch, line, argument, why
):
    monkeypatch.setattr(capture, "MOST_BYTES", 2**20)
    notebook.run(
        f"""
        import time
        source = map(float, range(1, 9))
        @torch.compile(backend="eager")
        def other(x):
            {line}
            if x.sum() > 1:
                x = x / 3
            return x + 1
        """
    )
    repair = notebook.fix(f"{CLIP}\nother({argument})\n{CALLS}")
    ((name, reason),) = repair.skipped
    assert name == "other" and why in reason and reason in str(notebook.recording)
    assert repair.patch, str(notebook.recording)
    assert "x / 2" in repair.patch and "x / 3" not in repair.patch
    assert next(notebook.names["source"]) == 1 + ("source" in line)


@pytest.mark.slow
def test_no_setting_is_made_for_a_function_that_was_not_replayed(notebook):
    repair = notebook.fix(
        """
        source = iter([1.0, 2.0])
        torch.compile(lambda x: x * next(source), backend="eager")(torch.ones(2))
        @torch.compile(backend="eager")
        def scale(x):
            return x / x.max().item()
        scale(torch.ones(2))
        """
    )
    assert "x.max().detach()" in repair.patch and "config" not in repair.patch
    assert "would also affect `<lambda>`" in str(notebook.recording)


@pytest.mark.slow
def test_an_option_that_silently_stops_the_training_is_not_kept(notebook):
    """Under `trace_autograd_ops`, torch 2.13 leaves this optimizer without gradients."""
    source = """
        model = nn.Linear(3, 1)
        optimizer = torch.optim.Adam(model.parameters())
        @torch.compile(backend="eager")
        def update(x):
            loss = model(x).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        update(torch.ones(3))
        print(len(optimizer.state))
        """
    if notebook.fix(source).patch:
        assert notebook.run(notebook.patched()) == "2\n"
    assert notebook.printed == "2\n" and not notebook.recording._journal.repair.skipped


@pytest.mark.slow
def test_a_call_whose_meaning_dynamo_changes_is_compared_with_its_unedited_replay(notebook):
    repair = notebook.fix(
        """
        import numpy as np
        noisy = torch.compile(lambda x: x + torch.from_numpy(np.random.rand(1)), backend="eager")
        noisy(torch.ones(2)), noisy(torch.ones(3))
        """
    )
    assert repair.proof.graphs == (2, 1) and not repair.skipped


@pytest.mark.slow
def test_a_batch_takes_along_only_its_part_of_a_data_set(notebook, monkeypatch):
    monkeypatch.setattr(capture, "MOST_BYTES", 2**20)
    repair = notebook.fix(
        f"{CLIP}\ndata = torch.rand(2**23)\nclip(data[5:9]), clip(data[9:13] * 0)"
    )
    assert repair.proof and not repair.skipped


def test_a_cell_that_raises_does_so_once(notebook):
    notebook.run("runs = []")
    with pytest.raises(ZeroDivisionError):
        notebook.fix("runs.append(1)\n1 / 0")
    assert "did not run to its end" in str(inspector.last()) and notebook.names["runs"] == [1]


@pytest.mark.slow
def test_ctrl_c_keeps_what_is_proven_and_leaves_the_functions_as_they_were(notebook, monkeypatch):
    trying = Progress.trying

    def interrupted(progress, edit, more):
        trying(progress, edit, more)
        if progress.trials == 2:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Progress, "trying", interrupted)
    notebook.run(CLIP)
    code, handler = notebook.names["clip"].__wrapped__.__code__, signal.getsignal(signal.SIGINT)
    repair = notebook.fix(f"{CALLS}\nclip(torch.ones(5))")
    assert repair.patch, str(notebook.recording)
    assert "torch.where" in repair.patch and "dynamic" not in repair.patch
    assert repair.note == "The search was interrupted."
    assert notebook.names["clip"].__wrapped__.__code__ is code
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.slow
def test_a_warning_inside_a_librarys_loss_is_left_out_from_outside(notebook):
    pytest.importorskip("transformers")
    repair = notebook.fix(
        """
        from transformers import GPT2Config, GPT2LMHeadModel
        config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, use_cache=False)
        model = torch.compile(GPT2LMHeadModel(config), backend="eager")
        tokens = torch.randint(20, (2, 5))
        model(input_ids=tokens, labels=tokens).loss.backward()
        """
    )
    assert "add(logging.Logger.warning_once)" in repair.patch, str(notebook.recording)
    assert repair.proof.graphs[1] == 1


def test_advice_that_was_not_run_is_labelled(notebook):
    notebook.run(f"%%inspect --fresh\n{CLIP}\n{CALLS}\nwith torch.no_grad(): clip(torch.ones(3))")
    advice, accepted = sorted(inspector.last().findings, key=lambda each: each.kind)
    assert advice.is_untried and f"{advice.fix} [untried]" in str(inspector.last())
    assert not accepted.is_untried and advice.patch is advice.proof is None
    assert advice.remedy.kind == "branch_with_tensors"
