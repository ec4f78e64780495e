"""Ranks whose collectives come in different orders, on real graphs with a fake process group."""

import os
import re
import subprocess
import sys

import pytest

import inspector

pytestmark = pytest.mark.slow

PROGRAM = """
import os, torch, torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.testing._internal.distributed.fake_pg import FakeStore

rank = int(os.environ["RANK"])
dist.init_process_group("fake", rank=rank, world_size=3, store=FakeStore())
reduce = lambda x: collectives.all_reduce(x, "sum", dist.group.WORLD)
share = lambda x: collectives.broadcast(x, 0, dist.group.WORLD)

def same(x):
    return share(reduce(x))

def swapped(x):
    return share(reduce(x)) if rank != 1 else reduce(share(x))

for fn in (same, swapped):
    torch.compile(fn, backend="aot_eager")(torch.ones(2))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "train.py").write_text(PROGRAM)
    for rank in "012":
        env = os.environ | {"RANK": rank, "WORLD_SIZE": "3", "TORCH_TRACE": "logs"}
        run = [sys.executable, "-m", "inspector", "run", "train.py"]
        subprocess.run(run, cwd=folder, env=env, check=True)
    return folder


@pytest.mark.parametrize("name", ["train.inspector", "logs"])
@pytest.mark.portable
def test_the_first_collective_that_differs_is_named(job, name):
    found = inspector.load(job / name).findings
    (finding,) = [each for each in found if each.kind == "collective_order"]
    assert finding is found[0] and "`swapped`" in finding.message
    assert "1 is `broadcast` on rank 1, but `all_reduce` on ranks 0 and 2" in finding.message


@pytest.mark.portable
def test_the_names_of_logs_count_where_all_claim_one_rank(job, tmp_path):
    for log in (job / "logs").iterdir():
        claimed = re.sub(rb'"rank": \d', b'"rank": 0', log.read_bytes())
        (tmp_path / log.name).write_bytes(claimed)
    rec = inspector.load(tmp_path)
    assert {call.rank for call in rec.calls} == {0, 1, 2} and len(rec.notes) == 1
