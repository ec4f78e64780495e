"""The trace for Perfetto."""

import json
import subprocess
import sys
import time
from collections import defaultdict

import pytest
import torch

import inspector
from inspector.dynamo.calls import Calls
from inspector.storage import chrome_trace

pytestmark = pytest.mark.portable


def events_of(path):
    events = json.loads(path.read_text())["traceEvents"]
    assert all({"ph", "name", "pid", "tid"} <= each.keys() for each in events)
    tracks = defaultdict(list)
    timed = [each for each in events if each["ph"] == "X"]
    for each in sorted(timed, key=lambda each: (each["ts"], -each["dur"])):
        ends = tracks[each["pid"], each["tid"]]
        while ends and ends[-1] <= each["ts"]:
            ends.pop()
        assert each["ts"] >= 0 and each["dur"] >= 0
        assert not ends or each["ts"] + each["dur"] <= ends[-1], "events on a track must nest"
        ends.append(each["ts"] + each["dur"])
    return timed


#: A process of its own, since each module that imports a clock by name keeps it.
TICKING = """
import itertools, time
time.time_ns = time.perf_counter_ns = itertools.count(time.time_ns(), 10**7).__next__
time.time = time.perf_counter = lambda: time.time_ns() / 1e9

import torch, inspector
with inspector.record() as rec, torch._inductor.config.patch(fx_graph_cache=False):
    compiled = torch.compile(lambda x: x.sin() * 2)
    for _ in range(3):
        compiled(torch.ones(4, requires_grad=True)).sum().backward()
rec.to_trace("trace.json")
print(rec.compilations[0].seconds)
"""


@pytest.mark.slow
def test_the_phases_add_up_to_the_compile_and_lie_inside_its_call(tmp_path):
    whole = float(subprocess.check_output([sys.executable, "-c", TICKING], cwd=tmp_path))
    events = events_of(tmp_path / "trace.json")
    calls, (forward, backward) = ([e for e in events if e["cat"] == c] for c in ("call", "compile"))
    assert [each["args"]["outcome"] for each in calls] == ["compile", "hit", "hit"]
    seconds = (forward["dur"] + backward["dur"]) / 1e6
    assert seconds == pytest.approx(whole, rel=0.1)
    assert calls[0]["ts"] <= forward["ts"] < calls[0]["ts"] + calls[0]["dur"] <= backward["ts"]
    names = {each["name"] for each in events}
    assert {"tracing", "guards", "AOTAutograd", "post_grad passes", "code generation"} <= names


def test_slow_bookkeeping_after_a_call_does_not_move_its_start(monkeypatch):
    add_entries, delayed = Calls._add_entries, []

    def slowly(*args):
        delayed.append(time.sleep(0.5))
        return add_entries(*args)

    monkeypatch.setattr(Calls, "_add_entries", slowly)
    with inspector.record() as rec:
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    (call,), (compilation,) = rec.calls, rec.compilations
    assert delayed and call.started <= compilation.started <= call.started + call.seconds


@pytest.mark.parametrize("name", ["torch-2.13.log.gz", "version-1.inspector"])
def test_logs_and_old_files_have_one(command, data, tmp_path, name):
    assert not command("show", data / name, "--trace", "trace.json").returncode
    compiled = {each["args"].get("id") for each in events_of(tmp_path / "trace.json")}
    assert compiled >= {
        each.id for each in inspector.load(data / name).compilations if each.seconds
    }


def test_a_long_run_merges_its_hits(tmp_path, monkeypatch):
    monkeypatch.setattr(chrome_trace, "_MOST_CALLS", 10)
    with inspector.record() as rec:
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        for _ in range(30):
            compiled(torch.ones(1))
    rec.to_trace(tmp_path / "trace.json")
    calls = [each for each in events_of(tmp_path / "trace.json") if each["cat"] == "call"]
    assert [each["args"]["calls"] for each in calls] == [1, 29]
