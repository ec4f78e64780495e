"""The recompiles that a first run has, and that this run was spared: their words and advice."""

from inspector.analysis.findings.changes import FRESH, changes_text
from inspector.analysis.remedies.base import Change, Remedy, remedy_for
from inspector.model import Cause, Journal, Use
from inspector.model.problems import SparedRecompile


class RunFresh(Remedy):
    """The advice depends on what the first compile makes of the value."""

    wording = FRESH


def message(spared: SparedRecompile) -> str:
    changes = changes_text(Journal(), spared.function, list(spared.causes))
    return (
        f"On a first run, `{spared.function}` recompiles: {changes}. This run avoided the "
        "recompile only because torch remembers an earlier run."
    )


def remedy(journal: Journal, spared: SparedRecompile) -> Remedy:
    graph = journal.compilation(spared.compilation)
    if graph is None or not spared.is_understood:
        return RunFresh(None)
    return remedy_for(Change(list(spared.causes), graph).in_callers_words())


def is_reported(journal: Journal, function: str, cause: Cause) -> bool:
    """Whether a finding covers this change already, from a real recompile or a spared one."""
    calls = [run.call for run in list(journal.calls.runs)]
    real = (known for call in calls if call.function == function for known in call.causes)
    spared = (known for s in journal.spared if s.function == function for known in s.causes)
    return any(
        known.kind == cause.kind
        and (known.use == Use.ZERO_OR_ONE) == (cause.use == Use.ZERO_OR_ONE)
        and cause.name in map(str, (*known.paths, *(tied.path for tied in known.tied)))
        for known in (*real, *spared)
    )
