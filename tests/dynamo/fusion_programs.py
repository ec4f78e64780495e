"""Programs whose kernels stay apart for one reason each, and a compile that builds no binary."""

from contextlib import ExitStack, contextmanager
from pathlib import Path
from runpy import run_path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import FxGraphCache, PyCodeCache

import inspector
from inspector.observe import hub


def matmul(x, w):
    return ((x.sin() + 1).relu() @ w).tanh()


def convolution(x, w):
    return torch.nn.functional.conv2d(x.view(1, 1, 64, 32).sin(), w[:3, :3].expand(1, 1, 3, 3))


def reduction(x, w):
    return x - x.sum(0, keepdim=True).sum()


def smaller(x, w):
    y = x.sin()
    return y, y[:10] * 2


def flipped(x, w):
    y = (x @ w).sin()
    return y, y.flip(0) + x


def gathered(x, w):
    y = (x @ w).sin()
    return y, y[w[0].long()]


def between(x, w):
    y = x.sin().exp()
    return y, y * (y @ w)


def mutation(x, w):
    y = x.flip(0) + 1
    x.add_(1)
    return y


def unrelated(x, w):
    return x.sin(), w.cos()


def concatenation(x, w):
    return torch.cat([x @ w, w.sin()]).sum(0)


def softmax(x, w):
    return x.softmax(-1)


def chain(x, w):
    y = x.sin()
    z = y.cos()
    return y, z, y + z


def mixed(x, w):
    """Each of these functions is called once, but in loops that use the same variables."""
    y = (x.sin() + 1).tanh()
    z = torch.nn.functional.pad(w.cos(), (1, 2)).log().sum(0)
    return y, z, y.t().erf().bfloat16().exp().amax(0)


class _Unbuilt:
    def __call__(self, *args, **kwargs):
        pass

    run = __call__


def record(function, *, passes=True, dynamic=None, inputs=None, **options):
    """The real scheduler and code generator run, but nothing is built, so results are garbage."""
    torch._dynamo.reset()
    with ExitStack() as stack:
        for compiler in ("cpp_pybinding", "triton"):
            stack.enter_context(mock.patch.object(AsyncCompile, compiler, return_value=_Unbuilt()))
        stack.enter_context(mock.patch.object(hub, "strict", True))
        stack.enter_context(torch._inductor.config.patch({"fx_graph_cache": False} | options))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        # No later compile may find a module without its kernels.
        stack.callback(PyCodeCache.cache_clear)
        with inspector.record(passes=passes) as rec:
            given = inputs or (torch.ones(64, 32), torch.ones(32, 32))
            result = torch.compile(function, dynamic=dynamic)(*given)
            if getattr(result, "requires_grad", False):
                result.sum().backward()
    return rec


@contextmanager
def empty_graph_cache():
    """The binaries stay warm."""
    with TemporaryDirectory() as folder, ExitStack() as stack:
        for cache in (FxGraphCache, AOTAutogradCache):
            place = f"{folder}/{cache.__name__}"
            stack.enter_context(mock.patch.object(cache, "_get_tmp_dir", lambda at=place: at))
        yield


def record_triton(function, **options):
    pytest.importorskip("triton")
    script = run_path(str(Path(__file__).parents[2] / "scripts" / "simulated_cuda.py"))
    with script["simulated_cuda"]():
        return record(function, **options)


def kernels(rec, stage="kernels"):
    return [node for node in rec.compilations[0].stages[stage].nodes if node.kernel]


def boundaries(rec, stage="kernels"):
    return [each for node in kernels(rec, stage) for each in node.kernel.unfused if each.is_first]


def statements(rec):
    """The text of each op's statements."""
    stages = rec.compilations[0].stages
    lines, found = stages["kernels"].text.split("\n"), {}
    for kernel in kernels(rec):
        for name, numbers in kernel.statements.items():
            op = stages["inductor"].node(name).op.split(".")[1]
            found.setdefault(op, []).extend(lines[number - 1].strip() for number in numbers)
    return found
