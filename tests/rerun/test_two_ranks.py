"""`check`, `profile`, `fix` and `tune` under torchrun, with two gloo ranks whose data differ."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import inspector

pytestmark = [pytest.mark.slow, pytest.mark.portable]
HERE = Path(__file__).parent
KINDS = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def torchrun(folder, source, *command):
    (folder / "job.py").write_text(source)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    options = f"--nproc-per-node 2 --master-port {port}"
    options += " --master-addr 127.0.0.1 --local-addr 127.0.0.1"
    with subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *options.split(), *command, "job.py"],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            printed, errors = job.communicate(timeout=400)
        finally:
            job.terminate()  # Killing torchrun would leave its ranks running.
    assert job.returncode == 0, errors
    return printed


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(folder, (HERE / "two_ranks.py.txt").read_text())
    return [json.loads((folder / f"outcomes.{rank}.json").read_text()) for rank in (0, 1)]


def agreed(ranks, case):
    assert ranks[0][case] == ranks[1][case]
    return ranks[0][case]


@KINDS
def test_all_ranks_get_one_verdict_and_one_time(ranks, kind):
    assert {each[f"{kind} check"]["verdict"] for each in ranks} <= {"equal", "rounding"}
    assert agreed(ranks, f"{kind} profile")["seconds"] > 0


@KINDS
def test_all_ranks_take_the_same_trials_and_choose_alike(ranks, kind):
    trials = agreed(ranks, f"{kind} tune")["trials"]
    assert [(name, problem) for name, problem, seconds in trials if seconds] == [
        ("present settings", ""),
        ("eager", ""),
        ("half the activations recomputed", ""),
    ]


@KINDS
def test_training_goes_on_as_if_nothing_had_been_tried(ranks, kind):
    assert agreed(ranks, f"{kind} weights")


def test_a_compile_that_fails_on_one_rank_fails_on_all(ranks):
    tuning = agreed(ranks, "failing tune")
    check, profile = agreed(ranks, "failing check"), agreed(ranks, "failing profile")
    assert (check["verdict"], tuning["best"]) == ("wrong", "eager")
    for told in (check["message"], profile["refused"], tuning["trials"][0][1]):
        assert "rank 1 raised" in told and "only here" in told


def test_a_compile_that_never_ends_on_one_rank_is_stopped_on_all(ranks):
    assert "it was stopped after" in agreed(ranks, "stuck tune")["trials"][0][1]


def test_a_wrong_result_on_one_rank_is_wrong_on_all(ranks):
    assert [each["wrong"]["verdict"] for each in ranks] == ["wrong", "wrong"]
    assert "on rank 1" in ranks[0]["wrong"]["message"]


def test_collectives_that_do_not_fit_are_refused_before_they_start(ranks):
    assert "and rank 1 reached `allreduce` of 16 bytes" in agreed(ranks, "uneven")["refused"]
    assert "48 bytes, and rank 1 reached `allreduce` of 80" in agreed(ranks, "misfit")["refused"]


def test_one_rank_alone_can_check_only_what_does_not_communicate(ranks):
    assert "rank 1 did not join" in ranks[0]["alone"]["refused"]
    assert ranks[0]["alone and quiet"]["verdict"] == "equal"


def test_the_process_group_still_works_after_all_that(ranks):
    assert agreed(ranks, "afterwards")["verdict"] == "equal"
    assert agreed(ranks, "sum") == 5


def test_fix_gives_one_patch_with_what_any_rank_needs(tmp_path):
    source = (HERE / "two_ranks_train.py.txt").read_text()
    printed = torchrun(tmp_path, source, "-m", "inspector", "fix")
    (patch,) = tmp_path.glob("*.patch")
    assert '+first = torch.compile(ddp, backend="eager", dynamic=True)' in patch.read_text()
    assert "+        y = torch.where(y.sum() > 0, y * 2, y - 1)" in patch.read_text()
    assert printed.count("To apply it") == 1
    assert "`report` was left unchanged: its call count is 1 on rank 0 and 0 on rank 1" in printed
    assert "`Between.forward` was left unchanged: it runs between FSDP's hooks" in printed


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The program itself asserts that it ends with the weights of an unwatched training."""
    folder = tmp_path_factory.mktemp("watched")
    source = (HERE / "two_ranks_watched.py.txt").read_text()
    torchrun(folder, source, "-m", "inspector", "run", "--check", "--profile", "-o", "out")
    return inspector.load(folder / "out")


def watched(run, function):
    return [each for each in run._journal.watched if each.function == function]


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        ("DistributedDataParallel.forward", [2, 5]),  # Rank 1 alone recompiles in call 4.
        ("FSDPNet.forward", [2]),
        ("FSDPBlock.forward", [2]),
        ("FSDPTwice.forward", [3]),  # Call 2 comes between a forward and its backward pass.
        ("Inner.forward", [1, 2]),
    ],
)
def test_a_watched_job_compares_the_same_calls_on_all_ranks(run, function, calls):
    assert [(each.verdict, each.calls) for each in watched(run, function)] == [("equal", calls)] * 2


def test_a_watched_job_reports_what_is_wrong_on_one_rank(run):
    first, second = watched(run, "summed")
    assert first.verdict == second.verdict == "wrong" and "on rank 1" in first.message
    assert sum(each.kind == "mismatch" for each in run.findings) == 2


def test_a_watched_rank_compares_alone_what_does_not_communicate(run):
    assert [(each.rank, each.verdict) for each in watched(run, "evaluate")] == [(0, "equal")]


def test_a_watched_call_is_not_made_again_on_weights_that_fsdp_has_freed(run):
    assert [each.verdict for each in watched(run, "scale")] == ["equal"] * 2
    assert any("gradients of `scale` were not compared" in note for note in run.notes)


def test_watched_ranks_that_make_different_calls_go_on_with_a_note(run):
    for function, reason in {"unlike": "are out of step", "shifted": "do not reach"}.items():
        assert [each.verdict for each in watched(run, function)] == ["not_compared"] * 2
        assert any(f"`{function}` was not" in note and reason in note for note in run.notes)


def test_each_rank_of_a_profiled_job_times_its_own_calls(run):
    for function in ("DistributedDataParallel.forward", "FSDPNet.forward"):
        own = [each for each in run.profiles if each.function == function]
        assert {each.rank for each in own} == {0, 1}
        assert all(each.seconds > 0 and each.eager_seconds is None for each in own)


TUNED = """
import itertools, time, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from inspector.rerun import timing
from inspector.tuning import search, settings

# Every timed batch takes equally long, so the compile time decides.
timing.perf_counter = itertools.count(step=2 * timing._BATCH_SECONDS).__next__
search._ROUND_SECONDS = search._FINAL_SECONDS = 0.05
kept = settings.Eager, settings.FusedOptimizer
settings.Setting.known = {k: v for k, v in settings.Setting.known.items() if v in kept}

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()

def slow(graph, inputs):
    time.sleep(1.5)
    return graph.forward

dist.init_process_group("gloo")
sharded = fully_shard(Net(4, 4), mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(sharded.parameters())
replicated = torch.nn.parallel.DistributedDataParallel(Net(4, 4))
first = torch.compile(sharded, backend=slow)
second = torch.compile(replicated, backend=slow)
x = torch.ones(2 + dist.get_rank(), 4)
for _ in range(2):
    (first(x) + second(x)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
dist.destroy_process_group()
"""


def test_tune_gives_one_report_and_one_patch(tmp_path):
    printed = torchrun(tmp_path, TUNED, "-m", "inspector", "tune", "--json", "--seconds", "3000")
    tunings = {each["function"]: each["trials"] for each in json.loads(printed)["tunings"]}
    assert tunings.keys() == {"FSDPNet.forward", "DistributedDataParallel.forward", "AdamW.step"}
    for trials in tunings.values():
        assert len(trials) > 1 and not any(each["problem"] for each in trials), trials
    # Two calls never repay a compile.
    (patch,) = tmp_path.glob("*.patch")
    assert "-first = torch.compile(" in patch.read_text()
    assert "-second = torch.compile(" in patch.read_text()
