"""The examples in the docs run, and the links lead somewhere."""

import re
import subprocess
import sys

import pytest
from refresh_docs import PAGES, ROOT, find_examples, run_examples

#: Lines of released examples that show a wrong result, which has since been corrected.
CORRECTED = {"print(result.stage, result.node.op)  # funcified TrueDiv": "assert result.ok  #"}

pytestmark = pytest.mark.portable


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_examples(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    """Runs the Python blocks. The commands start new processes, and are left to `refresh_docs`."""
    monkeypatch.chdir(tmp_path)
    examples = [found for found in find_examples(page.read_text()) if found.language == "python"]
    for example, output in zip(examples, run_examples(examples), strict=True):
        compile(example.code, page.name, "exec")
        assert output or not example.output_span, example.code


@pytest.mark.slow
def test_the_readmes_cell_shows_what_its_picture_says(shell):
    (cell,) = re.findall(r"```ipython\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    for source in ("import inspector", cell):
        shell.run_cell(source, store_history=True).raise_error()
    rec = shell.user_ns["inspector"].last()
    (recompile,) = [call for call in rec.calls if call.outcome == "recompile"]
    (cause,) = recompile.causes
    assert str(cause) in PAGES[0].read_text()
    related = recompile.compilations[0].related("aten", "tanh")
    assert related["dynamo"][0].location.code == "h = torch.tanh(h)"
    assert "tanh" in related["kernels"][0].op


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", sorted((ROOT / "tests" / "released").iterdir()), ids=lambda p: p.stem
)
def test_the_examples_of_each_release_run_unchanged(script, tmp_path):
    """Each file holds the examples of one page at a released commit. Never edit those files."""
    source = script.read_text(encoding="utf-8")
    for wrong, right in CORRECTED.items():
        source = source.replace(wrong, right)
    (tmp_path / "examples.py").write_text(source, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "examples.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
