"""Records programs whose Triton kernels are built for sm_90, on a machine with no GPU.

    python scripts/make_triton_fixture.py [--to FILE] [CASE ...]

It needs a CUDA build of torch. simulated_cuda.py says what is real and what is not. For each case
the file holds the recording, and the binaries that the stand-in driver loaded and launched.
"""

import argparse
import gzip
import json
import lzma
import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl
from simulated_cuda import Driver, simulated_cuda
from torch._inductor import async_compile, select_algorithm
from torch._inductor.kernel import mm
from torch._inductor.utils import clear_caches

import inspector
from inspector.observe import hub

FOLDER = Path(__file__).parents[1] / "tests" / "torch_trace" / "data"


def score(table, rows):
    picked = table[rows]
    wave = picked.sin()
    weights = wave.exp()
    return weights.sum(1)


def bump(x):
    return x.relu() + 1


def run(function, *shapes):
    return torch.compile(function)(*map(torch.ones, shapes))


def forget():
    """As a new process would, but for the disk."""
    torch._dynamo.reset()
    clear_caches()


def lose_tritons_files():
    shutil.rmtree(os.environ["TRITON_CACHE_DIR"], ignore_errors=True)


@contextmanager
def recorded(driver, passes=True):
    driver.launched.clear()
    with inspector.record(passes=passes) as driver.recording:
        yield
        before_closing = builds(driver.recording)
    # A dashboard that is still open must have each choice too.
    assert before_closing == builds(driver.recording)


def builds(recording):
    stages = recording.compilations[0].stages.values()
    return [node.kernel.builds for stage in stages for node in stage.nodes if node.kernel]


def training(driver):
    with recorded(driver):
        table = torch.ones(8, 16, requires_grad=True)
        torch.compile(score)(table, torch.arange(8)).sum().backward()
    # Triton's own files for one of the forward kernel's builds, for the parser's tests.
    ptx = min(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*_sum_0.ptx"))
    levels = ("ttir", "ttgir", "ptx")
    driver.files = {level: ptx.with_suffix(f".{level}").read_text() for level in levels}


def by_default(driver):
    with recorded(driver, passes=False):
        run(bump, 4096)


def unrecorded(driver):
    run(bump, 4096)


def warm(driver):
    """The bundle in inductor's cache brings Triton's files back."""
    run(bump, 4096)
    forget()
    lose_tritons_files()
    with recorded(driver):
        run(bump, 4096)


def earlier(driver):
    run(bump, 4096)
    loaded = list(driver.loaded)
    with recorded(driver):
        run(bump, 4096)
    assert driver.loaded == loaded


def files_gone(driver):
    run(bump, 4096)
    lose_tritons_files()
    with recorded(driver):
        run(bump, 4096)


def single(driver):
    with recorded(driver):
        run(bump, 4096)


def small(driver):
    """It has one candidate, which is not yet the choice if a search is to come."""
    with recorded(driver):
        run(bump, 64)


def refused(driver):
    """The device has no room for the first candidate, which so is never loaded."""
    load, refusals = Driver.load_binary, [triton.OutOfResources(2, 1, "shared memory")]

    def load_or_refuse(*arguments):
        if refusals:
            raise refusals.pop()
        return load(*arguments)

    with mock.patch.object(Driver, "load_binary", load_or_refuse):
        single(driver)


def workers(driver):
    async_compile.AsyncCompile.wait_pool_ready()
    assert async_compile.AsyncCompile.use_process_pool()
    single(driver)
    async_compile.shutdown_compile_workers()


def branch(driver):
    def choose(flag, x):
        return torch.cond(flag, bump, torch.tanh, (x,))

    with recorded(driver):
        torch.compile(choose)(torch.tensor(True), torch.ones(4096))


def multi_kernel(driver):
    with recorded(driver):
        run(lambda x: x.sum(1), (2, 256))


def twice(driver):
    def layers(x, weight):
        first = (x @ weight).relu()
        second = (first @ weight).relu()
        return second @ weight

    with recorded(driver):
        run(layers, (8, 8), (8, 8))


@triton.autotune([triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (1, 2)], key=[])
@triton.jit
def scale_kernel(
    source,
    target,
    BLOCK: tl.constexpr,
):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + offsets)
    tl.store(target + offsets, values * 2)


def users_kernel(driver):
    def double(x):
        doubled = torch.empty_like(x)
        scale_kernel[(1,)](x, doubled)
        return doubled

    with recorded(driver), mock.patch("torch.utils._triton.has_triton", return_value=True):
        run(double, 64)


def template(driver):
    def first_choice(name, choices, *args, **kwargs):
        node = choices[0].output_node()
        is_pair = ", _ = autotune_select_algorithm(" in Path(mm.__file__).read_text()
        return (node, choices[0]) if is_pair else node

    tuner = select_algorithm.AlgorithmSelectorCache
    with recorded(driver), mock.patch.object(tuner, "__call__", staticmethod(first_choice)):
        run(lambda a, b: (a @ b).relu(), (32, 32), (32, 32))


TRITONS_LAUNCHER = {"use_static_cuda_launcher": False, "use_static_triton_launcher": False}
TEMPLATES = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
CASES = {
    "training": (training, {}),
    "unrecorded": (unrecorded, {}),
    "by_default": (by_default, {}),
    "warm": (warm, {}),
    "earlier": (earlier, {}),
    "files_gone": (files_gone, {}),
    "in_memory": (files_gone, TRITONS_LAUNCHER),
    "descent": (single, {"coordinate_descent_tuning": True}),
    "descent_from_one": (small, {"coordinate_descent_tuning": True}),
    "refused": (refused, {}),
    "branch": (branch, {}),
    "multi_kernel": (multi_kernel, {"triton.multi_kernel": 1}),
    "twice": (twice, {}),
    "users_kernel": (users_kernel, {}),
    "template": (template, TEMPLATES | {"coordinate_descent_tuning": True}),
    "workers": (workers, {"compile_threads": 2, "worker_start_method": "fork"}),
}


def generate(name):
    program, options = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": f"{folder}/triton"}
        forget()
        with mock.patch.dict(os.environ, caches), simulated_cuda(**options) as driver:
            program(driver)
        case = dict(vars(driver))
        if "recording" in case:
            case["recording"].save(saved := Path(folder, "saved"))
            case["recording"] = json.loads(gzip.decompress(saved.read_bytes()))
        return case


def without_paths(text):
    """Paths would name the machine. PTX spells one out in bytes."""
    spelt = ", ".join(map(str, b"/path/kernel.py"))
    text = re.sub(r"(assertFile_\d+\[\d+\] = \{)[\d, ]+", rf"\g<1>{spelt}", text)
    return re.sub(r"(?<=[ '\"])/(?:[\w.+-]+/)+", "/path/", text)


def main():
    release = ".".join(torch.__version__.split(".")[:2])
    parser = argparse.ArgumentParser()
    parser.add_argument("--to", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments = parser.parse_args()
    hub.strict = True
    text = json.dumps({name: generate(name) for name in arguments.cases})
    text = text if arguments.to else without_paths(text)
    file = arguments.to or FOLDER / f"triton-{release}.json.xz"
    file.write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    main()
