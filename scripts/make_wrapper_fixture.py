"""Saves the wrappers that the installed torch generates for a CUDA device, with no such device.

    python scripts/make_wrapper_fixture.py [CASE ...]

It needs a CUDA build of torch, with Triton. The tensors are fake, the device is described by
hand, and each compile is stopped once its code is written.
"""

import gzip
import json
import re
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch._inductor.scheduler
import torch.distributed._functional_collectives
import triton
import triton.language as tl
from torch._inductor import select_algorithm
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.kernel import mm
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore

from inspector.compat.torch import graphs

FOLDER = Path(__file__).parents[1] / "tests" / "torch_trace" / "data"
GPU = SimpleNamespace(
    name="NVIDIA A100",
    gcnArchName="",
    major=8,
    minor=0,
    warp_size=32,
    multi_processor_count=108,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=1 << 16,
    shared_memory_per_block=49_152,
    shared_memory_per_block_optin=166_912,
    L2_cache_size=41_943_040,
    total_memory=42_949_672_960,
)
INTERFACE = "torch._dynamo.device_interface.CudaInterface."
RESULTS = {
    "torch.cuda._lazy_init": None,
    "torch.cuda.current_device": 0,
    "torch.cuda.get_device_capability": (GPU.major, GPU.minor),
    "torch.cuda.get_device_name": GPU.name,
    "torch.cuda.get_device_properties": GPU,
    "torch._inductor.scheduler.has_triton": True,
    "torch._inductor.utils.is_big_gpu": True,
    "torch.utils._triton.triton_hash_with_backend": "0",
    INTERFACE + "Worker.get_device_properties": GPU,
    INTERFACE + "get_compute_capability": 80,
    INTERFACE + "get_device_properties": GPU,
    INTERFACE + "raise_if_triton_unavailable": None,
}


@triton.jit
def scale_kernel(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    tl.store(target + offsets, tl.load(source + offsets, inside) * 2, inside)


def user_kernel(a, b):
    doubled = torch.empty_like(a)
    torch.library.wrap_triton(scale_kernel)[(4,)](a.sin(), doubled, a.numel(), BLOCK=1024)
    return doubled + b


def attention(a, b):
    """The public function traces with dynamo, which needs a real device."""
    operator = torch.ops.higher_order.flex_attention
    query, key = (each.view(1, 1, 64, 64) for each in (a.sin(), b))
    mask = flex_attention._create_empty_block_mask(query, key).as_tuple()
    options = {"FORCE_USE_FLEX_ATTENTION": True}
    options = flex_attention._apply_kernel_options(query, key, key, False, options)
    return operator(query, key, key, lambda score, *_: score * 2, mask, 0.125, options)[0] + 1


def collective(a, b):
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(operators.all_reduce(a.sin(), "sum", "0")) + b


def through_the_host(a, b):
    return (a.sin().cpu() + 1).to(a.device) * b


def loop(a, b):
    def again(count, x):
        return count < 3

    def step(count, x):
        return count + 1, x.sin()

    count = torch.zeros((), dtype=torch.int64, device=a.device)
    return torch.ops.higher_order.while_loop(again, step, (count, a + b), ())[1] * 2


def gradient(a, b):
    """Autograd's engine needs a real device, so this is `(a @ b).tanh()`'s backward, by hand."""
    upstream = torch.ops.aten.tanh_backward(torch.ones_like(a), a)
    return upstream @ b.t(), a.t() @ upstream


TEMPLATES = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
# Otherwise each kernel is run while the code is written, which torch 2.11 cannot do without.
CPP_WRAPPER = {"cpp_wrapper": True, "triton.autotune_at_compile_time": False}
CASES = {
    "pointwise": (lambda a, b: (a * b).relu(), {}),
    "reduction": (lambda a, b: (a @ b).log_softmax(1).mean(0), {}),
    "concatenation": (lambda a, b: torch.cat([a @ b, a.sin(), b @ a]).cumsum(0), {}),
    "mutation": (lambda a, b: a.index_put_((b[0].long(),), b, accumulate=True).sort(), {}),
    "accumulate": (lambda a, b: (a.sin().index_add(0, b[0].long(), b.cos()) @ b).relu(), {}),
    "template": (lambda a, b: (a.sin().exp().sum(0) + a @ b).relu(), TEMPLATES),
    "flex_attention": (attention, {}),
    "user_kernel": (user_kernel, {}),
    "foreach": (lambda a, b: torch._foreach_mul([a, b], 3), {}),
    "combo": (lambda a, b: (a.exp(), b[:5].tanh()), {"combo_kernels": True}),
    "multi_kernel": (lambda a, b: (a.softmax(1) * b).t() @ b, {"triton.multi_kernel": 1}),
    "device_copy": (through_the_host, {}),
    "partitions": (through_the_host, {"triton.cudagraphs": True, "graph_partition": True}),
    "collective": (collective, {}),
    "cond": (lambda a, b: torch.cond(a.mean() > 0, torch.exp, torch.tanh, (b + 1,)) * 2, {}),
    "while_loop": (loop, {}),
    "backward": (gradient, {}),
    "cpp_wrapper": (lambda a, b: (a.sin() @ b).sum(1), CPP_WRAPPER),
}


class Written(BaseException):
    """Carries the texts out, past torch's handlers of `Exception`."""


def stop(graph):
    wrapper = graph.codegen()[0].value
    texts = {"kernels": wrapper, "inductor": graphs.printed(graph.module)}
    raise Written(texts | {"schedule": graphs.schedule()})


def first_choice(name, choices, *args, **kwargs):
    """Stands in for the autotuner, which would run each candidate."""
    node = choices[0].output_node()
    return (node, choices[0]) if RETURNS_CHOICE else node


RETURNS_CHOICE = ", _ = autotune_select_algorithm(" in Path(mm.__file__).read_text()


def generate(name):
    function, options = CASES[name]
    options = options | {"force_disable_caches": True, "compile_threads": 1}
    # These two passes make real tensors on the device.
    options |= {"pattern_matcher": False, "joint_graph_constant_folding": False}
    with ExitStack() as stack:
        for target, result in RESULTS.items():
            stack.enter_context(mock.patch(target, return_value=result, create=True))
        tuner = staticmethod(first_choice)
        stack.enter_context(mock.patch.object(GraphLowering, "compile_to_module", stop))
        stack.enter_context(
            mock.patch.object(select_algorithm.AlgorithmSelectorCache, "__call__", tuner)
        )
        stack.enter_context(torch._inductor.config.patch(options))
        stack.enter_context(torch.no_grad())
        with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
            inputs = [torch.empty(64, 64, device="cuda:0") for _ in "ab"]
            table = select_decomp_table() if name == "backward" else None
            graph = make_fx(function, table)(*inputs)
        try:
            if name == "backward":
                stack.enter_context(torch._guards.tracing(torch._guards.TracingContext(mode)))
                stack.enter_context(torch._inductor.virtualized.V.set_fake_mode(mode))
                compile_fx_inner(graph, inputs, is_backward=True)
            else:
                compile_fx(graph, inputs)
        except Written as written:
            return written.args[0]


def main():
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    cases = {}
    for name in sys.argv[1:] or CASES:
        try:
            cases[name] = generate(name)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc(-4)[:2500]}")
    # Paths say nothing about the code, and would name the machine.
    text = re.sub(r"(?<=[ '\"])/(?:[\w.-]+/)+", "/path/", json.dumps(cases, indent=0))
    release = ".".join(torch.__version__.split(".")[:2])
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"wrappers-{release}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    print(*cases)


if __name__ == "__main__":
    main()
