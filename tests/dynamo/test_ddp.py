"""Two real gloo ranks, whose graph DDP splits into buckets."""

import os
import subprocess
import sys

import pytest

import inspector

pytestmark = [pytest.mark.slow, pytest.mark.portable]

JOB = """
import os, sys, torch, inspector
from torch import distributed, nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(600, 500), nn.Linear(500, 600), nn.Linear(600, 700)

    def forward(self, tokens):
        tokens = self.a(tokens).relu()
        tokens = self.b(tokens).tanh()
        return self.c(tokens).sin()

rank = int(sys.argv[1])
store = distributed.FileStore("store", 2)
distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
model = torch.compile(nn.parallel.DistributedDataParallel(Net(), bucket_cap_mb=1))
with inspector.record() as rec:
    for rows in (4, 4, 6):
        model(torch.ones(rows, 600)).sum().backward()
rec.save(f"rank{rank}.inspector")
distributed.destroy_process_group()
"""
LINES = {"relu": "self.a(", "tanh": "self.b(", "sin": "self.c("}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    (folder / "job.py").write_text(JOB)
    ranks = [
        subprocess.Popen(
            [sys.executable, "job.py", rank],
            cwd=folder,
            env=os.environ | {"TORCH_TRACE": f"log{rank}", "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in "01"
    ]
    try:
        assert [each.wait(600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    return folder


@pytest.fixture(params=["rank0.inspector", "rank1.inspector", "log0"])
def rec(request, folder):
    return inspector.load(folder / request.param)


@pytest.mark.parametrize("index", [0, 1])
def test_every_bucket_is_shown_and_linked_to_its_own_line(rec, index):
    compilation = rec.compilations[index]
    assert compilation.backend == "inductor"
    assert "3 buckets" in compilation.stages["aten"].note
    for node in compilation.stages["dynamo"].nodes:
        if node.op in LINES:
            related = compilation.related("dynamo", node.name)
            assert f"aten.{node.op}.default" in [each.op for each in related["aten"]]
            assert any(node.op in each.fused for each in related["kernels"])
            assert related["backward_kernels"]
            located = [n for nodes in related.values() for n in nodes if n.kind == "op"]
            assert all(LINES[node.op] in each.location.code for each in located if each.location)
    for stage in compilation.stages.values():
        lines = stage.text.split("\n")
        for node in (each for each in stage.nodes if each.kind == "op"):
            assert node.op.split(".")[-1] in lines[node.spans[-1][0] - 1]


def test_ddps_own_breaks_are_no_findings_and_the_recompile_is_the_callers(rec):
    assert all(site.internal for site in rec.breaks)
    (finding,) = rec.findings
    assert finding.kind == "varying_size"
    assert "dimension 0 of `tokens` went from 4 to 6" in finding.message
    assert "mark_dynamic(tokens, 0)" in finding.fix
