"""A journal without its graphs, as JSON values: what `inspector show --json` prints."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from inspector.analysis.findings import findings
from inspector.analysis.profiles import profiles
from inspector.analysis.remedies.base import as_json
from inspector.model import Advice, Cause, Finding, Journal, Outcome, Tuning

_OF_CHECKS = ("function", "rank", "verdict", "calls", "message", "workaround", "workaround_cost")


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
        "findings": [_finding(each) for each in findings(journal)],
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
        "job": journal.job and asdict(journal.job) | {"other_seconds": journal.job.other_seconds},
        "checks": [{name: getattr(each, name) for name in _OF_CHECKS} for each in journal.watched],
        "tunings": list(map(_tuning, journal.tunings)),
        "tuned_patch": journal.tuned_patch,
        "notes": journal.notes,
    }


def _tuning(tuning: Tuning) -> dict[str, Any]:
    ends = {"baseline": tuning.baseline, "best": tuning.best} if tuning.trials else {}
    return asdict(tuning) | {name: asdict(trial) for name, trial in ends.items()}


def _finding(finding: Finding) -> dict[str, Any]:
    rejected = [asdict(each) | {"remedy": _remedy(each.remedy)} for each in finding.rejected]
    own = {"remedy": _remedy(finding.remedy), "rejected": rejected}
    return asdict(finding) | own | {"is_untried": finding.is_untried}


def _remedy(advice: Advice | None) -> dict[str, Any] | None:
    return None if advice is None else advice.fields | {"kind": advice.kind}


def _cause(cause: Cause) -> dict[str, Any]:
    return {**as_json(cause), "detail": cause.detail, "text": str(cause)}
