"""Has nbval compare what the tutorials print, and not their pictures or torch's warnings."""

from importlib.util import find_spec

import pytest


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "image/svg+xml", "stderr")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name == "09_pymc.ipynb" and not find_spec("pymc"):
            item.add_marker(pytest.mark.skip(reason="needs PyMC"))
