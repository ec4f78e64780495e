"""Findings about what got into a graph: breaks, failed compiles, eager code and copies left."""

from collections.abc import Iterator

from inspector.analysis.remedies.breaks import BreakRemedy
from inspector.analysis.remedies.others import ReadBeforeWriting, ReadStages, RecordFirstCall
from inspector.model import Break, Finding, Journal, Outcome

_BREAK_WORDS = {
    "data_branch": "control flow depends on tensor data",
    "item": "tensor data becomes a Python value",
    "dynamic_shape": "a size depends on tensor data",
    "side_effect": "a side effect cannot be traced",
    "untraceable_call": "a call cannot be traced",
    "explicit": "the code asks for one",
}


def findings(journal: Journal) -> Iterator[Finding]:
    yield from (_break(journal, site) for site in journal.breaks if not site.internal)
    yield from _failures(journal)
    yield from _unexplained_eager(journal)
    yield from _copies(journal)


def _break(journal: Journal, site: Break) -> Finding:
    where = f" at {site.location}" if site.location else ""
    why = _BREAK_WORDS.get(site.kind) or site.reason.partition(". ")[0].rstrip(".")
    why += f", in `{site.culprit}`" if site.culprit else ""
    fix = str(BreakRemedy.of(site, journal.is_generated(site.function)))
    if site.skipped:
        message = (
            f"`{site.skipped}` is NOT compiled and runs eagerly, because dynamo cannot resume "
            f"after the graph break{where}: {why}."
        )
        seconds = journal.eager_seconds(site.function)
        return Finding("uncompiled", message, fix, seconds, site.location)
    subject = f"`{site.function}` has a graph break" if site.function else "Graph break"
    return Finding("graph_break", f"{subject}{where}: {why}.", fix, 0.0, site.location)


def _failures(journal: Journal) -> Iterator[Finding]:
    for compilation in journal.compilations:
        if compilation.error and not compilation.interrupted:
            headline = " ".join(" ".join(compilation.error.split("\n")[:2]).split())[:300]
            message = f"`{compilation.function}` failed to compile: {headline.rstrip('.')}."
            fix, where = str(ReadStages(compilation.id)), compilation.location
            yield Finding("error", message, fix, compilation.seconds, where, compilation.id)


def _unexplained_eager(journal: Journal) -> Iterator[Finding]:
    calls = [run.call for run in journal.calls.runs]
    explained = {site.function for site in journal.breaks if site.skipped}
    explained |= {c.function for c in calls if c.causes or c.compilations}
    for function in dict.fromkeys(c.function for c in calls if c.outcome == Outcome.EAGER):
        if function not in explained:
            message = (
                f"`{function}` ran no compiled graph. It has no tensor work that dynamo traces, "
                "compiling is switched off, or dynamo gave up on it before recording began."
            )
            fix = str(RecordFirstCall(function))
            yield Finding("uncompiled", message, fix, journal.eager_seconds(function))


def _copies(journal: Journal) -> Iterator[Finding]:
    seen = set()
    for compilation in journal.compilations:
        for mutation in compilation.mutations if compilation.mutates else ():
            key = mutation.op, mutation.target, mutation.location
            if mutation.copied and key not in seen:
                seen.add(key)
                size = f" of {mutation.size}" if mutation.size else ""
                message = (
                    f"Inductor could not run `{mutation.op}` in place on `{mutation.target}`, "
                    f"and left a copy{size} on every call."
                )
                fix = str(ReadBeforeWriting(mutation.target))
                yield Finding("left_copy", message, fix, 0.0, mutation.location, compilation.id)
