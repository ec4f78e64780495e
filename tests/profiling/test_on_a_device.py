"""Waiting, events and capture, on a simulated accelerator. Its seconds dwarf the real ones."""

import inspect
from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from simulated_accelerator import Accelerator, work
from torch.overrides import TorchFunctionMode

import inspector
from inspector.profiling import eager, machine
from inspector.pytensor.trials import of_function
from inspector.rerun.timing import Timer, as_trial

X = torch.ones(4)


@pytest.fixture
def accelerator(monkeypatch):
    return Accelerator(monkeypatch)


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_the_timer_waits_for_the_device_that_works_and_starts_no_other(monkeypatch, kind):
    accelerator = Accelerator(monkeypatch, kind)
    seconds = Timer(kind).batch(as_trial(lambda: accelerator.launch(1000)), calls=3)
    assert seconds == pytest.approx(1000, rel=0.01) and accelerator.started == {1}


def test_a_profile_has_the_kernels_of_the_second_device_and_the_time_between_graphs(accelerator):
    uncompiled = torch.compiler.disable(lambda x: work(x, 1000.0))

    def step(x):
        first = work(x, 2000.0)
        return work(uncompiled(first), 3000.0)

    compiled = torch.compile(step)
    with accelerator.running_graphs(), inspector.record(profile=True) as rec:
        for _ in range(12):
            compiled(X)
    (profile,) = rec.profiles
    assert [each.seconds for each in profile.kernels] == pytest.approx([3000, 2000], rel=0.01)
    between = next(each for each in profile.outside if each.kind == "between")
    assert (between.seconds, profile.seconds) == pytest.approx((1000, 6000), rel=0.01)


def test_the_eager_lines_of_a_pytensor_function_are_timed_on_its_device(accelerator, monkeypatch):
    x = pt.vector("x")
    slow = pt.exp(x)
    line = inspect.currentframe().f_lineno - 1
    mode = inspector.mode(backend="eager")
    fn = pytensor.function([x], pt.cumsum(slow), mode=mode)
    fn(np.ones(4))
    # The function is built for the CPU, where the tensors stay.
    linker = fn.maker.linker
    monkeypatch.setattr(linker, "options", replace(linker.options, device=torch.device("cuda:1")))

    class Queued(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            accelerator.launch(1000 * (func is torch.exp))
            return func(*args, **kwargs or {})

    trials = of_function(fn, [np.ones(4)], {}, [])
    with Queued():
        lines = eager.measure(trials, runs=1).lines
    slowest = max(lines, key=lines.get)
    assert slowest[0].line == line and lines[slowest] == pytest.approx(1000, rel=0.01)


def test_profiling_leaves_the_users_own_capture_alone(accelerator):
    compiled = torch.compile(lambda x: work(x, 1000.0))
    with accelerator.running_graphs(), inspector.record(profile=True) as rec:
        for _ in range(4):
            compiled(X)
        with accelerator.capture():
            for _ in range(12):
                compiled(X)
    assert not accelerator.is_capture_spoilt and not rec.notes
    assert rec.profiles[0].kernels[0].seconds == pytest.approx(1000, rel=0.01)


@pytest.mark.cuda
def test_profiling_leaves_a_real_capture_alone():
    compiled, x = torch.compile(lambda x: x * 2), torch.ones(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with inspector.record(profile=True):
        compiled(x)
        with torch.cuda.graph(graph):
            results = [compiled(x) for _ in range(4)]
    x.fill_(3)
    graph.replay()
    assert [each.sum().item() for each in results] == [24] * 4


def test_the_copy_that_measures_memory_is_larger_than_the_cache(accelerator):
    assert machine.copied_bytes("cuda:1")[-1] >= 4 * 96 * 2**20


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_any_accelerator_is_named_by_its_index_and_an_absent_one_is_refused(monkeypatch, kind):
    Accelerator(monkeypatch, kind)
    assert inspector.mode(device=kind).linker.options.device == torch.device(kind, 0)
    assert inspector.mode(device=f"{kind}:1").linker.options.device == torch.device(kind, 1)
    with pytest.raises(inspector.InspectorError, match=f"present are: cpu, {kind}:0, {kind}:1, me"):
        inspector.mode(device=f"{kind}:2")
