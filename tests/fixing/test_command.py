"""`inspector fix`, with real child processes and real `git apply`."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from inspector.fixing import processes
from inspector.rerun.fix import patch
from inspector.rerun.fix.edits.base import Project
from inspector.rerun.fix.edits.options import CompileDynamic, Configure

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


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and ".git" not in p.parts}


@pytest.mark.slow
def test_a_patch_across_modules_applies_in_a_folder_of_a_repository(tmp_path, need):
    git, home = need("git"), tmp_path / "my project"
    (home / "pkg").mkdir(parents=True)
    subprocess.run([git, "init", "-q"], cwd=tmp_path, check=True)
    (home / "pkg" / "my_model.py").write_bytes(MODEL.replace("\n", "\r\n").encode("latin-1"))
    (home / "train.py").write_text(TRAIN)
    before = contents(tmp_path)
    words = [sys.executable, "-m", "inspector", "fix", "--calls", "6", "train.py", "--calls"]
    done = subprocess.run(words, cwd=home, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "several times" in done.stderr.splitlines()[0], done.stderr
    assert "became 1, 1 break became 0, same results" in done.stdout.splitlines()[0]
    assert "agree in 6 calls" in done.stdout and "not measured" not in done.stdout
    after = contents(tmp_path)
    assert after.pop(home / "train.patch") and after == before
    subprocess.run([git, "apply", "train.patch"], cwd=home, check=True)
    mended = (home / "pkg" / "my_model.py").read_bytes()
    assert mended.count(b"\n") == mended.count(b"\r\n") and mended.endswith(b"x + 1")
    text = mended.decode("latin-1")
    assert "import torch\r\n" in text and "\t# Größe\r\n\tx = torch.where(" in text
    assert "dynamic=True" in text


COUNTER = """\
import csv, time, torch
state = {"step": 0}
scale = torch.compile(lambda x: x * state["step"], backend="eager")
table = csv.writer(open("losses.csv", "a"))
open("clock.txt", "w").write(str(time.time_ns()))
for _ in range(3):
    state["step"] += 1
    loss = scale(torch.ones(2)).sum().item()
    row = [state["step"], loss]
    table.writerow(ROW)
"""


@pytest.mark.portable
@pytest.mark.parametrize("row", ["row", '[state["step"], loss]'])
def test_a_fix_leaves_the_programs_table_as_it_was(tmp_path, command, row):
    (tmp_path / "run.py").write_text(COUNTER.replace("ROW", row))
    said = command("fix", "run.py").stdout
    if row == "row":
        assert "line 1 of `losses.csv` went from `1,2.0` to `tensor(1),2.0`" in said
    else:
        assert "3 graphs became 1" in said and 'writerow([state["step"].item(), loss])' in said


@pytest.mark.portable
def test_a_module_that_runs_to_the_end_has_its_steady_call_timed(tmp_path, command):
    (tmp_path / "run.py").write_text(
        "import atexit, torch\natexit.register(lambda: 1 / 0)\n"
        "model = torch.compile(torch.nn.Sequential(torch.nn.ReLU()), backend='eager')\n"
        "print(model(torch.ones(2)), model(torch.ones(3)))"
    )
    said = command("fix", "run.py").stdout
    assert "2 graphs became 1" in said and "not measured" not in said


@pytest.mark.portable
@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("print(1)", 0, "Nothing to patch. No function made by `torch.compile` was called."),
        ("x = 1\n1 / 0", 2, "fails with ZeroDivisionError: division by zero, at run.py line 2"),
        ("raise OSError('it said:\\nno room')", 2, "fails with OSError: it said: no room, at"),
        ("def (", 2, "fails with SyntaxError"),
        ("raise SystemExit(3)", 2, "exits with 3"),
        ("import os; os._exit(9)", 2, "ends early, with status 9"),
        ("input()", 2, "fails with EOFError"),
        ("import time; time.sleep(999)", 2, "hangs, and was ended"),
        (
            "import os, torch\ntorch.compile(torch.sin, backend='eager')(torch.ones(1))\n"
            "print(os.getpid())",
            2,
            "differs between two runs with the same seeds and no edit",
        ),
    ],
)
def test_a_program_that_gives_no_patch_says_why(tmp_path, command, source, status, said):
    (tmp_path / "run.py").write_text(source)
    limit = ["--timeout", 5] * ("sleep" in source)
    done = command("fix", "--patch", "out.diff", *limit, "run.py")
    assert done.returncode == status and said in done.stdout + done.stderr
    assert os.listdir(tmp_path) == ["run.py"] and "Traceback" not in done.stderr


@pytest.mark.portable
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["missing.py"], "there is no such file"),
        (["run.pyc"], "no Python source file"),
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
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_file(tmp_path, number):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (tmp_path / "run.py").write_text(
        "import subprocess, time\nsubprocess.Popen(['sleep', '999'])\ntime.sleep(999)"
    )
    words = [sys.executable, "-m", "inspector", "fix", "run.py"]
    parent = subprocess.Popen(
        words,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while len(family := psutil.Process(parent.pid).children(recursive=True)) < 2:
        assert parent.poll() is None
        time.sleep(0.05)
    parent.send_signal(number)
    assert parent.wait(60) == 128 + number
    _, alive = psutil.wait_procs(family, timeout=2)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    assert sorted(os.listdir(tmp_path)) == ["run.py", "scratch"] and not os.listdir(scratch)


@pytest.mark.portable
def test_a_child_that_is_busy_and_gets_nowhere_is_ended():
    status, why = processes.supervise([sys.executable, "-c", "while True: pass"], lambda: 0, 0.5)
    assert status is None and why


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
    edited = CompileDynamic("f", ()).apply(Project({"a.py": before.encode()}, "a.py"))
    assert [each.texts["a.py"].decode() for each in edited] == [after] * bool(after)
