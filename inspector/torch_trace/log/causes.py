"""Why a logged compile was needed.

Torch's reason names only the first guard that failed, and rarely the new value. Comparing the
new compile's guards with the earlier entry's tells the rest.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from inspector.causes.misses import Miss, nearest
from inspector.causes.tensors import shape_change
from inspector.causes.values import Facts, compare
from inspector.model import Cause, CauseKind, Use
from inspector.model.values import from_repr
from inspector.torch_trace import fixed_sizes
from inspector.torch_trace.assembler import Compile
from inspector.torch_trace.guard_changes import guard_changes
from inspector.torch_trace.parsers.guards import RawGuard, is_branch, parse_tree
from inspector.torch_trace.parsers.names import path_of, user_name
from inspector.torch_trace.parsers.reasons import NOT_TOLD, parse_reason, split_reasons

#: How many of the most recently used entries are compared. Torch keeps 8 unless told otherwise.
_CANDIDATES = 8
_SETTINGS = (CauseKind.GRAD_MODE, CauseKind.AUTOCAST, CauseKind.GLOBAL_STATE)
_SIZE = re.compile(r"([\w.\[\]']+?)\.size\(\)\[(\d{1,3})\]")


def explain(new: Compile, earlier: Sequence[Compile]) -> tuple[Compile | None, list[Cause]]:
    """The nearest of the frame's earlier entries, and the causes against it."""
    if not new.reasons:
        return _without_reasons(new, earlier)
    by_id, lines = {each.id: each for each in earlier}, _lines(new)
    # Settings are checked first. With no new guards to compare, their failure hides the rest.
    vague = (CauseKind.OTHER,) if new.artifacts.guard_tree else (CauseKind.OTHER, *_SETTINGS)

    def miss(reason: str) -> Miss[Compile | None]:
        old = by_id.get(reason.partition(": ")[0], earlier[-1] if earlier else None)
        causes = _against(old, new, lines, parse_reason(reason))
        return Miss(old, causes, any(cause.kind in vague for cause in causes))

    found = nearest(map(miss, split_reasons(new.reasons)[:_CANDIDATES])) or Miss(None, [])
    locate = new.artifacts.read_at
    causes = (replace(c, location=locate("", c.location)) for c in found.causes)
    return found.entry, [fixed_sizes.in_hindsight(each, new.fixed, {}) for each in causes]


def _without_reasons(
    new: Compile, earlier: Sequence[Compile]
) -> tuple[Compile | None, list[Cause]]:
    """Older versions of torch log none, so only the guards can tell."""
    built = [each for each in earlier if each.artifacts.texts][::-1][:_CANDIDATES]
    lines = _lines(new)
    misses = (Miss(old, causes := _changed(old, new, lines), not causes) for old in built)
    if (found := nearest(misses)) is None:
        return None, []
    return found.entry, found.causes or [Cause.other("a guard that the log does not name")]


def _changed(old: Compile | None, new: Compile, lines: dict[str, None]) -> list[Cause]:
    if old is None or not new.artifacts.guard_tree:
        return []
    before, seen = _lines(old), (old.examples, new.examples)
    return guard_changes(_only_in(before, lines), _only_in(lines, before), seen)


def _lines(compile_: Compile) -> dict[str, None]:
    return dict.fromkeys(compile_.artifacts.guard_tree.split("\n"))


def _only_in(these: dict[str, None], others: dict[str, None]) -> list[RawGuard]:
    """Most guards are the same line in both compiles, so few need parsing."""
    return parse_tree("\n".join(x for x in these if x not in others and "Manager: " not in x))


def _against(old: Compile | None, new: Compile, lines: dict[str, None], told: Cause) -> list[Cause]:
    causes, told = _changed(old, new, lines), _sharpened(told, old, new)
    return causes if any(_covers(cause, told) for cause in causes) else [told, *causes]


def _covers(cause: Cause, told: Cause) -> bool:
    """Whether torch's reason says no more than a cause that we found."""
    if told.kind in _SETTINGS:
        return cause.kind in _SETTINGS
    paths = cause.paths
    if told.kind != CauseKind.OTHER:
        return any(map(told.path.is_within, paths))
    condition = user_name(told.guard)
    return any(re.search(rf"(?<![\w.]){re.escape(str(path))}(?!\w)", condition) for path in paths)


def _sharpened(told: Cause, old: Compile | None, new: Compile) -> Cause:
    """Adds the values that the compiles saw, where their guards hold no opposing pair."""
    where = {"location": told.location, "guard": told.guard}
    if (
        told.kind == CauseKind.OTHER
        and old is not None
        and (found := _failed_condition(told, old, new))
    ):
        several = len(set(_SIZE.findall(told.guard))) > 1
        use = Use.BRANCH if is_branch(told.location) else Use.RELATION if several else Use.CONDITION
        return replace(found, use=use if found.use == Use.OTHER else found.use, **where)  # type: ignore[arg-type]
    for source, value in new.examples.numbers.items() if told.new == NOT_TOLD else ():
        if told.kind == CauseKind.VALUE and user_name(source) == told.name:
            return Cause.of(told.kind, told.path, told.old, from_repr(value), **where)
    return told


def _failed_condition(told: Cause, old: Compile, new: Compile) -> Cause | None:
    """The symbolic size or number behind a condition that failed."""
    for name, dim in _SIZE.findall(told.guard):
        for source, (after, _) in new.examples.layouts.items():
            if source in old.examples.layouts and user_name(source) == user_name(name):
                before, index = old.examples.layouts[source][0], int(dim)
                if index < min(len(before), len(after)) and before[index] != after[index]:
                    return shape_change(path_of(source), before, after, (index,))
    for source, was in old.examples.numbers.items():
        now = Facts(value=new.examples.numbers.get(source))
        for cause in compare(path_of(source), Facts(value=was), now):
            if ".size()" not in source and _covers(cause, told):
                return cause
    return None
