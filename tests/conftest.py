import os
import shutil
import sys

import pytest

from inspector.observe import hub

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def fresh_compilers(monkeypatch):
    """Faults in our hooks raise, and no test sees another's cache entries."""
    monkeypatch.setattr(hub, "strict", True)
    if "torch._dynamo" in sys.modules:
        dynamo = sys.modules["torch._dynamo"]
        dynamo.reset()
        # Building a stock PyTensor function turns this on for good.
        dynamo.config.capture_dynamic_output_shape_ops = False
    yield
    assert not hub.journals, "the test left a recording open"


@pytest.fixture(scope="session")
def need():
    """Finds a program. Its absence skips the test, or fails it where all tools are promised."""

    def find(*names):
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            give_up = pytest.fail if os.environ.get("INSPECTOR_REQUIRE_TOOLS") else pytest.skip
            give_up(f"{names[0]} is not on PATH")
        return path

    return find
