"""Two imitated devices, whose work is queued and ends later. Tensors stay on the CPU.

It is no GPU: it does only what the sources named below say that one does.
"""

import time
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import torch

from inspector import devices
from inspector.compat.torch import profiling
from inspector.model import Call
from inspector.profiling import machine, measuring
from inspector.rerun import timing

_running = []


@torch.library.custom_op("simulated::work", mutates_args=())
def work(x: torch.Tensor, seconds: float) -> torch.Tensor:
    """A kernel that takes this long on the simulation's `home` device."""
    _running[-1].launch(seconds)
    return x + 1


work.register_fake(lambda x, seconds: torch.empty_like(x))


@dataclass
class Stream:
    index: int
    #: When the work that is queued will have ended.
    free_at: float = 0.0
    capturing: bool = False

    def is_capturing(self):
        return self.capturing


class Accelerator:
    def __init__(self, monkeypatch, kind="cuda", home=1):
        """Device 0 is the current one, and the program's tensors are on `home`."""
        self.kind, self.home, self.streams = kind, home, [Stream(0), Stream(1)]
        #: The devices that were waited for, and the seconds that waiting has skipped.
        self.started, self._waited = set(), 0.0
        self.is_capture_spoilt = False
        own = {
            "current_accelerator": lambda check_available=False: torch.device(kind),
            "device_count": lambda: 2,
            "current_device_index": lambda: 0,
            "current_stream": self.stream,
            "synchronize": self.synchronize,
            # c10/cuda/CUDACachingAllocator.cpp keeps its statistics for each device.
            "memory_reserved": lambda index=None: 2**21 * (self.stream(index).index == home),
        }
        module = SimpleNamespace(
            is_available=lambda: False,
            get_device_properties=lambda _: SimpleNamespace(L2_cache_size=96 * 2**20),
        )
        # Only our one home for devices sees it, so the compiler goes on working on the CPU.
        seen = ModuleType("torch")
        seen.__getattr__ = lambda name: getattr(torch, name)
        seen.accelerator, seen.get_device_module = SimpleNamespace(**own), lambda _: module
        seen.Event = lambda *_, **__: Event(self)
        monkeypatch.setattr(devices, "torch", seen)
        for timed in (timing, measuring):
            monkeypatch.setattr(timed, "perf_counter", self.now)
        self._monkeypatch = monkeypatch

    @contextmanager
    def running_graphs(self):
        """Inductor's graphs say that they are on `home`, as `CompiledFxGraph` does of a GPU's."""
        wrapper_of = profiling.wrapper_of

        def placed(graph):
            facts = vars(graph) | {"device_types": {self.kind}, "device_idxs": {self.home}}
            return wrapper_of(SimpleNamespace(**facts))

        with self._monkeypatch.context() as patch:
            patch.setattr(profiling, "wrapper_of", placed)
            patch.setattr(machine, "limits", lambda device: None)
            patch.setattr(Call, "is_launch_time", True)
            _running.append(self)
            try:
                yield
            finally:
                _running.pop()

    def now(self):
        return time.perf_counter() + self._waited

    def stream(self, device=None):
        """torch/accelerator/_utils.py: with no index, it is the current device."""
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.streams[index or 0]

    def launch(self, seconds):
        """CUDA's programming guide, "Stream Capture": captured work is noted, and does not run."""
        stream = self.streams[self.home]
        if not stream.capturing:
            stream.free_at = max(stream.free_at, self.now()) + seconds

    def wait_until(self, moment):
        self._waited += max(moment - self.now(), 0.0)

    def synchronize(self, device=None):
        """torch/accelerator/__init__.py: it waits for one device alone."""
        self.started.add(self.stream(device).index)
        self.wait_until(self.stream(device).free_at)

    @contextmanager
    def capture(self):
        stream = self.streams[self.home]
        try:
            stream.capturing = True
            yield
        finally:
            stream.capturing = False


class Event:
    def __init__(self, accelerator):
        self._accelerator = accelerator

    def record(self, stream=None):
        """torch/csrc/Event.cpp: with no stream, it takes that of the current device."""
        stream = stream or self._accelerator.stream()
        self._is_captured = stream.capturing
        self.moment = max(stream.free_at, self._accelerator.now())

    def synchronize(self):
        """The guide's "Prohibited and Unhandled Operations": this invalidates the capture."""
        if self._is_captured:
            self._accelerator.is_capture_spoilt = True
            raise RuntimeError("operation not permitted on an event last recorded in a capture")
        self._accelerator.wait_until(self.moment)

    def elapsed_time(self, end):
        """c10/cuda/CUDAEvent.h: in milliseconds, and only once both have happened."""
        if max(self.moment, end.moment) > self._accelerator.now() + 1e-6:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end.moment - self.moment) * 1e3
