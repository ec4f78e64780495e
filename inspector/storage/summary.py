"""A journal without its graphs, as JSON values: what `inspector show --json` prints."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from inspector.analysis.findings import findings
from inspector.analysis.profiles import profiles
from inspector.model import Cause, Journal, Outcome


def summary(journal: Journal) -> dict[str, Any]:
    outcomes: Counter[Outcome] = Counter()
    for run in journal.calls.runs:
        outcomes[run.call.outcome] += run.count
    return {
        "origin": journal.origin,
        "environment": journal.environment,
        "totals": {
            "calls": len(journal.calls),
            "outcomes": {outcome: outcomes[outcome] for outcome in Outcome},
            "compilations": len(journal.compilations),
            "breaks": len(journal.breaks),
            "compile_seconds": sum(each.seconds for each in journal.compilations),
        },
        "findings": [asdict(each) | {"is_untried": each.is_untried} for each in findings(journal)],
        "calls": [
            {
                "function": run.call.function,
                "rank": run.call.rank,
                "outcome": run.call.outcome,
                "count": run.count,
                "seconds": run.seconds,
                "causes": [_cause(cause) for cause in run.call.causes],
                "compilations": [each.id for each in run.call.compilations],
                "error": run.call.error,
            }
            for run in journal.calls.runs
        ],
        "compilations": [
            {
                "id": each.id,
                "function": each.function,
                "rank": each.rank,
                "seconds": each.seconds,
                "location": asdict(each.location) if each.location else None,
                "previous": each.previous,
                "causes": [_cause(cause) for cause in each.causes],
                "error": each.error,
            }
            for each in journal.compilations
        ],
        "breaks": [asdict(site) for site in journal.breaks],
        "profiles": [asdict(each) | {"is_tie": each.is_tie} for each in profiles(journal)],
        "notes": journal.notes,
    }


def _cause(cause: Cause) -> dict[str, Any]:
    typed = ("path", "old", "new", "part", "use")
    words = {name: value for name, value in asdict(cause).items() if name not in typed}
    return {**words, "detail": cause.detail, "text": str(cause)}
