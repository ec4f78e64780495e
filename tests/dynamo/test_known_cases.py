"""Programs whose truth is known.

Each file in `cases` defines `EXPECT`, and either `make` and `drive` or else `run`. It may define
`right`, which must hold of the recording. Outcomes were checked against torch's logs and a
counting backend. Causes, kinds and fixes are model-labelled.
"""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch

import inspector

CASES = sorted((Path(__file__).parent / "cases").glob("*.py"))
OPAQUE = re.compile(r"\b[LG]\[|___|\b_modules\b|\bargs\[\d")


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, monkeypatch):
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    case = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, case)
    spec.loader.exec_module(case)
    expect = case.EXPECT
    if not torch.__version__.startswith(expect.get("torch", "")):
        pytest.skip(f"it holds for torch {expect['torch']}")
    compiled = None if hasattr(case, "run") else torch.compile(case.make(), backend="eager")
    with inspector.record() as rec:
        case.run() if compiled is None else case.drive(compiled)

    assert expect["outcomes"] in (None, [call.outcome for call in rec.calls])
    recompiles = [call for call in rec.calls if call.outcome == "recompile"]
    for call in recompiles:
        assert call.causes
        assert not any(OPAQUE.search(str(cause)) for cause in call.causes)
        assert all(cause.before != cause.after for cause in call.causes)
    if "causes" in expect:
        found = recompiles[0].causes
        assert len(found) == len(expect["causes"])
        for kind, word in expect["causes"]:
            assert any(cause.kind == kind and word in str(cause) for cause in found)
    assert expect.get("breaks", []) in (None, [site.kind for site in rec.breaks])
    if isinstance(words := expect.get("finding", []), str) and compiled is not None:
        assert any(words in finding.message for finding in rec.findings)
    elif words:
        words = [words] if isinstance(words, str) else words
        assert any(all(word in str(finding) for word in words) for finding in rec.findings)
    said = [*rec.findings, *(cause for call in rec.calls for cause in call.causes)]
    assert not [word for word in expect.get("never", []) for each in said if word in str(each)]
    if expect["fix"]:
        assert any(finding.fix for finding in rec.findings)
    assert not hasattr(case, "right") or case.right(rec), case.right.__doc__
    assert rec.notes == []
