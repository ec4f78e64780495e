"""Sorts the causes of all recompiles by what is at the root of each."""

from dataclasses import dataclass, field, replace

from inspector.causes.misses import is_training_flag
from inspector.model import Break, Call, Cause, Compilation, Journal, Part, Root, Use

_FIXED = (Use.CONSTANT, Use.BACKEND)


@dataclass
class Group:
    """The recompiles that have one root."""

    function: str
    #: The root, if it is a graph break.
    site: Break | None = None
    #: True if the root is that several modules of one class share a cache.
    instances: bool = False
    history: list[Cause] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def subject(self) -> str:
        first = self.history[0]
        return self.site.subject if self.site else f"{self.function}: {first.kind} of {first.name}"

    def add(self, cause: Cause, compilation: Compilation, may_repeat: bool) -> None:
        self.seconds += compilation.seconds / len(compilation.causes)
        if not (may_repeat and any(cause.change == each.change for each in self.history)):
            self.history.append(cause)
            self.compilations += [compilation] * (compilation not in self.compilations)


def by_root(journal: Journal) -> list[Group]:
    calls: dict[Compilation, Call] = {}
    for run in list(journal.calls.runs):
        for compilation in run.call.compilations:
            calls.setdefault(compilation, run.call)
    built_in: dict[str | None, Call] = {each.id: call for each, call in calls.items()}
    sites = {site.origin: site for site in journal.breaks if site.origin and not site.internal}
    found: dict[object, Group] = {}
    for compilation in (each for each in list(journal.compilations) if not each.error):
        call = calls.get(compilation)
        site = sites.get(compilation.split_at) if compilation.split_at else None
        own_name = compilation.continues or compilation.function
        instances = _is_for_other_instance(compilation)
        # A helper that missed an entry from another function's call recompiled on its own account.
        earlier = built_in.get(compilation.previous)
        is_shared = bool(call and earlier and earlier.function != call.function)
        for cause in compilation.causes:
            followed = _followed(cause, call) if cause.path.is_internal else None
            cause, is_inner = followed or cause, compilation.split_at is not None
            is_callers = is_inner and not is_shared and cause.path.name != "self"
            function = call.function if call and is_callers else own_name
            is_of_instance = instances and cause.path.root != Root.SETTING
            # But for the break, one graph would hold all the objects that one call visits.
            is_visited = call is not None and earlier is call and cause.path.name == "self"
            if site and (cause.path.is_internal or is_of_instance or is_visited):
                group = found.setdefault(site, Group(site.function, site))
            elif is_of_instance:
                group = found.setdefault(own_name, Group(own_name, instances=True))
            else:
                function = call.function if call and followed else function
                key = function, cause.name, cause.kind, cause.use, cause.part == Part.MARKS
                group = found.setdefault(key, Group(function))
            # Other ranks, and the code after a graph break, meet the same change again.
            is_echo = followed or is_inner or compilation.continues or compilation.rank
            group.add(cause, compilation, may_repeat=bool(is_echo) and not group.site)
    return _joined_with_constants(found)


def _is_for_other_instance(compilation: Compilation) -> bool:
    return compilation.other_instance and any(
        cause.path.name == "self" and not is_training_flag(cause) for cause in compilation.causes
    )


def _followed(local: Cause, call: Call | None) -> Cause | None:
    """The change of the caller's that a value inside the call only passes on."""
    held = [cause for cause in (call.causes if call else ()) if not cause.path.is_internal]
    alike = (
        c for c in held if (c.kind, c.before, c.after) == (local.kind, local.before, local.after)
    )
    return next(alike, None)


def _joined_with_constants(found: dict[object, Group]) -> list[Group]:
    """Once any graph is seen to need a size as a constant, its other changes mean the same."""
    for key, group in list(found.items()):
        first = group.history[0]
        keys = ((group.function, first.name, first.kind, use, False) for use in _FIXED)
        constant = next(filter(None, map(found.get, keys)), None)
        if constant is None or group.site or group.instances or first.part == Part.MARKS:
            continue
        fixed = constant.history[0]
        fixed_dims = {dim for each in constant.history for dim in each.dims}
        is_same_size = any(fixed_dims.intersection(each.dims) for each in group.history)
        if first.use == Use.CONDITION or (first.use == Use.OTHER and is_same_size):
            told = {each.change for each in constant.history}
            rest = (each for each in group.history if each.change not in told)
            constant.history += (replace(each, use=fixed.use) for each in rest)
            constant.compilations += (
                c for c in group.compilations if c not in constant.compilations
            )
            constant.seconds += group.seconds
            del found[key]
    return list(found.values())
