"""Findings about recompiles: one for each root, and one for all roots that have the same fix."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields, replace

from inspector.analysis.findings import spared
from inspector.analysis.findings.changes import changes_text, earlier_run, outside_library
from inspector.analysis.findings.roots import Group
from inspector.analysis.remedies import conflicts
from inspector.analysis.remedies.base import Change, NoKnownFix, Remedy, listed, remedy_for
from inspector.analysis.remedies.others import AcceptEachModule, AcceptSharedCache
from inspector.analysis.remedies.scalars import KeepToFewValues
from inspector.analysis.remedies.sizes import MarkUnbacked, shapes_spec
from inspector.model import (
    Cause,
    CauseKind,
    Compilation,
    Finding,
    Journal,
    Location,
    Part,
    Role,
    Use,
)
from inspector.model.problems import SparedRecompile

_STRUCTURE = (CauseKind.TYPE, CauseKind.CONTAINER, CauseKind.IDENTITY)
# One piece of advice can list several of these.
_NAMED_APART = ("target", "sizes", "caller")
_MOST_NAMES = 8


def findings(journal: Journal, groups: list[Group]) -> Iterator[Finding]:
    told = {(limit.function, cause.name) for limit in journal.limits for cause in limit.causes}
    together: dict[object, list[Group]] = defaultdict(list)
    for group in groups:
        causes = group.history if group.instances else group.history[:1]
        is_told = any((group.function, cause.name) in told for cause in causes)
        if not (group.site or is_told):
            together[_fix_of(group)].append(group)
    sets = list(together.values())
    words = [_advice(list(map(_in_callers_words, alike))) for alike in sets]
    advice = [(a[0].function, *w) for a, w in zip(sets, words, strict=True)]
    hidden = [(each, spared.remedy(journal, each)) for each in list(journal.spared) if each.causes]
    advice += [(each.function, remedy, str(remedy)) for each, remedy in hidden]
    recipes = iter(conflicts.resolved(advice))
    yield from (_finding(journal, alike, next(recipes)) for alike in sets)
    yield from (_spared_finding(journal, *pair, next(recipes)) for pair in hidden)
    yield from _shared_caches(journal)


def _in_callers_words(group: Group) -> Group:
    change = Change(group.history, group.compilations[0]).in_callers_words()
    return replace(group, history=change.history)


def users_line(cause: Cause, compilation: Compilation) -> Location | None:
    """Where it is read; or, if that is in a library, the user's nearest line on the way there."""
    if compilation.generated:
        return cause.location
    return outside_library(cause.location, compilation, cause.via)


def remedy_of(group: Group) -> Remedy:
    if not group.instances:
        return remedy_for(Change(group.history, group.compilations[0]))
    remedy = remedy_for(Change(_leading(group), group.compilations[0]))
    own = [cause for cause in group.history if cause.path.name == "self"]
    is_one_thing = len({(cause.kind, cause.part) for cause in own}) == 1
    is_structure = own[0].kind in _STRUCTURE and own[0].part not in (
        Part.DEFINITION,
        Part.OWN_CLASS,
    )
    # A constant of each module, such as its layer's number, cannot be made the same in all.
    is_fixable = is_one_thing and not is_structure
    is_fixable &= not isinstance(remedy, NoKnownFix | KeepToFewValues)
    return remedy if is_fixable else AcceptEachModule(group.function)


def _leading(group: Group) -> list[Cause]:
    """The causes that decide the kind of finding. For modules, those are their own differences."""
    own = [cause for cause in group.history if cause.path.name == "self" or not group.instances]
    return sorted(own, key=lambda cause: group.instances and cause.kind != CauseKind.SHAPE)


def _fix_of(group: Group) -> object:
    """Equal for groups that one piece of advice covers."""
    remedy, caller = remedy_of(group), group.compilations[0].caller
    words = [getattr(remedy, f.name) for f in fields(remedy) if f.name not in _NAMED_APART]
    if not group.instances and (remedy.accepts or isinstance(remedy, NoKnownFix)):
        # Changes that came together and cannot be avoided are one reason for those compiles.
        return tuple(group.compilations)
    is_for_library = caller and caller.library and not remedy.names_target
    kind = _kind(_leading(group))
    return "" if is_for_library else group.function, type(remedy), kind, group.instances, *words


def _finding(journal: Journal, alike: list[Group], recipe: conflicts.Recipe) -> Finding:
    first, sentences = alike[0], []
    for function in dict.fromkeys(group.function for group in alike):
        groups = [group for group in alike if group.function == function]
        count = _times(journal, {each for group in groups for each in group.compilations})
        history = [cause for group in groups for cause in _leading_first(group)]
        why = " for other instances of its class" * first.instances
        sentences.append(
            f"`{function}` recompiled{f' {count} times' * (count > 1)}{why}: "
            f"{changes_text(journal, function, history)}."
        )
    seconds, shown, leading = sum(g.seconds for g in alike), first.compilations[0], _leading(first)
    message = " ".join(sentences) + earlier_run(journal, [c for g in alike for c in g.compilations])
    remedy, _ = _advice(alike)
    return Finding(
        _kind(leading),
        message,
        recipe.words + _shapes_spec(journal, remedy, shown),
        seconds,
        users_line(leading[0], shown),
        shown.id,
        subjects=tuple(group.subject for group in alike),
        accepts=not any(remedy_of(group).asks_for_change for group in alike),
        remedy=remedy.data,
        code=recipe.code,
    )


def _spared_finding(
    journal: Journal, hidden: SparedRecompile, remedy: Remedy, recipe: conflicts.Recipe
) -> Finding:
    causes, shown = list(hidden.causes), journal.compilation(hidden.compilation)
    return Finding(
        _kind(causes),
        spared.message(hidden),
        recipe.words + (_shapes_spec(journal, remedy, shown) if shown else ""),
        location=users_line(causes[0], shown) if shown else causes[0].location,
        compilation=shown.id if shown else "",
        subjects=tuple(Group(hidden.function, history=[cause]).subject for cause in causes),
        accepts=not remedy.asks_for_change,
        remedy=remedy.data,
        code=recipe.code,
    )


def _shapes_spec(journal: Journal, remedy: Remedy, shown: Compilation) -> str:
    if not isinstance(remedy, MarkUnbacked) or shown.split_at:
        return ""
    return shapes_spec(remedy, shown, journal.environment.get("shapes_keyword", ""))


def _times(journal: Journal, compilations: set[Compilation]) -> int:
    """PyTensor's function is one to its user, however many graphs a call of it rebuilds."""
    if not all(each.generated for each in compilations):
        return len(compilations)
    built = (run.call for run in journal.calls.runs if run.call.outcome.builds)
    seen: set[Compilation] = set()
    calls = 0
    for call in built:
        calls += not compilations.isdisjoint(set(call.compilations) - seen)
        seen.update(call.compilations)
    return calls


def _advice(alike: list[Group]) -> tuple[Remedy, str]:
    """The leading remedy, and the words for all of them."""
    remedies = [remedy_of(group) for group in alike]
    remedy, *rest = [each for each in remedies if not isinstance(each, NoKnownFix)] or remedies[:1]
    if any(type(each) is not type(remedy) for each in rest):
        # One reason that the compile is needed is enough, unless another names a value.
        rest = [each for each in rest if each.names_target or not (each.accepts and remedy.accepts)]
        return remedy, " ".join(dict.fromkeys(map(str, [remedy, *rest])))
    if hasattr(remedy, "sizes"):
        every = [cause for group in alike for cause in group.history]
        remedy = remedy_for(Change(every, alike[0].compilations[0]))
        return remedy, str(remedy)
    covered = (
        group for group, each in zip(alike, remedies, strict=True) if type(each) is type(remedy)
    )
    names = [path.code for group in covered for c in _leading(group) for path in c.paths]
    others = list(dict.fromkeys(names))[1:]
    if not (remedy.names_target and others):
        return remedy, str(remedy)
    shown = [f"`{name}`" for name in others[:_MOST_NAMES]]
    more = [f"{len(others) - _MOST_NAMES} more"] * (len(others) > _MOST_NAMES)
    return remedy, f"{remedy} Do the same for {listed(shown + more)}."


def _leading_first(group: Group) -> list[Cause]:
    leading = _leading(group)
    return leading + [cause for cause in group.history if cause not in leading]


def _shared_caches(journal: Journal) -> Iterator[Finding]:
    by_frame = defaultdict(list)
    for each in journal.compilations:
        if each.shares_with:
            by_frame[each.id.rpartition("/")[0]].append(each)
    for sharing in by_frame.values():
        names = dict.fromkeys(
            name for each in sharing for name in (each.shares_with, each.function)
        )
        last = sharing[-1]
        message = (
            f"{listed([f'`{name}`' for name in names])} share one cache, because they start in the "
            f"same code. Their graphs count together towards the recompile limit of {last.limit}."
        )
        yield AcceptSharedCache(None).finding("shared_cache", message, compilation=last.id)


def _kind(history: list[Cause]) -> str:
    cause = history[0]
    if cause.kind == CauseKind.SHAPE:
        if cause.use == Use.OTHER and cause.path.role in (Role.PARAMETER, Role.BUFFER):
            return "parameter_shape"
        kinds = {Use.ZERO_OR_ONE: "size_zero_or_one", Use.BRANCH: "size_branch"}
        return kinds.get(cause.use, "varying_size")
    if (
        cause.kind == CauseKind.VALUE
        and type(cause.new) in (int, float)
        and cause.path.role != Role.TENSOR
    ):
        is_state = len(history) > 1 or cause.path.role == Role.ATTRIBUTE
        counts = is_state and cause.use != Use.BRANCH and counts_up(history)
        return "counter" if counts else "python_scalar"
    return "redefined" if cause.part == Part.DEFINITION else "recompile"


def counts_up(history: list[Cause]) -> bool:
    """Whether an integer went up by one, and then kept going up."""
    steps = [c.new - c.old if type(c.old) is int and type(c.new) is int else 0 for c in history]
    return steps[0] == 1 and min(steps) > 0
