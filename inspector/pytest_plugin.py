"""The `compile_budget` marker and the `compile_recording` fixture.

pytest loads this in every project where the package is installed, so it imports the rest of
the package only for a test that uses it.
"""

import sys
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from inspector.model import Journal
    from inspector.recording import Recording

_USAGE = "compile_budget(recompiles=None, breaks=None)"
_MOST = 10


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers", f"{_USAGE}: fail the test if it has more recompiles or graph breaks than this"
    )


@pytest.fixture
def compile_recording() -> Iterator["Recording"]:
    """A recording of the compiled calls that this test has made so far."""
    from inspector.recording import record

    with record() as recording:
        yield recording


def pytest_runtest_setup(item: "pytest.Item") -> None:
    _budget(item)


# An old-style wrapper, so that loading the plugin breaks no older pytest.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: "pytest.Item") -> Generator[None, Any, None]:
    budget = _budget(item)
    if not budget:
        yield
        return
    from inspector.recording import record

    _keep_trace_out_of_report()
    with _breaks_seen_again("breaks" in budget), record() as recording:
        outcome = yield
    if outcome.excinfo is None and (report := _overruns(recording._journal, budget)):
        outcome.force_exception(pytest.fail.Exception(report, pytrace=False))


def _keep_trace_out_of_report() -> None:
    """Pytest captures torch's trace too, whose dozens of empty records would bury the causes."""
    if "torch" in sys.modules:
        from inspector.compat.torch.private import trace_log

        logger = trace_log.get()
        logger.handlers = [h for h in logger.handlers if type(h).__module__ != "_pytest.logging"]


def _breaks_seen_again(is_needed: bool) -> AbstractContextManager[None]:
    if not is_needed or "torch._dynamo" not in sys.modules:
        return nullcontext()
    from inspector.compat.torch.caches import breaks_set_aside

    return breaks_set_aside()


def _budget(item: "pytest.Item") -> dict[str, int]:
    """Each limit comes from the closest marker that gives it: test, class, then module."""
    limits: dict[str, int | None] = {}
    for marker in item.iter_markers("compile_budget"):
        if marker.args or not marker.kwargs:
            _misused("give recompiles=, breaks= or both, by keyword")
        for name, limit in marker.kwargs.items():
            if name not in ("recompiles", "breaks"):
                _misused(f"there is no option {name!r}")
            if limit is not None and (type(limit) is not int or limit < 0):
                _misused(f"{name} must be None or an integer of at least 0, not {limit!r}")
            limits.setdefault(name, limit)
    return {name: limit for name, limit in limits.items() if limit is not None}


def _misused(problem: str) -> None:
    pytest.fail(f"{_USAGE}: {problem}", pytrace=False)


def _overruns(journal: "Journal", budget: dict[str, int]) -> str:
    from inspector.analysis.findings import findings
    from inspector.analysis.units import counted
    from inspector.text import Trimmer
    from inspector.views.report import findings_section

    spent = {
        "recompiles": ("recompile", _recompiles(journal)),
        "breaks": ("graph break", [_at(site.reason, site) for site in journal.breaks]),
    }
    over = [(limit, *spent[name]) for name, limit in budget.items() if len(spent[name][1]) > limit]
    if not over:
        return ""
    totals = [f"{counted(len(items), noun)} (budget {limit})" for limit, noun, items in over]
    lines, trimmer = [f"compile budget exceeded: {', '.join(totals)}"], Trimmer()
    for _, noun, items in over:
        numbered = (f"{noun} {number}: {item}" for number, item in enumerate(items, 1))
        lines += (f"  {trimmer.line(line)}" for line in trimmer.first(numbered, _MOST, f"{noun}s"))
    lines += findings_section("Findings", findings(journal), trimmer)
    lines += trimmer.first((f"Note: {note}" for note in journal.notes), _MOST, "notes")
    return "\n".join(lines)


def _recompiles(journal: "Journal") -> list[str]:
    """One line for each call that rebuilt a graph, even if it then raised."""
    return [
        f"{run.call.function}: " + "; ".join(_at(str(cause), cause) for cause in run.call.causes)
        for run in journal.calls.runs
        if run.call.outcome == "recompile" or (run.call.outcome == "error" and run.call.causes)
        for _ in range(run.count)
    ]


def _at(text: str, record: Any) -> str:
    where = record.location
    if where is None:
        return text
    return f"{text} ({where.file}:{where.line}{': ' if where.code else ''}{where.code})"
