"""What is worth acting on in a recording, worst first."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from inspector.analysis.fixes import break_fix, classify, fix_for
from inspector.analysis.ranks import rank_findings
from inspector.model import Break, Cause, CauseKind, Compilation, Finding, Journal, Limit, Outcome

_BREAK_WORDS = {
    "data_branch": "control flow depends on tensor data",
    "item": "tensor data becomes a Python value",
    "dynamic_shape": "a size depends on tensor data",
    "side_effect": "a side effect cannot be traced",
    "untraceable_call": "a call cannot be traced",
    "explicit": "the code asks for one",
}
#: A function is near the limit when it has room for this many more graphs, or fewer.
_NEAR = 2


@dataclass
class _Trouble:
    """One thing that kept changing under one function."""

    history: list[Cause] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    seconds: float = 0.0


#: By function, name and kind of change.
_Troubles = dict[tuple[str, str, str], _Trouble]


def findings(journal: Journal) -> list[Finding]:
    troubles = _troubles(journal)
    found = [
        *_limits(journal, troubles),
        *_recompiles(journal, troubles),
        *{each.message: each for each in _near_limit(journal)}.values(),
        *(_break(journal, site) for site in journal.breaks if not site.internal),
        *_failures(journal),
        *_unexplained_eager(journal),
        *_copies(journal),
        *journal.reported,
        *rank_findings(journal),
    ]
    return sorted(found, key=lambda finding: -finding.seconds)


def _is_generated(journal: Journal, function: str) -> bool:
    return any(each.function == function and each.generated for each in journal.compilations)


def _troubles(journal: Journal) -> _Troubles:
    troubles: _Troubles = defaultdict(_Trouble)
    for compilation in list(journal.compilations):
        for cause in compilation.causes:
            function = compilation.function.partition(" after line ")[0]
            circumstance = cause.detail if cause.kind in (CauseKind.SHAPE, CauseKind.VALUE) else ""
            trouble = troubles[function, cause.name, f"{cause.kind} {circumstance}"]
            trouble.seconds += compilation.seconds / len(compilation.causes)
            # The frames after a graph break meet the same change again, in the same call.
            resumed = function != compilation.function or compilation.rank
            if not (resumed and any(cause.sentence == c.sentence for c in trouble.history)):
                trouble.history.append(cause)
                trouble.compilations.append(compilation)
    return troubles


def _recompiles(journal: Journal, every: _Troubles) -> Iterator[Finding]:
    told = {(limit.function, cause.name) for limit in journal.limits for cause in limit.causes}
    # Changes that came together and have one fix make one finding.
    together: dict[tuple[str, str, tuple[str, ...]], list[_Trouble]] = defaultdict(list)
    for (function, name, _), trouble in every.items():
        if (function, name) not in told:
            fix = fix_for(trouble.history, trouble.compilations[0].generated)
            advice = re.sub(rf"(?<=[`(]){re.escape(name)}(?!\w)", "", fix)
            together[function, advice, tuple(c.id for c in trouble.compilations)].append(trouble)
    for (function, _, ids), troubles in together.items():
        changes = "; ".join(_change(journal, function, each.history) for each in troubles)
        times = f" {len(ids)} times" if len(ids) > 1 else ""
        history = troubles[0].history
        fix = fix_for(history, troubles[0].compilations[0].generated)
        others = [f"`{each.history[0].name}`" for each in troubles[1:]]
        if others and history[0].name in fix:
            fix += f" The same goes for {', '.join(others)}."
        seconds = sum(each.seconds for each in troubles)
        message = f"`{function}` recompiled{times}: {changes}."
        yield Finding(classify(history), message, fix, seconds, history[0].location, ids[0])


def _change(journal: Journal, function: str, history: list[Cause]) -> str:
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
    return f"{subject.subject} {how} ({' → '.join(shown)})"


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


def _eager_seconds(journal: Journal, function: str) -> float:
    runs = (run for run in journal.calls.runs if run.call.function == function)
    return sum(run.seconds for run in runs if run.call.outcome == Outcome.EAGER)


def _limits(journal: Journal, troubles: _Troubles) -> Iterator[Finding]:
    limits = {limit.function: limit for limit in reversed(journal.limits)}
    for run in journal.calls.runs:
        # The limit was reached before recording began, so only its effect was seen.
        call = run.call
        if call.outcome == Outcome.EAGER and call.causes and not journal.limits:
            limits.setdefault(call.function, Limit(call.function, 0, tuple(call.causes)))
    for function, limit in limits.items():
        histories = [
            [
                c
                for (f, name, _), t in troubles.items()
                for c in t.history
                if (f, name, c.kind) == (function, cause.name, cause.kind)
            ]
            + [cause]
            for cause in limit.causes
        ]
        changes = [_change(journal, function, history) for history in histories]
        reached = f"the recompile limit of {limit.limit}" if limit.limit else "the recompile limit"
        message = (
            f"`{function}` stopped being compiled{_at_call(journal, function)}, at {reached}: "
            f"{'; '.join(changes) or 'its guards kept failing'}. Calls that miss now run eagerly."
        )
        recompiles = [c for c in journal.compilations if c.function == function and c.causes]
        seconds = sum(each.seconds for each in recompiles) + _eager_seconds(journal, function)
        fix = " ".join(
            dict.fromkeys(fix_for(h, _is_generated(journal, function)) for h in histories)
        )
        if "is needed" in fix or not fix:
            fix += " If all these graphs are wanted, raise `torch._dynamo.config.recompile_limit`."
        location = limit.causes[0].location if limit.causes else None
        shown = recompiles[-1].id if recompiles else ""
        yield Finding("recompile_limit", message, fix.strip(), seconds, location, shown)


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
            fix = "Remove the causes above, or raise `torch._dynamo.config.recompile_limit`."
            yield Finding("near_limit", message, fix, 0.0, each.location, each.id)


def _break(journal: Journal, site: Break) -> Finding:
    where = f" at {site.location}" if site.location else ""
    why = _BREAK_WORDS.get(site.kind) or site.reason.partition(". ")[0].rstrip(".")
    why += f", in `{site.culprit}`" if site.culprit else ""
    fix = break_fix(site, _is_generated(journal, site.function))
    if site.skipped:
        message = (
            f"`{site.skipped}` is NOT compiled and runs eagerly, because dynamo cannot resume "
            f"after the graph break{where}: {why}."
        )
        return Finding(
            "uncompiled", message, fix, _eager_seconds(journal, site.function), site.location
        )
    subject = f"`{site.function}` has a graph break" if site.function else "Graph break"
    return Finding("graph_break", f"{subject}{where}: {why}.", fix, 0.0, site.location)


def _failures(journal: Journal) -> Iterator[Finding]:
    for compilation in journal.compilations:
        if compilation.error and not compilation.error.startswith("KeyboardInterrupt"):
            headline = " ".join(" ".join(compilation.error.split("\n")[:2]).split())[:300]
            message = f"`{compilation.function}` failed to compile: {headline.rstrip('.')}."
            fix = "Its stages show how far it got."
            yield Finding(
                "error", message, fix, compilation.seconds, compilation.location, compilation.id
            )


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
            fix = "Record its first call to see why. A built-in module needs `torch.compile(m)`."
            yield Finding("uncompiled", message, fix, _eager_seconds(journal, function))


def _copies(journal: Journal) -> Iterator[Finding]:
    seen = set()
    for compilation in journal.compilations:
        for mutation in compilation.mutations if compilation.mutates else ():
            if (
                mutation.copied
                and (key := (mutation.op, mutation.target, mutation.location)) not in seen
            ):
                seen.add(key)
                size = f" of {mutation.size}" if mutation.size else ""
                message = (
                    f"Inductor could not run `{mutation.op}` in place on `{mutation.target}`, "
                    f"and left a copy{size} on every call."
                )
                fix = f"Finish reading the old value of `{mutation.target}` before writing to it."
                yield Finding("left_copy", message, fix, 0.0, mutation.location, compilation.id)
