"""Unfixed code has its findings on a second run too, and fixed code has none."""

import linecache
from contextlib import nullcontext

import pytest
import torch

import inspector
from inspector.dynamo import hidden_recompiles

pytestmark = pytest.mark.portable

DEFINE = "def scale(batch, by):\n    return batch.sin() * by\n"
BROKEN = "def scale(batch, by):\n    torch._dynamo.graph_break()\n    return batch.sin() * by\n"
LOOP = "def scale(batch, by):\n    return sum(batch[i] for i in range(len(batch)))\n"


def define(source=DEFINE, **options):
    """As in a kernel, a cell has the same file name each time that it runs."""
    linecache.cache["<cell>"] = len(source), None, source.splitlines(True), "<cell>"
    exec(compile(source, "<cell>", "exec"), namespace := {"torch": torch, "__name__": "cell"})
    return torch.compile(namespace["scale"], **{"backend": "eager", **options})


def findings(compiled, sizes=(4, 4, 4), factors=(2, 2, 2), mark=None):
    with inspector.record() as rec:
        for size, by in zip(sizes, factors, strict=True):
            batch = torch.ones(size, 3)
            if mark:
                mark(batch, 0)
            compiled(batch, by)
    return [each for each in rec.findings if each.kind not in ("redefined", "graph_break")]


def gist(found):
    # A graph of an earlier run may not show the ranks that a shapes spec needs.
    return sorted(
        (each.kind, each.fix.partition(" Instead of that mark")[0], each.subjects) for each in found
    )


@pytest.mark.parametrize("is_defined_again", [True, False])
@pytest.mark.parametrize(
    ("source", "calls"),
    [
        (DEFINE, {"sizes": (4, 6, 8)}),
        (DEFINE, {"sizes": (4, 4, 6)}),
        (DEFINE, {"sizes": (4, 6, 1)}),
        (DEFINE, {"factors": (2, 5, 9)}),
        (DEFINE, {"factors": (0.5, 0.25, 0.1), "sizes": (4, 6, 8)}),
        (BROKEN, {"sizes": (4, 6, 8)}),
    ],
)
def test_a_second_run_has_the_findings_of_the_first(source, calls, is_defined_again):
    compiled = define(source)
    first = findings(compiled, **calls)
    second = findings(define(source) if is_defined_again else compiled, **calls)
    assert first and gist(second) == gist(first)
    assert any("torch remembers an earlier run" in each.message for each in second)
    assert not any("On a first run" in each.message for each in first)


def test_the_finding_is_saved(tmp_path):
    findings(define(), sizes=(4, 6, 8))
    (finding,) = findings(define(), sizes=(4, 6, 8))
    inspector.last().save(tmp_path / "run")
    assert finding in inspector.load(tmp_path / "run").findings


def test_the_first_run_need_not_be_recorded():
    compiled = define()
    compiled(torch.ones(4, 3), 2), compiled(torch.ones(6, 3), 2)
    (finding,) = findings(define(), sizes=(5, 5, 7))
    assert "`scale` recompiles: dimension 0 of `batch` went from 5 to 7" in finding.message
    assert "mark_dynamic(batch, 0)" in finding.fix and finding.location.line == 2


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, {}),
        ({}, {"sizes": (4, 6, 8), "mark": torch._dynamo.mark_dynamic}),
        ({}, {"sizes": (4, 6, 8), "mark": torch._dynamo.maybe_mark_dynamic}),
        ({}, {"factors": torch.tensor([2, 5, 9])}),
        ({"dynamic": True}, {"sizes": (4, 6, 8), "factors": (2, 5, 9)}),
    ],
)
def test_code_that_was_fixed_has_no_finding(options, calls):
    assert findings(define(), sizes=(4, 6, 8), factors=(2, 5, 9))
    assert not findings(define(**options), **calls)


def test_sources_that_are_declared_dynamic_are_a_fix():
    findings(define(), sizes=(4, 6, 8))
    with torch.compiler.config.patch(dynamic_sources="L['batch']"):
        assert not findings(define(), sizes=(4, 6, 8))


def test_no_mark_is_advised_for_a_size_that_the_code_needs_as_a_constant():
    compiled = define(LOOP)
    findings(compiled, sizes=(4, 6, 6))
    (again,) = findings(compiled, sizes=(4, 6, 6))
    assert "On a first run" in again.message and "mark_dynamic" not in again.fix
    (real,) = findings(define(LOOP), sizes=(4, 6, 6))
    assert "On a first run" not in real.message


def test_no_mark_is_advised_for_a_size_that_the_backend_fixes():
    def fixing(graph, inputs):
        for each in inputs:
            if isinstance(each, torch.SymInt):
                int(each)
        return graph

    compiled = define(backend=fixing)
    findings(compiled, sizes=(4, 6, 6))
    (again,) = findings(compiled, sizes=(4, 6, 6))
    assert "On a first run" in again.message and "mark_dynamic" not in again.fix


def test_reading_stops_and_changes_no_compile(monkeypatch):
    monkeypatch.setattr(hidden_recompiles, "MOST_CALLS", 2)
    findings(define(), sizes=(4, 6, 8))
    assert not findings(define(), sizes=(4, 4, 6))
    graphs = []
    for observer in (nullcontext, inspector.record):
        before, compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"], define()
        with observer():
            compiled(torch.ones(4, 3), 2), compiled(torch.ones(6, 3), 2)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"] - before)
    assert graphs == [1, 1]
