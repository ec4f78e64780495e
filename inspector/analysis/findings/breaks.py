"""Findings about graph breaks, with the recompiles that each brings."""

from collections.abc import Iterator

from inspector.analysis.findings.changes import changes_text, earlier_run, outside_library
from inspector.analysis.findings.roots import Group
from inspector.analysis.remedies.base import NoKnownFix
from inspector.analysis.remedies.breaks import BreakRemedy
from inspector.analysis.remedies.sizes import compile_dynamic
from inspector.model import Break, Caller, CauseKind, Finding, Journal, Location, Use

_WORDS = {
    "data_branch": "control flow depends on tensor data",
    "item": "tensor data becomes a Python value",
    "dynamic_shape": "a size depends on tensor data",
    "side_effect": "a side effect cannot be traced",
    "untraceable_call": "a call cannot be traced",
    "explicit": "the code requests a graph break",
}


def describe(site: Break) -> str:
    """Where a break is and why, to follow the words `a graph break`."""
    where = f" at {site.location}" if site.location else ""
    if site.library:
        layer = f"`{site.layer}` of " if site.layer else ""
        line = f" ({site.inner})" if site.inner != site.location else ""
        where += f", in {layer}`{site.library}`{line}"
    why = _WORDS.get(site.kind) or (site.title or site.reason).rstrip(".")
    if site.in_checkpoint and "side effect" in site.title.lower():
        why = "a checkpointed function changes something outside itself"
    if site.raised:
        why = f"tracing it raised {site.raised}"
    elif site.operand == "numpy":
        why = "control flow depends on a NumPy value"
    elif site.operand:
        why = f"an argument of type `{site.operand}` cannot be traced"
    place = site.culprit or site.expression
    return (
        f"{where}: {why}" + (f", in `{place}`" if place else "") + f" ({site.id})" * bool(site.id)
    )


def users_line(journal: Journal, site: Break) -> Location | None:
    """The line of a break; or, if that is a library's, the line that made the compiled call."""
    return outside_library(site.location, journal.compilation_at(site), site.called_at)


def findings(journal: Journal, groups: list[Group], told: list[Break]) -> Iterator[Finding]:
    """`told` holds the breaks that are reported as errors."""
    caused = {group.site: group for group in groups if group.site}
    for site in journal.breaks:
        if not site.internal and site not in told:
            yield _finding(journal, site, caused.get(site))


def _finding(journal: Journal, site: Break, caused: Group | None) -> Finding:
    remedy = BreakRemedy.of(site, journal, journal.is_generated(site.function))
    fix, seconds, shown = str(remedy), 0.0, journal.compilation_at(site)
    if site.skipped:
        kind, seconds = "uncompiled", journal.eager_seconds(site.function)
        message = (
            f"`{site.skipped}` is NOT compiled and runs eagerly, because dynamo cannot resume "
            f"after the graph break{describe(site)}."
        )
    else:
        subject = f"`{site.function}` has a graph break" if site.function else "Graph break"
        kind, message = "graph_break", f"{subject}{describe(site)}."
        if site.in_checkpoint:
            message += " As a result, the whole checkpointed function runs eagerly."
    if caused:
        count, first = len(caused.compilations), caused.compilations[0]
        message += (
            f" The code after the break recompiled{f' {count} times' * (count > 1)}: "
            f"{changes_text(journal, site.function, caused.history)}."
        )
        seconds, shown = seconds + caused.seconds, first
        vary = any((c.kind, c.use) == (CauseKind.SHAPE, Use.OTHER) for c in caused.history)
        if vary and not first.dynamic and isinstance(remedy, NoKnownFix):
            fix += (
                f" {compile_dynamic(first.caller or Caller())}, to avoid the recompiles for new "
                "sizes."
            )
    return Finding(
        kind,
        message + earlier_run(journal, caused.compilations if caused else []),
        fix,
        seconds,
        users_line(journal, site),
        shown.id if shown else "",
        subjects=(site.subject,),
        accepts=fix == str(remedy) and not remedy.asks_for_change,
        remedy=remedy.data,
        code=remedy.code,
    )
