"""One recording that reaches every hook on dynamo."""

import torch

import inspector


class Quiet(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def record_every_hook():
    """A compile, a hit, a break, a mutation, a mode and two recompiles."""

    def fn(x):
        y = x.clone().add_(1)
        print(end="")
        return y * 2 if x.shape[0] > 5 else y * 3

    compiled = torch.compile(fn, backend="aot_eager")
    with inspector.record() as rec:
        sums = [compiled(torch.ones(size)).sum().item() for size in (4, 4, 6)]
        x = torch.ones(4)
        with Quiet():
            sums.append(compiled(x).sum().item())
    assert sums == [24, 24, 24, 24]
    return rec
