"""Each kind of edit, found and proven on the real compiler, and then run as a user would."""

import re
from pathlib import Path

import pytest

import inspector

pytestmark = pytest.mark.slow

TEXT = Path(__file__).with_name("programs.py.txt").read_text(encoding="utf-8")
#: Each program's title, a part of its mended code, and its source.
PROGRAMS = re.findall(r"^# (.*?) -> (.*?)\n(.*?)(?=\n\n# |\Z)", TEXT, re.M | re.S)
NUMBER = re.compile(r"-?\d+\.\d+(?:e[-+]?\d+)?")


def numbers(text):
    return [float(each) for each in NUMBER.findall(text)]


@pytest.mark.portable
@pytest.mark.parametrize(("title", "edit", "source"), PROGRAMS, ids=[each[0] for each in PROGRAMS])
def test_the_patched_cell_has_one_graph_and_prints_the_same(notebook, title, edit, source):
    repair = notebook.fix(f"torch.manual_seed(0)\n{source}")
    assert repair.patch and edit in notebook.patched(), str(notebook.recording)
    assert all(each.proof and each.patch for each in notebook.recording.findings if each.subjects)
    printed = notebook.run(f"%%inspect --fresh\n{notebook.patched()}")
    after = inspector.last()
    assert len(after.compilations) == 1 and all(each.internal for each in after.breaks)
    assert (repair.proof.graphs[1], repair.proof.breaks[1]) == (1, 0)
    assert NUMBER.sub("#", printed) == NUMBER.sub("#", notebook.printed)
    assert numbers(printed) == pytest.approx(numbers(notebook.printed), rel=1e-4, abs=1e-6)
