"""Searches over a few settings whose speed the tests decide, on a simulated clock."""

import math
import signal
import sys
import time

import pytest
import torch

import inspector.tuning.entry
import inspector.tuning.program  # noqa: F401  Their clocks can be replaced only once they are loaded.
from inspector.compat.torch import configs
from inspector.tuning.settings import Eager, Edits, Promise, Setting


@pytest.fixture
def only(monkeypatch):
    """Limits the search to eager, the fixes and the given settings, and shortens its rounds."""
    monkeypatch.setattr("inspector.tuning.search._ROUND_SECONDS", 0)
    monkeypatch.setattr("inspector.tuning.search._FINAL_SECONDS", 0)
    monkeypatch.setattr("inspector.rerun.timing._BATCH_SECONDS", 1e-3)

    def keep(*kinds):
        known = {(each.key, each.value): each for each in (Edits, Eager, *kinds)}
        monkeypatch.setattr(Setting, "known", known)

    keep()
    with configs.restored():
        yield keep


@pytest.fixture
def add(only):
    """Adds a setting that compiles with a backend."""

    def setting(name, backend, **more):
        if callable(backend):
            backend.__name__ = name

        def change(cls, recipe):
            recipe.keywords = {"backend": backend}

        members = {"key": name, "words": name, "change": classmethod(change)}
        members["promise"] = classmethod(lambda cls, facts: Promise.SOME)
        members["excludes"] = tuple(key for key, _ in Setting.known if key != "edits")
        return type(name, (Setting,), members | more)

    return setting


class Clock:
    """Moves by a millisecond when it is read, and by what the tests let pass."""

    now = 0.0

    def read(self):
        self.now += 1e-3
        return self.now

    def let_pass(self, seconds):
        """A wait without end jumps to the time limit, whose alarm then ends it."""
        if seconds < math.inf:
            self.now += seconds
            return
        left, interval = signal.getitimer(signal.ITIMER_REAL)
        assert left, "nothing would stop this wait"
        self.now += left
        signal.setitimer(signal.ITIMER_REAL, 1e-3, interval)
        time.sleep(left)


clock = Clock()


@torch.library.custom_op("tuning_tests::nap", mutates_args=())
def nap(x: torch.Tensor) -> torch.Tensor:
    clock.let_pass(0.01)
    return x.clone()


nap.register_fake(torch.empty_like)
nap.register_autograd(lambda context, gradient: gradient)


@pytest.fixture
def napping(monkeypatch):
    """Gives a backend whose graphs take so long, in the place of `tuning_tests::nap`."""
    clock.now = time.perf_counter()  # A `Goal` notes its start on the real clock.
    for name, module in list(sys.modules.items()):
        is_search = name.startswith(("inspector.rerun.", "inspector.tuning."))
        if is_search and hasattr(module, "perf_counter"):
            monkeypatch.setattr(module, "perf_counter", clock.read)

    def backend_for(seconds, compiling=0, after=lambda result: result):
        def backend(module, inputs):
            clock.let_pass(compiling)
            for node in module.graph.nodes:
                if "nap" in str(node.target):
                    node.target = torch.clone
            module.recompile()

            def run(*args):
                clock.let_pass(seconds)
                return [after(each) for each in module(*args)]

            return run

        return backend

    return backend_for
