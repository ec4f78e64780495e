import linecache
from contextlib import nullcontext
from textwrap import dedent

import pytest
from IPython.utils.capture import capture_output

import inspector
from inspector.compat.torch import configs
from inspector.fixing import gains
from inspector.fixing.live_cell import live_cell

START = "import logging, math\nimport torch\nfrom torch import nn\ntorch.manual_seed(0)"


class Notebook:
    def __init__(self, shell):
        self.shell, self.names = shell, shell.user_ns

    def run(self, text):
        """What the cell prints. The dashboard is no part of that."""
        with capture_output() as captured:
            self.shell.run_cell(dedent(text).strip("\n"), store_history=True).raise_error()
        return captured.stdout

    def fix(self, text):
        self.printed = self.run(f"%%inspect --fix\n{dedent(text).strip()}")
        self.recording = inspector.last()
        return self.recording._journal.repair

    def patched(self):
        """The cell that was fixed, with the patch applied."""
        return self.edited.texts[self.edited.main].decode().partition("\n")[2]


@pytest.fixture
def notebook(shell, monkeypatch):
    """Whether an edit pays is a matter of time, which `test_time.py` controls."""
    notebook = Notebook(shell)

    def keeping(original, edited, *rest):
        notebook.edited = edited
        return live_cell(original, edited, *rest)

    monkeypatch.setattr(gains, "loss", lambda proof, is_cut_short: "")
    monkeypatch.setattr("inspector.rerun.replay._SECONDS", 0)
    monkeypatch.setattr("inspector.rerun.timing._PAIRS", range(1, 2))
    monkeypatch.setattr("inspector.fixing.notebook.live_cell", keeping)
    monkeypatch.setattr(inspector.Recording, "_ipython_display_", lambda self: None)
    monkeypatch.setattr("inspector.magics._progress", lambda: nullcontext(lambda text: None))
    # IPython 7 knows a cell by its name alone, and so would take other tests' cells for its own.
    for cache in (linecache.cache, getattr(linecache, "_ipython_cache", {})):
        for name in [each for each in cache if each.startswith("<ipython-input-")]:
            del cache[name]
    with configs.restored():
        notebook.run(START)
        yield notebook
