import os
import re
import socket
import subprocess
import sys
from itertools import chain, zip_longest

import pytest

import inspector
from inspector.analysis.findings.ranks import ranks_text

pytestmark = pytest.mark.portable

portable = pytest.mark.portable

DDP = """
import torch
import torch.distributed as dist

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(4, 4)

    def forward(self, tokens):
        return self.proj(tokens).relu()

@torch.compile(backend="eager")
def shared(weight):
    return weight.norm()

dist.init_process_group("gloo")
net = Net()
model = torch.nn.parallel.DistributedDataParallel(torch.compile(net, backend="aot_eager"))
for _ in range(3):
    model(torch.ones(5 if dist.get_rank() == 1 else 8, 4)).sum().backward()
    shared(net.proj.weight)
dist.barrier()
dist.destroy_process_group()
"""


def divergences(recording):
    return [each.message for each in recording.findings if each.kind == "rank_divergence"]


@pytest.mark.slow
def test_a_ddp_job_with_one_odd_rank(tmp_path):
    (tmp_path / "train.py").write_text(DDP)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port}"
    addresses = "--master-addr 127.0.0.1 --local-addr 127.0.0.1"
    done = subprocess.run(
        [sys.executable, *f"{torchrun} {addresses} -m inspector run -o out/ train.py".split()],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "TORCH_TRACE": str(tmp_path / "logs")},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(tmp_path / "out")) == [
        "train.rank0.inspector",
        "train.rank1.inspector",
    ]
    for folder, outcomes in (("out", ["compile", "hit", "hit"]), ("logs", ["compile"])):
        recording = inspector.load(tmp_path / folder)
        for rank in (0, 1):
            lane = [c for c in recording.calls if (c.rank, c.function) == (rank, "Net.forward")]
            assert [call.outcome for call in lane] == outcomes
        (message,) = divergences(recording)
        assert "dimension 0 of `tokens` is 5 on rank 1 and 8 on rank 0" in message


def on_gpu(log, rank):
    """Another process: other addresses, and a device index of its own."""
    log = re.sub(rb"(___check_(?:obj|type)_id\(.*?, )\d", rb"\g<1>%d" % (rank + 1), log)
    return log.replace(b"device=None, req", b"device=%d, req" % rank)


def write_ranks(folder, logs):
    for rank, log in enumerate(logs):
        (folder / f"dedicated_log_torch_trace_rank_{rank}_abc.log").write_bytes(on_gpu(log, rank))


def wider(log):
    return log.replace(b"size=[2, 4], stride", b"size=[6, 4], stride")


@portable
def test_ranks_that_agree_give_lanes_and_no_finding(tmp_path, log_bytes, facts):
    write_ranks(tmp_path, [log_bytes] * 2)
    (tmp_path / "README.txt").write_text("not ours")
    recording = inspector.load(tmp_path)
    assert not divergences(recording) and len(recording.notes) == 1
    assert {call.rank for call in recording.calls} == {0, 1}
    by_id = {each.id: each for each in recording.compilations}
    assert len(by_id) == len(recording.compilations)
    earlier = [(each.rank, by_id[each.previous].rank) for each in by_id.values() if each.previous]
    assert set(earlier) == {(0, 0), (1, 1)}
    recording.save(tmp_path / "both")
    assert facts(inspector.load(tmp_path / "both")) == facts(recording)


@portable
def test_the_odd_rank_is_told_against_the_majority(tmp_path, log_bytes):
    write_ranks(tmp_path, [wider(log_bytes), log_bytes, log_bytes, log_bytes])
    (message,) = divergences(inspector.load(tmp_path))
    assert message.startswith("Rank 0 compiled `Net.forward` differently from ranks 1-3")
    assert "`tokens` is 6 on rank 0 and 2 on ranks 1-3" in message


@portable
def test_a_recompile_on_one_rank_only_is_told_with_its_cause(tmp_path, log_bytes):
    records = re.split(rb"\n(?!\t)", log_bytes)
    steady = [r for r in records if not re.search(rb'"frame_id": [12], "frame_compile_id": 1', r)]
    write_ranks(tmp_path, [b"\n".join(steady), log_bytes])
    (message,) = divergences(inspector.load(tmp_path))
    assert "Rank 1 built 4 graphs for `gate`, and rank 0 built 2" in message
    assert "`signal` went from 3 to 5" in message


@portable
def test_ranks_that_share_one_stream_are_taken_apart(tmp_path, log_bytes, facts):
    logs = [log_bytes, wider(log_bytes)]
    write_ranks(tmp_path, logs)
    apart = facts(inspector.load(tmp_path))
    labelled = [
        [b"[rank%d]:%s\n" % (rank, line) for line in on_gpu(log, rank).splitlines()]
        for rank, log in enumerate(logs)
    ]
    (tmp_path / "all").write_bytes(b"".join(chain(*zip_longest(*labelled, fillvalue=b""))))
    assert facts(inspector.load(tmp_path / "all")) == apart


@pytest.mark.slow
@portable
def test_broken_and_missing_ranks_become_notes(tmp_path, data, monkeypatch):
    recording = inspector.load(data / "version-1.inspector")
    monkeypatch.setenv("WORLD_SIZE", "4")
    (tmp_path / "node").mkdir()
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        recording.save(tmp_path / "node" / f"run.rank{rank}.rec")
    (tmp_path / "node" / "run.rank2.rec").write_bytes(b"")
    for path in (tmp_path, tmp_path / "node", tmp_path / "node" / "run.rec"):
        both = inspector.load(path)
        assert len(both.calls) == 2 * len(recording.calls) and not divergences(both)
        assert "no file for ranks 2 and 3" in both.notes[-2]
        assert "run.rank2.rec: it is empty" in both.notes[-1]


@portable
def test_logs_without_ranks_stay_apart(tmp_path, log_bytes):
    for name in "ab":
        (tmp_path / f"{name}.log").write_bytes(log_bytes)
    recording = inspector.load(tmp_path)
    assert len({each.id for each in recording.compilations}) == len(recording.compilations) == 18
    assert "2 processes" in recording.notes[-1]


@portable
def test_ranks_in_words():
    assert [ranks_text(each) for each in ([3], [1, 0], [0, 1, 2, 5, 7])] == [
        "rank 3",
        "ranks 0 and 1",
        "ranks 0-2, 5 and 7",
    ]
