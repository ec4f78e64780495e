"""Has torch.compile build real Triton kernels for sm_90 on a machine with no GPU.

This is a simulation. Dynamo, inductor, its caches, its autotuner, Triton and ptxas are the real
ones. The tensors are on the CPU, the device is described by hand, and the CUDA driver is a stand-in
that launches nothing, so results are garbage and times are made up. It reads registers and spills
from the real binary with cuobjdump, where the driver would report them.
"""

import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._inductor.codegen.multi_kernel import MultiKernelCall
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

DEVICE = DeviceProperties("cuda", 0, 132, 90, 9, 65_536, 2048, 1024, 32)
SHARED_BYTES = 232_448


class Driver:
    """Stands in for Triton's CUDA driver and for torch's static launcher."""

    def __init__(self):
        self.utils = self
        #: The name, registers, spills and shared bytes of each binary that was loaded.
        self.loaded = []
        #: The same for each launch, which tests compare with what a recording says.
        self.launched = []

    def get_current_device(self):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", DEVICE.cc, DEVICE.warp_size)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES}

    def load_binary(self, name, binary, shared, device):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary)
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        self.loaded.append((name, registers, stack // 4, shared))
        return len(self.loaded), len(self.loaded), registers, stack // 4, 1024

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, function, *_: self._launch_kernel(function)

    def _load_kernel(self, path, name, shared, device):
        loaded = self.load_binary(name, Path(path).read_bytes(), shared, device)[:4]
        return loaded if hasattr(self.real_static, "_unload_kernel") else loaded[1:]

    def _launch_kernel(self, function, *_, **__):
        self.launched.append(self.loaded[function - 1])

    def _unload_kernel(self, module):
        pass

    unload_module = _unload_kernel
    real_static = torch._C._StaticCudaLauncher


def made_up_time(autotuner, launcher, *args, **kwargs):
    """Two warps and large blocks win, so that the winner is seldom the first candidate."""
    config = launcher.config
    return 1 + abs(config.num_warps - 2) + 1 / min(config.kwargs.get("XBLOCK", 1), 256)


@contextmanager
def simulated_cuda(**options):
    driver = Driver()
    # It stays, since Triton unloads each binary when that is collected.
    triton.runtime.driver.set_active(driver)
    runtime = "torch._inductor.runtime."
    results = {
        runtime + "triton_helpers.set_driver_to_gpu": None,
        runtime + "triton_helpers.set_driver_to_cpu": None,
        "torch.utils._triton.triton_hash_with_backend": "0",
        "torch._inductor.scheduler.has_triton": True,
        "torch._dynamo.device_interface.DeviceGuard": nullcontext(),
        "torch._dynamo.device_interface.CpuInterface.raise_if_triton_unavailable": None,
    }
    options = {"cpu_backend": "triton", "compile_threads": 1} | options
    with ExitStack() as stack:
        for target, result in results.items():
            stack.enter_context(mock.patch(target, return_value=result, create=True))
        replaced = [
            (DeviceProperties, "create", lambda device: DEVICE),
            (torch._C, "_StaticCudaLauncher", driver),
            (CachingAutotuner, "bench", made_up_time),
            (CachingAutotuner, "_build_fast_launcher", lambda *_: None),
            (MultiKernelCall, "benchmark_sub_kernels", lambda *_, **__: [2.0, 1.0]),
        ]
        for holder, name, value in replaced:
            stack.enter_context(mock.patch.object(holder, name, value, create=True))
        stack.enter_context(torch._inductor.config.patch(options))
        yield SimpleNamespace(launched=driver.launched, loaded=driver.loaded)
