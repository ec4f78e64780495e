"""A user passes a replicated DTensor, then a sharded one of the same shape and dtype. The recompile is
caused by the placement of `activations`, which went from Replicate to Shard."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore


def make():
    def gate(activations):
        return activations.relu() * 2

    return gate


def drive(f):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    for placement in (Replicate(), Shard(0), Replicate()):
        f(DTensor.from_local(torch.ones(4, 4), mesh, [placement]))
    dist.destroy_process_group()


def right(rec):
    """The recompile is told by the name `activations` and its placement."""
    told = " ".join(map(str, rec.calls[1].causes))
    return "activations" in told and any(
        word in told.lower() for word in ("placement", "shard", "s(0)")
    )


EXPECT = {
    "outcomes": ["compile", "recompile", "hit"],
    "fix": "Redistribute activations to one placement before the call.",
}
