"""`inspector doctor` on this machine, on machines that lack things, and with probes that fail."""

import getpass
import json
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

import inspector
from inspector.compat.torch import passes
from inspector.doctor import features, trials
from inspector.doctor.anonymity import anonymous
from inspector.doctor.examination import Probe, examine
from inspector.doctor.report import Report, Section, Status
from inspector.doctor.worker import Worker
from inspector.model.checks import Check, Verdict
from inspector.observe import hub
from inspector.observe.upstream import MissingUpstream, Private

TRIALS = ["inductor", "record", "check", "profile", "mode"]


def doctor(command, *options, **variables):
    done = command("doctor", "--json", "--timeout", 280, *options, env=os.environ | variables)
    assert not done.stderr
    report = json.loads(done.stdout)
    return done, report, {line["name"]: line for line in report["lines"]}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_on_a_machine_that_works(command, device, tmp_path, parsed):
    done, report, lines = doctor(command, "--device", device)
    parsed(done.stdout, done.returncode)
    assert (done.returncode, report["ok"], report["device"]) == (0, True, device), done.stdout
    tried = [(x["name"], x["status"]) for x in report["lines"] if x["section"] == "trials"]
    assert tried == [(name, "ok") for name in TRIALS]
    assert report["versions"]["pytensor"] == metadata.version("pytensor")
    assert lines["torch"]["detail"].startswith(torch.__version__)
    off = {name for name, line in lines.items() if line["status"] != "ok"}
    needs = {"Triton": "triton", "Triton builds": "triton", "JAX": "jax"}
    assert off == {name for name, package in needs.items() if not find_spec(package)}
    assert "/" not in done.stdout and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.portable
def test_without_a_compiler_it_says_how_to_get_one_and_tries_the_rest(command):
    done, _, lines = doctor(command, "--device", "cpu", CXX="/home/ada lovelace/bin/own++")
    failed = [name for name, line in lines.items() if line["status"] == "failed"]
    assert (done.returncode, failed) == (1, ["C++ compiler", "inductor"])
    assert "apt install g++" in lines["C++ compiler"]["fix"]
    assert "it tried `$CXX`" in lines["C++ compiler"]["message"] and "lovelace" not in done.stdout
    for name in ("record", "check", "profile"):
        assert lines[name]["status"] == "ok" and "without inductor" in lines[name]["detail"]


@pytest.mark.slow
@pytest.mark.portable
def test_without_any_other_package(tmp_path):
    (tmp_path / "inspector").symlink_to(Path(inspector.__file__).parent)
    (about := tmp_path / "compile_inspector-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: compile-inspector\nVersion: 1\n")
    done = subprocess.run(
        [sys.executable, "-SP", "-m", "inspector", "doctor"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith("Failed: torch. Not run: devices,")
    assert "pip install torch" in done.stdout and "\n  ok " not in done.stdout


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize(("device", "why"), [("cuda:99", "not present"), ("meta", "no values")])
def test_a_device_that_cannot_be_tried_is_refused_before_any_compile(
    command, tmp_path, device, why
):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = command("doctor", "--device", device, env=os.environ | cache)
    assert (done.returncode, done.stdout) == (2, "") and why in done.stderr
    assert not list(tmp_path.glob("cache/*"))


def test_a_missing_private_name_turns_its_feature_off_and_is_a_note(monkeypatch):
    name = next(each for each in Private.declared if each.declared_in == passes.__name__)

    def missing():
        raise MissingUpstream(f"the installed version has no {name}")

    monkeypatch.setattr(name, "get", missing)
    monkeypatch.setattr(hub, "strict", False)
    lines = {line.name: line for line in features.features(Report())}
    assert lines["passes"].status == Status.OFF and str(name) in lines["passes"].detail
    assert lines["core"].status == lines["fusion"].status == Status.OK
    note, passed = trials.record(Report(device="cpu"))
    assert note.status == Status.NOTE and str(name) in note.message and passed.status == Status.OK


def test_a_check_that_passes_everything_fails_its_trial(monkeypatch):
    monkeypatch.setattr("inspector.api.check", lambda *given: Check(Verdict.EQUAL))
    with pytest.raises(trials.WrongAnswer, match="wrong code: expected wrong, got equal"):
        list(trials.check(Report(device="cpu")))


@pytest.fixture
def probes(tmp_path, monkeypatch):
    """In a module of their own, so that each new worker need not import torch."""
    (tmp_path / "failing_probes.py").write_text(
        "import os, subprocess, sys, threading\n"
        "from inspector.doctor.report import Line\n"
        "def fine(report): return [Line('trials', 'fine', 'ok')]\n"
        "def crash(report): os.kill(os.getpid(), 9)\n"
        "def leave(report): sys.exit(3)\n"
        "def hang(report): threading.Event().wait()\n"
        "def tell(report): print('noise'); open(os.path.expanduser('~/plans/' + os.environ['X']))\n"
        "def spoil(report): globals()['Line'] = None; raise ValueError\n"
        "def start(): return subprocess.Popen(['sleep', '1000']).pid\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "failing_probes", raising=False)
    return __import__("failing_probes")


@pytest.mark.slow
@pytest.mark.portable
def test_a_probe_that_crashes_hangs_or_raises_is_one_line(probes, monkeypatch, capfd):
    monkeypatch.setenv("X", "merger")
    crash, leave, hang, tell, fine = (
        Probe(Section.TRIALS, name, getattr(probes, name))
        for name in ("crash", "leave", "hang", "tell", "fine")
    )
    after = replace(fine, name="after", needs="crash")
    report = examine([crash, leave, replace(hang, share=1e-4), tell, after, fine], 1000)
    assert [line.status for line in report.lines] == ["failed"] * 4 + ["not_run", "ok"]
    assert [line.detail for line in report.lines[:4]] == [
        "crashed with SIGKILL",
        "crashed with status 3",
        "did not end in 0 s",
        "raised FileNotFoundError in failing_probes:7",
    ]
    assert report.lines[3].message == "[Errno 2] No such file or directory: '<path>'"
    assert capfd.readouterr() == ("", "")
    assert examine([replace(fine, name="spoil", run=probes.spoil), fine], 1000).works("fine")
    assert examine([fine], 0).lines[0].detail == "no time was left"


@pytest.mark.portable
def test_what_a_hung_probe_started_ends_with_it(probes):
    worker = Worker()
    compiler = psutil.Process(worker.call(100, probes.start))
    with pytest.raises(TimeoutError):
        worker.call(0, probes.hang, None)
    deadline = time.monotonic() + 100
    with suppress(psutil.NoSuchProcess):
        while compiler.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline


@pytest.mark.portable
@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("no lock for Ada on Lab-7.corp.example", "no lock for <user> on <host>"),
        ("in torchinductor_ada at lab-7", "in torchinductor_<user> at <host>"),
        ("cannot open /home/Ada Byron/plans/x.so: gone", "cannot open <path>: gone"),
        (r"cannot open C:\Users\Bo Li\x.dll (gone)", "cannot open <path> (gone)"),
        ("denied: '/scratch/new drug trial'", "denied: '<path>'"),
        ("g++ -I/opt/acme/include -L/srv/acme x.cpp", "g++ -I<path> -L<path> x.cpp"),
        ("invalid literal for int(): 'k9z'", "invalid literal for int(): '$PIN'"),
        ("bad key xxhunter2hunter2xx", "bad key xx$TOKENxx"),
        ("a" * 390 + "hunter2hunter2", "a" * 390 + "$TOKEN"),
        ("adaptive and/or 1 of 2", "adaptive and/or 1 of 2"),
    ],
)
def test_a_message_names_no_person_machine_path_or_value(text, shown, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/Ada Byron", "PIN": "k9z", "ON": "1"})
    os.environ["TOKEN"] = "hunter2hunter2"
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lab-7.corp.example")
    assert anonymous(text) == shown
