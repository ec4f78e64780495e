"""A script's or a cell's best settings, as one patch."""

import json
import subprocess
import sys
from textwrap import dedent

import pytest
import torch
from IPython.core.error import UsageError
from torch import nn

import inspector
from inspector.fixing.sites import CompileSite
from inspector.fixing.source import Project
from inspector.tuning import settings as s
from inspector.tuning import sites
from inspector.tuning.subject import Subject

pytestmark = pytest.mark.portable

CONV = nn.Conv2d(2, 2, 2)
WRAPPER = {"cpp_wrapper": True}
EAGER = {"compile": False}
LAYOUT = "to(memory_format=torch.channels_last)"


def written(source, thing, settings, keywords=None):
    """The patched source, or None if the place cannot take the settings."""
    project = Project({"a.py": f"import torch\n{source}\n".encode()}, "a.py")
    site = sites.Compiling(project, CompileSite("a.py", 0, frozenset()), "a.py")
    recipe = s.recipe_for(site.spelt(Subject.of(thing, keywords or {})), settings)
    if not site.accepts(recipe):
        return None
    return site.written(project, recipe).texts["a.py"].decode().removeprefix("import torch\n")[:-1]


def uses_conv(x):
    return CONV(x)


@pytest.mark.parametrize(
    ("source", "thing", "settings", "expected"),
    [
        ("m = torch.compile(m)", CONV, WRAPPER, 'm = torch.compile(m, options={"cpp_wrapper": True})'),
        ("x = 1\nm = torch.compile(m)", CONV, EAGER, "x = 1"),
        ("if fast:\n    m = torch.compile(m)", CONV, EAGER, "if fast:\n    pass"),
        ("y = torch.compile(m)(x)", CONV, EAGER, "y = m(x)"),
        ("x = 1\nm.compile()", CONV, EAGER, "x = 1"),
        ("f = torch.compile()(g)", len, EAGER, "f = torch.compile(disable=True)(g)"),
        ("@torch.compile\ndef f(): pass", len, EAGER, "def f(): pass"),
        ("@torch.compile\ndef f(): pass", len, {"dynamic": False}, "@torch.compile(dynamic=False)\ndef f(): pass"),
        ("m = torch.compile(m)\nsave(m.state_dict())", CONV, EAGER, "m = torch.compiler.disable(m)\nsave(m.state_dict())"),
        ("self.m = torch.compile(net)", CONV, {"channels_last": True}, f"net.{LAYOUT}\nself.m = torch.compile(net)"),
        ("m = torch.compile(Net())", CONV, {"channels_last": True}, None),
        ("run(torch.compile(m))", CONV, {"forward": True}, None),
        ("f = torch.compile(g)", uses_conv, {"channels_last": True}, f"CONV.{LAYOUT}\nf = torch.compile(g)"),
        ("f = torch.compile(g)\nCONV = Net()", uses_conv, {"channels_last": True}, "f = torch.compile(g)\nCONV = Net()"),
    ],
)  # fmt: skip
def test_each_way_to_write_a_compile_is_edited(source, thing, settings, expected):
    assert written(source, thing, settings) == expected


def test_a_mode_gives_way_to_the_options_that_it_stands_for():
    present = {"options": {"triton.cudagraphs": True}, "fullgraph": True}
    patched = written("f = torch.compile(f, mode=MODE, fullgraph=STRICT)", len, WRAPPER, present)
    options = '{"triton.cudagraphs": True, "cpp_wrapper": True}'
    assert patched == f"f = torch.compile(f, fullgraph=STRICT, options={options})"


@pytest.mark.parametrize("settings", [{"forward": True}, {"forward": True, "bfloat16": True}])
def test_a_patched_module_keeps_its_names(settings):
    source = 'm = torch.compile(m, backend="eager")'
    exec(
        written(source, CONV, settings, {"backend": "eager"}), scope := {"m": CONV, "torch": torch}
    )
    assert list(scope["m"].state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
    x = torch.ones(1, 2, 2, 2)
    torch.testing.assert_close(scope["m"](x), CONV(x), atol=0.03, rtol=0.03)


@pytest.fixture
def cell(shell, only, monkeypatch):
    monkeypatch.setattr(inspector.Recording, "_ipython_display_", lambda self: None)
    monkeypatch.setattr("inspector.tuning.restarts.timed", lambda *_: [])
    monkeypatch.setattr("inspector.fixing.gains.loss", lambda proof, is_cut_short: "")

    def run(text, options=""):
        shell.run_cell(f"%%inspect --tune {options}\n{dedent(text)}", True).raise_error()
        return inspector.last()

    return run


@pytest.mark.slow
def test_a_cell_runs_once_and_gets_its_fixes_and_settings(cell, add, napping, shell):
    add("faster", napping(0))
    shell.user_ns.update(slow=napping(0.004), runs=[])
    recording = cell("""
        @torch.compile(backend=slow)
        def clip(x):
            x = torch.ops.tuning_tests.nap(x)
            if x.sum() > 0:
                x = x / 2
            return x

        for step in range(200):
            runs.append(clip(torch.ones(4) * (step % 2 - 0.5)))
    """)
    (tuning,) = recording.tunings
    assert len(shell.user_ns["runs"]) == len(recording.calls) == tuning.calls == 200
    assert tuning.best.settings == {"edits": True, "faster": True}
    patch = recording._journal.tuned_patch
    assert "torch.where" in patch and "+@torch.compile(backend=faster)" in patch
    assert tuning.warm_up == "clip(torch.ones(4))" and patch in str(recording) + "\n"


@pytest.mark.slow
def test_weights_that_the_program_changes_are_never_frozen(cell, only):
    only(s.Freezing)
    source = """
        model = torch.compile(torch.nn.Linear(2, 2), backend="eager")
        with torch.no_grad():
            for step in range(5):
                model(torch.ones(2))
                model.weight.data.add_({})
    """
    for change, is_tried in ((1, False), (0, True)):
        (tuning,) = cell(source.format(change), "--allow frozen_weights").tunings
        assert any("freezing" in each.settings for each in tuning.trials) == is_tried


@pytest.mark.slow
def test_warm_up_calls_build_every_graph_and_hold_no_data(cell, shell):
    recording = cell("""
        embed = torch.compile(lambda ids, scale=1: ids.float().mean() * scale, backend="eager")
        with torch.inference_mode():
            for n in (5, 6, 7, 1, 8):
                ids = torch.full((n,), 4321)
                embed(ids, scale=2)
    """)
    (tuning,) = recording.tunings
    assert "4321" not in tuning.warm_up
    # The real calls are those of the patched cell, with any marks that the fixes gave them.
    patch = recording._journal.tuned_patch.splitlines()
    marks = [line[1:].strip() for line in patch if line.startswith("+") and ".mark_" in line]
    with inspector.record(fresh=True) as later, torch.inference_mode():
        exec(tuning.warm_up, shell.user_ns)
        for n in (30, 1):
            shell.user_ns["ids"] = torch.full((n,), 9)
            exec("\n".join([*marks, "embed(ids, scale=2)"]), shell.user_ns)
    assert [each.outcome for each in later.calls[-2:]] == ["hit", "hit"]
    assert len(later.calls) == len(later.compilations) + 2


@pytest.mark.slow
def test_no_made_up_call_is_written_for_a_function_that_writes(cell):
    (tuning,) = cell("""
        norm = torch.compile(torch.nn.BatchNorm1d(2), backend="eager")
        norm(torch.randn(3, 2))
    """).tunings
    assert not tuning.warm_up and not tuning.restarts


@pytest.mark.parametrize("line", ["--seconds 3", "--tune --allow fast", "--tune --apply"])
def test_the_magic_refuses_wrong_options(shell, line):
    with pytest.raises(UsageError):
        shell.run_cell_magic("inspect", line, "ran = True")
    assert "ran" not in shell.user_ns


QUICK = """
from inspector.tuning import search, settings
search._ROUND_SECONDS = search._FINAL_SECONDS = 0.2
kinds = settings.Edits, settings.Eager, settings.FusedOptimizer
settings.Setting.known = {(each.key, each.value): each for each in kinds}
"""
TRAIN = f"""
import itertools, torch
from inspector.rerun import timing
# Every timed batch takes equally long, so the compile time decides.
timing.perf_counter = itertools.count(step=2 * timing._BATCH_SECONDS).__next__
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(20)))
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
{QUICK}
@torch.compile(backend="aot_eager")
def loss_of(x):
    return model(x).square().mean()

for step in range(20):
    loss_of(torch.ones(4)).backward()
    optimizer.step()
    optimizer.zero_grad()
open("runs.txt", "a").write("ran ")
print("trained")
"""


@pytest.mark.slow
def test_a_script_gets_one_patch_that_runs(command, tmp_path, need, parsed):
    (tmp_path / "train.py").write_text(TRAIN)
    done = command("tune", "--json", "-o", "run.inspector", "train.py")
    assert done.returncode == 0 and "trained" in done.stderr, done.stderr
    assert (tmp_path / "runs.txt").read_text() == "ran "
    shown = parsed(done.stdout, 0)
    best = {each["function"]: each["best"]["settings"] for each in shown["tunings"]}
    assert best["loss_of"] == {"compile": False} and "AdamW.step" in best
    assert len(inspector.load(tmp_path / "run.inspector").tunings) == 2
    subprocess.run([need("git"), "apply", "train.patch"], cwd=tmp_path, check=True)
    assert "@torch.compile" not in (tmp_path / "train.py").read_text()
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_generate_is_seen_when_its_own_import_loads_the_compiler(command, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "chat.py").write_text(
        "from transformers.generation.utils import GenerationMixin\n"
        "import torch, transformers\n"
        "config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)\n"
        "model = transformers.GPT2LMHeadModel(config).eval()\n"
        f"model.generate(torch.tensor([[1]]), max_new_tokens=2){QUICK}"
    )
    done = command("tune", "chat.py")
    assert done.returncode == 0 and "`GPT2LMHeadModel.generate`" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "body",
    [
        "return torch.optim.Adam(p, foreach=True)",
        "made = torch.optim.Adam(p, **{'foreach': True, 'fused': False})\n    return made",
    ],
)
def test_an_optimizer_is_fused_where_it_is_made(body):
    project = Project({"a.py": f"import torch\ndef make(p):\n    {body}\n".encode()}, "a.py")
    site, optimizer = sites.Optimizing(project, "a.py", 3, "Adam"), torch.optim.Adam([CONV.bias])
    subject = site.spelt(Subject.of(optimizer.step))
    assert site.accepts(s.recipe_for(subject, {"compile": True})) == body.startswith("made")
    patched = site.written(project, s.recipe_for(subject, {"fused_optimizer": True}))
    exec(patched.texts["a.py"], scope := {})
    (group,) = scope["make"]([CONV.bias]).param_groups
    assert group["fused"] and not group["foreach"]


@pytest.mark.slow
def test_restarts_are_timed_without_running_the_program_again(command, tmp_path):
    net = "import torch\nopen('runs.txt', 'a').write('ran ')\nclass Net(torch.nn.Module):\n"
    (tmp_path / "net.py").write_text(f"{net}    def forward(self, x):\n        return x.t() @ x\n")
    source = "import torch, net\nwith torch.no_grad():\n    torch.compile(net.Net())(torch.eye(3))"
    (tmp_path / "serve.py").write_text(source + QUICK)
    (tuning,) = json.loads(command("tune", "--json", "serve.py").stdout)["tunings"]
    assert (tmp_path / "runs.txt").read_text() == "ran "
    assert [each["problem"] for each in tuning["restarts"]] == [""] * 4, tuning["notes"]
    assert all(each["seconds"] for each in tuning["restarts"])
