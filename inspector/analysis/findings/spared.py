"""Findings for the recompiles that a first run has, and that this run was spared."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from inspector.analysis.findings.changes import FRESH, changes_text
from inspector.analysis.findings.recompiles import kind_of
from inspector.analysis.remedies.base import Change, Remedy, remedy_for
from inspector.model import Cause, CauseKind, Compilation, Finding, Journal, Use


class RunFresh(Remedy):
    """The advice depends on what the first compile makes of the value."""

    wording = FRESH


def spared_findings(
    function: str, causes: list[Cause], graph: Compilation, has_advice: bool
) -> Iterator[Finding]:
    """One for the sizes that changed alike, and one for each number."""
    alike: dict[object, list[Cause]] = defaultdict(list)
    for cause in causes:
        alike[cause.use, cause.name if cause.kind == CauseKind.VALUE else ""].append(cause)
    for history in alike.values():
        changes = changes_text(Journal(), function, history)
        message = (
            f"On a first run, `{function}` recompiles: {changes}. "
            "It did not here only because torch remembers an earlier run."
        )
        remedy = remedy_for(Change(history, graph)) if has_advice else RunFresh(None)
        finding = remedy.finding(kind_of(history), message, 0.0, history[0].location, graph.id)
        yield replace(finding, subjects=tuple(_subject(function, cause) for cause in history))


def is_reported(journal: Journal, function: str, cause: Cause) -> bool:
    """Whether a finding covers this change already, from a real recompile or a spared one."""
    is_size_one = cause.use == Use.ZERO_OR_ONE
    for finding in journal.reported:
        is_alike = (finding.kind == "size_zero_or_one") == is_size_one
        if is_alike and _subject(function, cause) in finding.subjects:
            return True
    calls = (run.call for run in list(journal.calls.runs) if run.call.function == function)
    return any(
        known.kind == cause.kind
        and (known.use == Use.ZERO_OR_ONE) == is_size_one
        and cause.name in map(str, (*known.paths, *(tied.path for tied in known.tied)))
        for call in calls
        for known in call.causes
    )


def was_spared(journal: Journal, function: str) -> bool:
    """Whether the function has such a finding."""
    starts = tuple(f"{function}: {kind} of " for kind in (CauseKind.SHAPE, CauseKind.VALUE))
    return any(name.startswith(starts) for each in journal.reported for name in each.subjects)


def _subject(function: str, cause: Cause) -> str:
    return f"{function}: {cause.kind} of {cause.name}"
