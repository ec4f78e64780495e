"""Sums up a run that has ended."""

import sys
from collections import Counter

from inspector.analysis.findings import findings
from inspector.model import Journal, Outcome
from inspector.rerun import reachable
from inspector.rerun.fix.candidates import candidates
from inspector.rerun.fix.runs import Run
from inspector.rerun.fix.watcher import Watcher

_TIMED_FUNCTIONS = 4


def summarize(journal: Journal, watcher: Watcher) -> Run:
    """This calls the compiled functions again, so the transcript must be complete."""
    if watcher.fault:
        return Run(f"has values that cannot be compared: {watcher.fault}")
    sites = {name: tuple(known.values()) for name, known in watcher.sites.items()}
    breaks = [each for each in journal.breaks if not each.internal]
    eager = (run.count for run in journal.calls.runs if run.call.outcome == Outcome.EAGER)
    busiest = Counter(call.function for call in watcher.transcript.calls)
    last = {name: watcher.last_calls.get(name) for name, _ in busiest.most_common(_TIMED_FUNCTIONS)}
    modules = [each for each in list(sys.modules.values()) if hasattr(each, "__dict__")]
    return Run(
        transcript=watcher.transcript,
        graphs=sum(not each.error for each in journal.compilations),
        breaks=len(breaks),
        eager_calls=sum(eager) + sum(each.calls for each in journal.skips),
        uncompiled=sum(bool(each.skipped) for each in breaks),
        compile_seconds=sum(each.seconds for each in journal.compilations),
        findings=findings(journal),
        candidates=candidates(journal, sites, watcher.has_gradients),
        files=[file for m in modules if (file := vars(m).get("__file__")) and reachable.is_own(m)],
        call_seconds={name: time for name, c in last.items() if c and (time := c.seconds())},
    )
