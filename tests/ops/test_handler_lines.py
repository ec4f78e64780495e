"""An operation that a `__torch_function__` handler passes on is at the line that asked for it."""

from contextlib import nullcontext

import pytest
import torch

import inspector
from inspector.profiling import measuring


class Passing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


class Forwarding(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, op, types, args=(), kwargs=None):
        return self.run(op, args, kwargs or {})

    def run(self, op, args, kwargs):
        return op(*args, **kwargs)


class Clamping(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.sin:
            result.clamp_(0, 1)
        return result


def step(x):
    x.mul_(2)
    y = torch.sin(x)
    y.add_(1)
    return y


def written(kind, mode):
    with inspector.record() as rec, mode():
        torch.compile(step, backend="eager")(torch.ones(3).as_subclass(kind))
    return [each.location.code for each in rec.mutations]


@pytest.mark.parametrize(
    ("kind", "mode"), [(Passing, nullcontext), (torch.Tensor, Forwarding), (Passing, Forwarding)]
)
def test_a_write_is_at_the_line_that_asked_for_it(kind, mode):
    assert written(kind, mode) == ["x.mul_(2)", "y.add_(1)"]


def test_a_handlers_own_write_stays_at_its_line():
    assert written(torch.Tensor, Clamping) == ["x.mul_(2)", "result.clamp_(0, 1)", "y.add_(1)"]


def test_eager_time_goes_to_the_same_lines(monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS", 0.01)
    compiled = torch.compile(step, backend="eager")
    (profile,) = inspector.profile(compiled, torch.ones(3).as_subclass(Passing)).profiles
    lines = {each.location.code for each in profile.lines if each.location}
    assert "y = torch.sin(x)" in lines and not any("super()" in each for each in lines)
