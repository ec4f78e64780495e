"""`inspector fix`, with real processes and real `git apply`."""

import os
import subprocess
import sys

import pytest

from inspector.fixing import patch
from inspector.fixing.edits.options import CompileDynamic, Configure
from inspector.fixing.sites import compile_sites
from inspector.fixing.source import Project

MODEL = """\
# -*- coding: latin-1 -*-
from torch import compile


@compile(backend="eager")
def clip(x):
\tif x.sum() > 1:  # Größe
\t\tx = x / 2
\treturn x + 1"""
TRAIN = """\
import random
import sys

import torch

from pkg.my_model import clip

for step in range(10**9):
    print(sys.argv[1], clip(torch.rand(3 + step % 3) * (step % 2)).sum().item(), random.random())
"""


#: The command, with every edit taken to pay, so that no test depends on the machine's speed.
UNTIMED = (
    "import sys, inspector.cli, inspector.fixing.gains as gains; gains.loss = lambda *_: '';"
    "sys.exit(inspector.cli.main())"
)


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and ".git" not in p.parts}


@pytest.mark.slow
@pytest.mark.portable
def test_a_patch_across_modules_applies_in_a_folder_of_a_repository(tmp_path, need):
    git, home = need("git"), tmp_path / "my project"
    (home / "pkg").mkdir(parents=True)
    subprocess.run([git, "init", "-q"], cwd=tmp_path, check=True)
    (home / "pkg" / "my_model.py").write_bytes(MODEL.replace("\n", "\r\n").encode("latin-1"))
    (home / "train.py").write_text(TRAIN)
    before = contents(tmp_path)
    words = [sys.executable, "-c", UNTIMED, "fix", "--calls", "6", "train.py", "--calls"]
    done = subprocess.run(words, cwd=home, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and " left: Use `torch.where`" in done.stderr, done.stderr
    printed = done.stdout.split("\n\n")[0].splitlines()
    assert [line.split()[0] for line in printed] == ["--calls"] * 6
    assert "became 1, 1 break became 0, same results" in done.stdout
    assert "compiling and 6 calls" in done.stdout and "not measured" not in done.stdout
    after = contents(tmp_path)
    assert after.pop(home / "train.patch") and after == before
    subprocess.run([git, "apply", "train.patch"], cwd=home, check=True)
    mended = (home / "pkg" / "my_model.py").read_bytes()
    assert mended.count(b"\n") == mended.count(b"\r\n") and mended.endswith(b"x + 1")
    text = mended.decode("latin-1")
    assert "import torch\r\n" in text and "\t# Größe\r\n\tx = torch.where(" in text
    assert "mark_dynamic" in (home / "train.py").read_text()


JOB = """\
import atexit, os, threading, time, torch

state = {"weights": torch.ones(4)}
model = torch.nn.BatchNorm1d(4)
update = torch.compile(lambda batch: model(batch).mean(), backend="aot_eager", dynamic=False)
atexit.register(lambda: print("at exit", model.num_batches_tracked.item()))

def train():
    time.sleep(0.2)
    for size in range(2, 9):
        state["weights"] -= update(torch.rand(size, 4)).detach()
        print("after", time.time(), file=open("metrics.log", "a"), flush=True)

os.chdir("out")
threading.Thread(target=train).start()
"""


def untimed(folder, *words):
    command = [sys.executable, "-c", UNTIMED, "fix", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
@pytest.mark.portable
def test_the_program_runs_once_with_its_threads_files_and_exit_handlers(tmp_path):
    (tmp_path / "run.py").write_text(JOB)
    (tmp_path / "out").mkdir()
    done = untimed(tmp_path, "run.py")
    assert done.returncode == 0 and done.stdout.endswith("at exit 7\n"), done.stderr
    assert len((tmp_path / "out" / "metrics.log").read_text().splitlines()) == 7
    assert "dynamic=True" in (tmp_path / "run.patch").read_text()


COUNTER = """\
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return x * self.steps

net = torch.compile(Net(), backend="eager")
try:
    while True:
        net(torch.ones(2))
finally:
    print("cleaned up")
"""


@pytest.mark.slow
@pytest.mark.portable
def test_a_file_that_did_not_run_can_observe_a_counter_too(tmp_path):
    (tmp_path / "run.py").write_text(COUNTER)
    (tmp_path / "report.py").write_text("from run import net\nprint(net.steps)")
    done = untimed(tmp_path, "--calls", "3", "run.py")
    assert done.stdout.startswith("cleaned up\n") and "Traceback" not in done.stderr
    assert "The code at report.py line 2 could see" in done.stdout


@pytest.mark.portable
def test_a_failing_program_keeps_its_own_traceback(tmp_path, command):
    (tmp_path / "run.py").write_text("def f():\n    1 / 0\nf()")
    plain = subprocess.run([sys.executable, tmp_path / "run.py"], capture_output=True, text=True)
    done = command("fix", "run.py")
    assert done.returncode == 2
    assert done.stderr == f"{plain.stderr}inspector: run.py failed, so the search did not start\n"


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("print(1)", 0, "Nothing to patch. No function made by `torch.compile` was called."),
        ("raise SystemExit(3)", 2, "exited with 3"),
        ("raise SystemExit(0)", 0, "Nothing to patch."),
        ("import time; time.sleep(999)", 2, "made no compiled call for 1 s"),
    ],
)
def test_a_program_that_gives_no_patch_says_why(tmp_path, command, source, status, said):
    (tmp_path / "run.py").write_text(source)
    limit = ["--timeout", 1] * ("sleep" in source)
    done = command("fix", "--patch", "out.diff", *limit, "run.py")
    assert done.returncode == status and said in done.stdout + done.stderr
    assert os.listdir(tmp_path) == ["run.py"] and "Traceback" not in done.stderr


@pytest.mark.portable
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["missing.py"], "there is no such file"),
        (["run.pyc"], "not a Python source file"),
        (["--patch", "run.py", "run.py"], "that is a source file"),
        (["--patch", "no/out.diff", "run.py"], "its folder is missing"),
        (["--calls", "0", "run.py"], "not a whole number above 0"),
        ([__file__], "only below the current folder"),
        ([], "name a script"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(tmp_path, command, arguments, said):
    for name in ("run.py", "run.pyc"):
        (tmp_path / name).write_text("open('ran', 'w')")
    done = command("fix", *arguments)
    assert done.returncode == 2 and said in done.stderr and not (tmp_path / "ran").exists()


@pytest.mark.portable
@pytest.mark.parametrize("name", ["a b.py", "größe.py", 'q"\t.py'])
def test_git_takes_any_name_and_a_byte_order_mark(tmp_path, need, name):
    old = Project({name: '\ufeff"""Doc."""\nimport os, torch\n\f\nx = 1'.encode()}, name)
    (new,) = Configure(("torch.flag = 1",)).apply(old)
    (tmp_path / name).write_bytes(old.texts[name])
    diff = patch.unified(old, new, str)
    subprocess.run([need("git"), "apply"], input=diff, cwd=tmp_path, check=True)
    text = (tmp_path / name).read_text(encoding="utf-8")
    assert text == '\ufeff"""Doc."""\nimport os, torch\n\ntorch.flag = 1\n\f\nx = 1'


@pytest.mark.portable
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("@torch.compile\ndef f(): ...", "@torch.compile(dynamic=True)\ndef f(): ..."),
        ("f.compile()", "f.compile(dynamic=True)"),
        ("torch.compile(f, dynamic=False)", "torch.compile(f, dynamic=True)"),
        ("torch.compile(\n  f,  # Why.\n)", "torch.compile(\n  f,  # Why.\n  dynamic=True,\n)"),
        ("torch.compile(\n  f\n)", "torch.compile(\n  f, dynamic=True\n)"),
        ("re.compile(f)\n@torch.compile\ndef g(): ...", None),
    ],
)
def test_an_option_keeps_the_layout_of_its_call(before, after):
    project = Project({"a.py": before.encode()}, "a.py")
    edited = CompileDynamic("f", tuple(compile_sites(project, {0: ("a.py", 1)}))).apply(project)
    assert [each.texts["a.py"].decode() for each in edited] == [after] * bool(after)
