"""Programs whose truth is known. Each file in `cases` defines `make`, `drive` and `EXPECT`.

Outcomes were checked against torch's logs and a counting backend. Causes, kinds and fixes are
model-labelled.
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
    compiled = torch.compile(case.make(), backend="eager")
    with inspector.record() as rec:
        case.drive(compiled)

    assert [call.outcome for call in rec.calls] == expect["outcomes"]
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
    assert [site.kind for site in rec.breaks] == expect.get("breaks", [])
    if "finding" in expect:
        assert any(expect["finding"] in finding.message for finding in rec.findings)
    if expect["fix"]:
        assert any(finding.fix for finding in rec.findings)
    assert rec.notes == []
