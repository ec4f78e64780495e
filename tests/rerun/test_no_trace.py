"""`check` and `profile` run a call many times, and leave no trace of it."""

import collections
import io
import itertools
import logging
import os
import socket
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import inspector
from inspector.profiling import measuring
from inspector.rerun import sandbox

X = torch.ones(3)
HISTORY, STEPS, COUNTS = [], 0, np.zeros(2)
TOOLS = pytest.mark.parametrize("tool", [inspector.check, inspector.profile])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS", 0.01)


def compile_(fn):
    return torch.compile(fn, backend="eager")


class Meter:
    made = 0

    def __init__(self):
        self.totals, self.recent = collections.Counter(), collections.deque(maxlen=2)
        self.text, self.rng = io.StringIO(), np.random.default_rng(0)

    @torch.compiler.disable
    def add(self):
        Meter.made += 1
        self.totals["calls"] += 1
        self.recent.append(self.rng.random())
        self.text.write("called")
        COUNTS[0] += 1


@TOOLS
@pytest.mark.parametrize("largest_copied", [0, 1000])
def test_python_state_is_put_back(tool, largest_copied, monkeypatch):
    monkeypatch.setattr(sandbox, "_LARGE_ARRAY_BYTES", largest_copied)
    meter, calls = Meter(), 0

    def step(x):
        global STEPS
        nonlocal calls
        HISTORY.append(x.sum())
        STEPS, calls = STEPS + 1, calls + 1
        meter.add()
        return x * len(HISTORY) * calls

    assert getattr(tool(compile_(step), X), "ok", True)
    assert (HISTORY, STEPS, calls, Meter.made, COUNTS.tolist()) == ([], 0, 0, 0, [0, 0])
    assert not (meter.totals or meter.recent or meter.text.getvalue())
    assert meter.rng.random() == np.random.default_rng(0).random() and COUNTS.flags.writeable


@pytest.mark.parametrize("tool", [inspector.check, partial(inspector.profile, backward=True)])
def test_what_hooks_do_is_put_back(tool):
    model, outputs, norms = nn.Sequential(nn.Linear(3, 1)), [], []
    model[0].register_forward_hook(lambda module, args, output: outputs.append(output))
    model[0].weight.register_hook(lambda gradient: norms.append(gradient.norm()))
    tool(compile_(model), X)
    assert (outputs, norms) == ([], [])


@TOOLS
def test_nothing_is_printed_logged_or_written_to_an_open_file(tool, tmp_path, capsys, caplog):
    with open(tmp_path / "log", "w") as log:

        def step(x):
            x = x + 1
            print("step")
            logging.getLogger("mine").warning("step")
            log.write("step\n")
            return x

        log.write("before\n")
        tool(compile_(step), X)
        log.write("after\n")
    assert (tmp_path / "log").read_text() == "before\nafter\n"
    assert "step" not in capsys.readouterr().out + caplog.text


def test_a_call_that_writes_files_is_checked_without_them_and_not_profiled(tmp_path):
    (tmp_path / "metrics").write_text("before")

    def step(x):
        x = x + 1
        with open(tmp_path / "metrics", "a") as file:
            file.write("step")
        (tmp_path / "latest").write_text("step")
        torch.save(x, tmp_path / "model.pt")
        return x

    assert inspector.check(compile_(lambda x: step(x * 2)), X).ok
    with pytest.raises(inspector.InspectorError, match=r"writes the file \S*latest"):
        inspector.profile(step, X)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"metrics": "before"}


@TOOLS
def test_a_call_that_takes_from_an_iterator_is_refused_before_it_does(tool):
    batches, unused = (X * n for n in itertools.count(1)), iter([1])
    with pytest.raises(inspector.InspectorError, match="takes from the iterator `batches`"):
        tool(compile_(lambda x: x + next(batches)), X)
    assert next(batches)[0] == 1
    tool(compile_(lambda x: x + (unused is None)), X)


SHARDED = """
import copy, sys, torch, inspector
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from inspector.profiling import measuring

measuring._SECONDS = 0.05
rank, size = map(int, sys.argv[1:])
distributed.init_process_group("gloo", f"file://{sys.path[0]}/store", rank=rank, world_size=size)
mesh = init_device_mesh("cpu", (size,))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.is_wrong = False

    def forward(self, x):
        if self.is_wrong and torch.compiler.is_compiling():
            x = x + (x - x.detach())
        return self.second(self.first(x * 1).relu()) * 2

def trained(wrap, between):
    torch.manual_seed(0)
    net = wrap(Net())
    optimizer, x = torch.optim.SGD(net.parameters(), lr=0.1), torch.randn(2, 4) + rank
    compiled = torch.compile(net, backend="aot_eager")
    for _ in range(2):
        between(compiled, x)
        compiled(x).sum().backward()
        between(compiled, x)
        compiled(x).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    with torch.no_grad():
        compiled(x)
    return net, [getattr(t, "to_local", t.detach)().tolist() for t in net.state_dict().values()]

def sharded(net):
    fully_shard(net.first, mesh=mesh)
    return fully_shard(net, mesh=mesh)

uses = [
    lambda fn, x: inspector.profile(fn, x, backward=True),
    lambda fn, x: inspector.profile(fn, x),
    torch.no_grad()(inspector.check),
    inspector.check,
]

def use(fn, x):
    result = pending.pop()(fn, x)
    assert getattr(result, "ok", True), result
    assert "Gradients" not in str(result.notes), result.notes

for wrap in (nn.parallel.DistributedDataParallel, sharded):
    pending = list(uses)
    net, weights = trained(wrap, use)
    assert weights == trained(wrap, lambda fn, x: None)[1]

net.is_wrong = rank == 0
x = torch.ones(2, 4, requires_grad=True)
result = inspector.check(torch.compile(net, backend="eager"), x)
assert not result.ok and ("another rank" if rank else "gradient of `x`") in result.message, result

rows = distribute_tensor(torch.arange(16.0).view(4, 4), mesh, [Shard(0)]).requires_grad_()
total = distribute_tensor(torch.zeros(4, 4), mesh, [Shard(0)])

def step(t):
    total.add_(1)
    return t.sin(), t.sum(0)

result = inspector.check(torch.compile(step, backend="aot_eager"), rows)
assert result.ok and not result.notes, result
inspector.profile(torch.compile(step, backend="aot_eager"), rows, backward=True)
assert not total.to_local().any() and rows.grad is None
wrong = torch.compile(lambda t: t * (2 + torch.compiler.is_compiling()), backend="eager")
assert not inspector.check(wrong, rows).ok
"""


@pytest.mark.slow
@pytest.mark.portable
def test_ranks_train_on_as_if_nothing_had_been_tried(tmp_path):
    (tmp_path / "job.py").write_text(SHARDED)
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stderr": subprocess.PIPE}
    command = [sys.executable, tmp_path / "job.py"]
    ranks = [subprocess.Popen([*command, rank, "2"], text=True, **options) for rank in "01"]
    try:
        errors = [each.communicate(timeout=240)[1] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0], "".join(errors)


def test_a_hook_that_the_call_puts_on_a_weight_is_taken_off():
    layer = torch.nn.Linear(2, 1)

    def hooked(x):
        layer.weight.register_hook(lambda gradient: gradient * 2)
        return layer(x)

    inspector.check(torch.compile(hooked, backend="eager"), torch.ones(2))
    layer(torch.ones(2)).backward()
    assert layer.weight.grad.tolist() == [[1, 1]]


@pytest.mark.slow
def test_a_check_before_ddp_rebuilds_its_buckets_leaves_training_alone(monkeypatch):
    def trained(is_checked):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        model = torch.nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = torch.compile(lambda x: model(x).square().sum().backward(), backend="eager")
        for number in range(3):
            x = torch.full((2, 4), (number + 1) / 4)
            if is_checked and number == 1:
                assert inspector.check(step, x).ok
            step(x)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return [each.detach() for each in model.parameters()]

    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    job = torch.distributed
    job.init_process_group("gloo", store=job.HashStore(), rank=0, world_size=1)
    try:
        assert all(map(torch.equal, trained(False), trained(True)))
    finally:
        job.destroy_process_group()
