"""What a GPU brings, as far as a machine without one can show it."""

import logging
from types import SimpleNamespace

import pytest
import torch
from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

import inspector
from inspector.model import Call, Compilation
from inspector.rerun import random_state


def skips(rec):
    return [each for each in rec.findings if each.kind == "cudagraph_skip"]


@pytest.mark.slow
@pytest.mark.parametrize("run", ["cold", "warm"])
def test_reduce_overhead_on_the_cpu(run, tmp_path):
    def wave(x):
        return x.sin() + 3

    with inspector.record() as rec:
        compiled = torch.compile(wave, mode="reduce-overhead")
        compiled(torch.ones(2)), compiled(torch.ones(3))
    rec.save(tmp_path / run)
    (finding,) = skips(inspector.load(tmp_path / run))
    assert "`wave` runs without CUDA graphs, because all its tensors are on the CPU" in str(finding)
    assert finding.location.code == "def wave(x):"


def test_the_default_mode_skips_nothing():
    with inspector.record() as rec:
        torch.compile(lambda x: x.sin() + 3)(torch.ones(2))
    assert not skips(rec)


def test_torchs_reason_comes_with_the_users_line():
    def wave(x):
        return x.sin()

    with inspector.record() as rec:
        torch.compile(wave, backend="cudagraphs")(torch.ones(2))
    (finding,) = skips(rec)
    assert "Torch's reason: cpu device" in finding.message
    assert finding.location.code == "return x.sin()"


def test_a_skip_when_the_graph_first_runs(caplog):
    def backend(graph, inputs):
        def run(*args):
            log_cudagraph_skip_and_bump_counter(
                "skipping cudagraphs due to mutated inputs (1 instances). Found from : \n"
                '   File "train.py", line 7, in step\n    cache.add_(1)\n'
            )
            return graph(*args)

        return run

    with caplog.at_level(logging.WARNING), inspector.record() as rec:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2, device="meta"))
    (finding,) = skips(rec)
    assert "it writes into an input, at train.py line 7" in finding.message
    assert "mark_static_address" in finding.fix


@pytest.mark.parametrize(("device", "expected"), [("cpu", False), ("cpu, cuda:0", True)])
def test_a_calls_time_on_a_gpu_is_its_launch_time(device, expected):
    call = Call("f", "hit", compilations=[Compilation("0/0", "f", device=device)])
    assert call.is_launch_time == expected


@pytest.mark.parametrize("started", [True, False])
def test_an_accelerators_random_state_is_put_back(started, monkeypatch):
    generators, running = [torch.Generator().manual_seed(seed) for seed in (1, 2)], [started]
    module = SimpleNamespace(
        is_initialized=lambda: running[0],
        is_available=lambda: True,
        device_count=lambda: 2,
        default_generators=generators,
        get_rng_state=lambda index: generators[index].get_state(),
        set_rng_state=lambda state, index: generators[index].set_state(state),
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: "xpu")
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    with random_state.restored():
        running[0] = True
        drawn = torch.rand(3, generator=generators[1])
    assert torch.rand(3, generator=generators[1]).equal(drawn)


@pytest.mark.cuda
def test_triton_kernels_and_a_real_skip():
    def step(x, cache):
        cache.add_(x.sum(0))
        return x.sin() @ x

    inputs = torch.ones(8, 8, device="cuda"), torch.ones(8, device="cuda")
    with inspector.record() as rec:
        torch.compile(step, mode="reduce-overhead")(*inputs)
    nodes = rec.compilations[0].stages["kernels"].nodes
    assert {"reduction", "library"} <= {node.kernel.kind for node in nodes if node.kernel}
    assert "writes into an input" in skips(rec)[0].message
    assert rec.calls[0].is_launch_time


@pytest.mark.cuda
def test_check_leaves_the_gpus_random_state():
    x = torch.ones(4, device="cuda")
    before = torch.cuda.get_rng_state()
    assert inspector.check(lambda x: x + torch.rand_like(x), x).ok
    assert torch.cuda.get_rng_state().equal(before)
