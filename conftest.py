"""Skips the tests that need what this machine lacks, and ends the run by saying how to get it."""

import os
import shutil
from collections import Counter
from functools import cache
from importlib.util import find_spec

import pytest

HOW_TO_GET = {
    "cuda": "a CUDA device: run `pytest -m cuda` on a GPU machine, with torch's CUDA build",
    "pymc": "PyMC, which takes this PyTensor only from Python 3.12 on: "
    "run `PYTHON=python3.12 INSPECTOR_VENV=.venv312 ./run test`",
    "chromium": "Chromium: install your system's package, or run `playwright install chromium`",
    "dot": "`dot`: install your system's package `graphviz`",
    "git": "`git`: install your system's package",
}


@cache
def has(requirement):
    if requirement == "pymc":
        return find_spec("pymc") is not None
    import torch

    return torch.cuda.is_available()


# First, so that `-m pymc` sees the tutorial's mark.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name == "09_pymc.ipynb":
            item.add_marker("pymc")
        for requirement in ("cuda", "pymc"):
            if item.get_closest_marker(requirement) and not has(requirement):
                item.add_marker(pytest.mark.skip(reason=f"needs {HOW_TO_GET[requirement]}"))


@pytest.fixture(scope="session")
def need():
    """Finds a program. Its absence skips the test, or fails it where all tools are promised."""

    def find(name, *alternatives):
        path = next(filter(None, map(shutil.which, (name, *alternatives))), None)
        if path is None:
            give_up = pytest.fail if os.environ.get("INSPECTOR_REQUIRE_TOOLS") else pytest.skip
            give_up(f"needs {HOW_TO_GET[name]}")
        return path

    return find


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section("left out")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4} skipped: {reason}")
