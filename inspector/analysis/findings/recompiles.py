"""Findings about recompiles and the recompile limit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from inspector.analysis.remedies.base import Change, remedy_for
from inspector.analysis.remedies.others import RaiseLimit, StayUnderLimit
from inspector.model import Cause, CauseKind, Compilation, Finding, Journal, Limit, Outcome
from inspector.model.causes import Part, Use
from inspector.model.paths import Path, Role, Root

#: A function is near the limit when it has room for this many more graphs, or fewer.
_NEAR = 2


@dataclass
class _Recompiles:
    """Those that one thing caused in one function."""

    function: str
    history: list[Cause] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    seconds: float = 0.0


def findings(journal: Journal) -> Iterator[Finding]:
    every = _by_subject(journal)
    yield from _limits(journal, every)
    yield from _recompiles(journal, every)
    yield from {each.message: each for each in _near_limit(journal)}.values()


def _by_subject(journal: Journal) -> list[_Recompiles]:
    found: dict[object, _Recompiles] = {}
    for compilation in list(journal.compilations):
        function = compilation.continues or compilation.function
        for cause in compilation.causes:
            key = function, cause.name, cause.kind, cause.use, cause.part == Part.MARKS
            group = found.setdefault(key, _Recompiles(function))
            group.seconds += compilation.seconds / len(compilation.causes)
            # Other ranks, and the code after a graph break, meet the same change again.
            may_repeat = compilation.continues or compilation.rank
            if not (may_repeat and any(cause.change == each.change for each in group.history)):
                group.history.append(cause)
                group.compilations.append(compilation)
    return list(found.values())


def _recompiles(journal: Journal, every: list[_Recompiles]) -> Iterator[Finding]:
    told = {(limit.function, cause.name) for limit in journal.limits for cause in limit.causes}
    # Changes that came together and have one remedy make one finding.
    together: dict[object, list[_Recompiles]] = defaultdict(list)
    for each in every:
        if (each.function, each.history[0].name) not in told:
            remedy = remedy_for(Change(each.history, each.compilations[0].generated))
            alike = remedy and replace(remedy, target=Path(Root.OTHER, ""))
            together[each.function, alike, tuple(each.compilations)].append(each)
    for group in together.values():
        first, count = group[0], len(group[0].compilations)
        changes = "; ".join(_changes(journal, first.function, each.history) for each in group)
        message = f"`{first.function}` recompiled{f' {count} times' * (count > 1)}: {changes}."
        remedy = remedy_for(Change(first.history, first.compilations[0].generated))
        fix = str(remedy or "")
        if group[1:] and remedy and remedy.names_target:
            fix += f" The same goes for {', '.join(f'`{e.history[0].name}`' for e in group[1:])}."
        seconds, location = sum(each.seconds for each in group), first.history[0].location
        yield Finding(
            _kind(first.history), message, fix, seconds, location, first.compilations[0].id
        )


def _kind(history: list[Cause]) -> str:
    cause = history[0]
    if cause.kind == CauseKind.SHAPE:
        if cause.use == Use.OTHER and cause.path.role in (Role.PARAMETER, Role.BUFFER):
            return "parameter_shape"
        kinds = {Use.ZERO_OR_ONE: "size_zero_or_one", Use.BRANCH: "size_branch"}
        return kinds.get(cause.use, "varying_size")
    if cause.kind == CauseKind.VALUE and type(cause.new) in (int, float):
        is_state = len(history) > 1 or cause.path.role == Role.ATTRIBUTE
        counts = is_state and cause.use != Use.BRANCH and _counts_up(history)
        return "counter" if counts else "python_scalar"
    return "redefined" if cause.part == Part.DEFINITION else "recompile"


def _counts_up(history: list[Cause]) -> bool:
    """Whether an integer went up by one, and then kept going up."""
    steps = [c.new - c.old if type(c.old) is int and type(c.new) is int else 0 for c in history]
    return steps[0] == 1 and min(steps) > 0


def _changes(journal: Journal, function: str, history: list[Cause]) -> str:
    """Each aspect, such as each dimension, has values of its own."""
    by_aspect: dict[str, list[Cause]] = defaultdict(list)
    for cause in history:
        by_aspect[cause.aspect].append(cause)
    return "; ".join(_series(journal, function, causes) for causes in by_aspect.values())


def _series(journal: Journal, function: str, history: list[Cause]) -> str:
    first = history[0]
    if len(history) == 1 or first.kind == CauseKind.OTHER:
        return first.sentence
    values: list[str] = []
    for cause in history:
        # A change is told against the nearest entry, which need not be the last one.
        values += [cause.after] if cause.before in values else [cause.before, cause.after]
    shown = values if len(values) <= 4 else [*values[:3], "…", values[-1]]
    every = _changes_on_every_call(journal, function, first)
    subject = first if all(each.also == first.also for each in history) else replace(first, also=())
    how = "changes on every call" if every else "changed again and again"
    return f"{subject.subject()} {how} ({' → '.join(shown)})"


def _changes_on_every_call(journal: Journal, function: str, cause: Cause) -> bool:
    runs = [run for run in journal.calls.runs if run.call.function == function]
    if journal.origin == "log" or len(runs) < 2 or any(run.count > 1 for run in runs):
        return False
    subject = cause.kind, cause.name, cause.aspect
    values = [cause.before]
    for run in runs[1:]:
        now = [c.after for c in run.call.causes if (c.kind, c.name, c.aspect) == subject]
        if not now or now[0] == values[-1]:
            return False
        values.append(now[0])
    return True


def _limits(journal: Journal, every: list[_Recompiles]) -> Iterator[Finding]:
    limits = {limit.function: limit for limit in reversed(journal.limits)}
    for run in journal.calls.runs:
        # The limit was reached before recording began, so only its effect was seen.
        call = run.call
        if call.outcome == Outcome.EAGER and call.causes and not journal.limits:
            limits.setdefault(call.function, Limit(call.function, 0, tuple(call.causes)))
    for function, limit in limits.items():
        earlier = [cause for each in every if each.function == function for cause in each.history]
        histories = [
            [*(each for each in earlier if (each.name, each.kind) == (last.name, last.kind)), last]
            for last in limit.causes
        ]
        changes = [_changes(journal, function, history) for history in histories]
        reached = f"the recompile limit of {limit.limit}" if limit.limit else "the recompile limit"
        message = (
            f"`{function}` stopped being compiled{_at_call(journal, function)}, at {reached}: "
            f"{'; '.join(changes) or 'its guards kept failing'}. Calls that miss now run eagerly."
        )
        recompiles = [c for c in journal.compilations if c.function == function and c.causes]
        seconds = sum(each.seconds for each in recompiles) + journal.eager_seconds(function)
        chosen = (remedy_for(Change(each, journal.is_generated(function))) for each in histories)
        remedies = [each for each in chosen if each]
        wanted = not remedies or any(each.accepts for each in remedies)
        fix = " ".join(dict.fromkeys(map(str, [*remedies, *[RaiseLimit(function)] * wanted])))
        location = limit.causes[0].location if limit.causes else None
        shown = recompiles[-1].id if recompiles else ""
        yield Finding("recompile_limit", message, fix, seconds, location, shown)


def _at_call(journal: Journal, function: str) -> str:
    before = 0
    for run in journal.calls.runs:
        if run.call.function == function:
            if run.call.outcome == Outcome.EAGER and run.call.causes:
                return f" at call {run.first + 1}" if before and journal.origin != "log" else ""
            before += run.count
    return ""


def _near_limit(journal: Journal) -> Iterator[Finding]:
    reached = {each.function for each in journal.limits}
    # Torch numbers the entries of one frame `3/0`, `3/1` and so on.
    newest = {c.id.rpartition("/")[0]: c for c in journal.compilations if c.limit}
    for each in newest.values():
        is_near = each.causes and each.limit - _NEAR <= each.entries <= each.limit
        if is_near and each.function not in reached:
            message = (
                f"`{each.function}` holds {each.entries} graphs, and the recompile limit is "
                f"{each.limit}. Past it, calls that miss run eagerly."
            )
            fix = str(StayUnderLimit(each.function))
            yield Finding("near_limit", message, fix, 0.0, each.location, each.id)
