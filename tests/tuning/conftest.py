"""Searches over a few settings whose speed the tests decide, by sleeping."""

import time

import pytest
import torch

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


@torch.library.custom_op("tuning_tests::nap", mutates_args=())
def nap(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.01)
    return x.clone()


nap.register_fake(torch.empty_like)
nap.register_autograd(lambda context, gradient: gradient)


@pytest.fixture
def napping():
    """Gives a backend whose graphs sleep for so long, in the place of `tuning_tests::nap`."""

    def backend_for(seconds, compiling=0, after=lambda result: result):
        def backend(module, inputs):
            time.sleep(compiling)
            for node in module.graph.nodes:
                if "nap" in str(node.target):
                    node.target = torch.clone
            module.recompile()

            def run(*args):
                time.sleep(seconds)
                return [after(each) for each in module(*args)]

            return run

        return backend

    return backend_for
