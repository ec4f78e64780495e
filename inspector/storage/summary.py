"""A journal without its graphs, as JSON values: the part of `--json` that describes a run."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from inspector.analysis.findings import findings, roots
from inspector.analysis.profiles import profiles
from inspector.analysis.remedies.base import as_json
from inspector.model import Advice, Attempt, Break, Cause, Finding, Journal, Outcome, Repair, Tuning

_OF_CHECKS = ("function", "rank", "verdict", "calls", "message", "workaround", "workaround_cost")


def summary(journal: Journal, found: list[Finding] | None = None) -> dict[str, Any]:
    """`found` saves working out the findings again."""
    found = findings(journal) if found is None else found
    outcomes: Counter[Outcome] = Counter()
    for run in journal.calls.runs:
        outcomes[run.call.outcome] += run.count
    causes = {group.subject: group.history[0] for group in roots.by_root(journal) if group.history}
    sites = {site.subject: site for site in journal.breaks}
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
        "findings": [_finding(each, causes, sites) for each in found],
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
        "repair": journal.repair and _repair(journal.repair),
        "tuned_patch": journal.tuned_patch,
        "notes": journal.notes,
    }


def _tuning(tuning: Tuning) -> dict[str, Any]:
    if not tuning.trials:
        return asdict(tuning) | {"baseline": None, "best": None}
    return asdict(tuning) | {"baseline": asdict(tuning.baseline), "best": asdict(tuning.best)}


def _finding(finding: Finding, causes: dict[str, Cause], sites: dict[str, Break]) -> dict[str, Any]:
    """`causes` and `sites` are keyed by the names in `Finding.subjects`."""
    return asdict(finding) | {
        "remedy": _remedy(finding.remedy),
        "rejected": list(map(_attempt, finding.rejected)),
        "is_untried": finding.is_untried,
        "causes": [_cause(causes[name]) for name in finding.subjects if name in causes],
        "breaks": [asdict(sites[name]) for name in finding.subjects if name in sites],
    }


def _repair(repair: Repair) -> dict[str, Any]:
    return {
        "attempts": list(map(_attempt, repair.attempts)),
        "patch": repair.patch,
        "proof": repair.proof and asdict(repair.proof),
        "note": repair.note,
        "skipped": [{"function": name, "reason": reason} for name, reason in repair.skipped],
    }


def _attempt(attempt: Attempt) -> dict[str, Any]:
    return asdict(attempt) | {"remedy": _remedy(attempt.remedy)}


def _remedy(advice: Advice | None) -> dict[str, Any] | None:
    return None if advice is None else advice.fields | {"kind": advice.kind}


def _cause(cause: Cause) -> dict[str, Any]:
    return {**as_json(cause), "detail": cause.detail, "text": str(cause)}
