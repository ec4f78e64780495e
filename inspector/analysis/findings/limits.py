"""Findings about the recompile limit."""

from collections.abc import Iterator
from dataclasses import replace

from inspector.analysis.findings.changes import FRESH, changes_text, outside_library
from inspector.analysis.findings.recompiles import counts_up, remedy_of, users_line
from inspector.analysis.findings.roots import Group
from inspector.analysis.remedies import others
from inspector.analysis.remedies.base import Change, NoKnownFix, Remedy, remedy_for
from inspector.analysis.remedies.breaks import BreakRemedy
from inspector.model import Cause, Compilation, Finding, Journal, Limit, LimitKind, Outcome

#: A function is near the limit when it has room for this many more graphs, or fewer.
_NEAR = 2
_NAMES = {
    LimitKind.ACCUMULATED: "the accumulated recompile limit",
    LimitKind.OWN: "its own recompile limit",
}


def findings(journal: Journal, groups: list[Group]) -> Iterator[Finding]:
    limits = {limit.function: limit for limit in reversed(journal.limits)}
    for run in journal.calls.runs:
        # The limit was reached before recording began, so only its effect was seen.
        call = run.call
        if call.outcome == Outcome.EAGER and call.causes and not journal.limits:
            limits.setdefault(call.function, Limit(call.function, 0, tuple(call.causes)))
    yield from (_reached(journal, limit, groups) for limit in limits.values())
    yield from {each.message: each for each in _near_limit(journal, groups)}.values()


def _reached(journal: Journal, limit: Limit, groups: list[Group]) -> Finding:
    function = limit.function
    own = [each for each in journal.compilations if each.function == function]
    recompiles = [each for each in own if each.causes]
    # Every rank meets the same changes.
    earlier = [c for each in recompiles if each.rank == recompiles[0].rank for c in each.causes]
    histories = [
        [*(each for each in earlier if (each.name, each.kind) == (last.name, last.kind)), last]
        for last in limit.causes
    ]
    changes = changes_text(journal, function, [cause for each in histories for cause in each])
    reached = _NAMES.get(limit.kind, "the recompile limit") + f" of {limit.limit}" * (
        limit.limit > 0
    )
    raises = _raises(journal, limit)
    effect = "raise `FailOnRecompileLimitHit`" if raises else "run eagerly"
    message = (
        f"`{function}` stopped being compiled{_at_call(journal, function)}, at {reached}: "
        f"{changes or 'its guards kept failing'}. Calls that miss the cache now {effect}."
    )
    last = own[-1] if own else Compilation("", function)
    found = _remedies(journal, histories, last, groups)
    remedies = [each for each in found if not isinstance(each, NoKnownFix)]
    wanted = not remedies or any(each.accepts for each in remedies)
    if limit.raised_to:
        message += (
            f" The limit is now {limit.raised_to}, but the function stays eager until dynamo is "
            "reset."
        )
        remedies.insert(0, others.Reset(function))
    elif limit.on_other_thread:
        message += (
            f" Torch's config is per thread, so the limit of {limit.on_other_thread} that was set "
            "on another thread does not apply to these calls."
        )
        remedies.append(others.RaiseLimitOnThread(function))
    elif counters := [each[0].path for each in histories if _never_ends(each, last)]:
        remedies = [each for each in remedies if not each.accepts]
        remedies = remedies or [others.KeepCounterOut(counters[0])]
    elif wanted:
        raising = others.RaiseLimitOnly if raises else others.RaiseLimit
        remedies.append(raising(function, limit.kind))
    fix = " ".join(dict.fromkeys(map(str, remedies)))
    seconds = sum(each.seconds for each in recompiles) + journal.eager_seconds(function)
    location = users_line(limit.causes[0], last) if limit.causes else None
    shown = recompiles[-1].id if recompiles else ""
    if any(map(journal.is_earlier, own)) or (journal.began and not own):
        message += f" Graphs from an earlier run count towards the limit. {FRESH}"
    subjects = _subjects(function, groups)
    finding = remedies[0].finding("recompile_limit", message, seconds, location, shown)
    code = "\n".join(dict.fromkeys(each.code for each in remedies if each.code))
    return replace(finding, fix=fix, code=code, subjects=subjects, accepts=False)


def _raises(journal: Journal, limit: Limit) -> bool:
    """Whether the limit is an error, as under `fullgraph=True`, and no fallback to eager."""
    calls = (run.call for run in journal.calls.runs)
    return any(
        call.function == limit.function or any(each in limit.causes for each in call.causes)
        for call in calls
        if call.error.startswith("FailOnRecompileLimitHit")
    )


def _never_ends(history: list[Cause], last: Compilation) -> bool:
    """Modules of one class may be numbered too, but there are only so many."""
    return len(history) > _NEAR and counts_up(history) and not last.other_instance


def _subjects(function: str, groups: list[Group]) -> tuple[str, ...]:
    own = (g for g in groups if any(each.function == function for each in g.compilations))
    return tuple(group.subject for group in own)


def _remedies(
    journal: Journal, histories: list[list[Cause]], last: Compilation, groups: list[Group]
) -> list[Remedy]:
    for group in (each for each in groups if last in each.compilations):
        if group.site:
            return [BreakRemedy.of(group.site, journal, last.generated)]
        if group.instances:
            return [remedy_of(group)]
    changes = [Change(each, last).in_callers_words() for each in histories]
    return list(map(remedy_for, changes))


def _at_call(journal: Journal, function: str) -> str:
    before = 0
    for run in journal.calls.runs:
        if run.call.function == function:
            if run.call.outcome == Outcome.EAGER and run.call.causes:
                return f" at call {run.first + 1}" if before and journal.origin != "log" else ""
            before += run.count
    return ""


def _near_limit(journal: Journal, groups: list[Group]) -> Iterator[Finding]:
    reached = {each.function for each in journal.limits}
    # Torch numbers the entries of one frame `3/0`, `3/1` and so on.
    newest = {c.id.rpartition("/")[0]: c for c in journal.compilations if c.limit}
    for each in newest.values():
        is_near = each.causes and each.limit - _NEAR <= each.entries <= each.limit
        if is_near and each.function not in reached:
            message = (
                f"`{each.function}` holds {each.entries} graphs, and "
                f"{_NAMES.get(each.limit_kind, 'the recompile limit')} is {each.limit}. Past the "
                "limit, calls that miss the cache run eagerly, or raise under `fullgraph=True`."
            )
            remedy: Remedy = others.StayUnderLimit(each.function, each.limit_kind)
            if any(each in g.compilations and _never_ends(g.history, each) for g in groups):
                remedy = others.RemoveCauses(each.function)
            at = outside_library(each.location, each)
            finding = remedy.finding("near_limit", message, 0.0, at, each.id)
            yield replace(finding, subjects=_subjects(each.function, groups))
