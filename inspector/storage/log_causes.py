"""Why a logged compile was needed.

Torch's reason names only the first guard that failed, and rarely the new value. Comparing the
new compile's guards with the earlier entry's tells the rest.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from inspector.model import Cause, CauseKind
from inspector.parsing.changes import shape_change
from inspector.parsing.guard_changes import guard_changes
from inspector.parsing.guard_text import RawGuard, parse_tree
from inspector.parsing.names import user_name
from inspector.parsing.reasons import NOT_TOLD, parse_reason
from inspector.storage.log_compiles import Compile

#: How many of the most recently used entries are compared. Torch keeps 8 unless told otherwise.
_CANDIDATES = 8
_SETTINGS = (CauseKind.GRAD_MODE, CauseKind.AUTOCAST, CauseKind.GLOBAL_STATE)
_SIZE = re.compile(r"([\w.\[\]']+?)\.size\(\)\[(\d{1,3})\]")


def explain(new: Compile, earlier: Sequence[Compile]) -> tuple[Compile | None, list[Cause]]:
    """The nearest of the frame's earlier entries, and the causes against it."""
    by_id = {each.id: each for each in earlier}
    lines = _lines(new)
    options = []
    for reason in _reasons(new.reasons)[:_CANDIDATES]:
        old = by_id.get(reason.partition(": ")[0], earlier[-1] if earlier else None)
        # Reasons drop the `L[...]` around locals, and this one is known by it.
        told = parse_reason(re.sub(r"(?<!\[')\b___stack\d+", r"L['\g<0>']", reason))
        causes = _against(old, new, lines, told)
        options.append((old, causes))
        if _distance(causes, new) == (1, 0):
            break
    old, causes = min(options, key=lambda option: _distance(option[1], new), default=(None, []))
    locate = new.artifacts.read_at
    return old, [replace(cause, location=locate("", cause.location)) for cause in causes]


def _distance(causes: list[Cause], new: Compile) -> tuple[int, int]:
    # Settings are checked first. With no new guards to compare, their failure hides the rest.
    vague = (CauseKind.OTHER,) if new.artifacts.guard_tree else (CauseKind.OTHER, *_SETTINGS)
    return len(causes), sum(cause.kind in vague for cause in causes)


def _reasons(payload: str) -> list[str]:
    if re.match(r'\[\s*"', payload) and not re.search(r"^\s*[\[{]", payload[1:], re.MULTILINE):
        with suppress(ValueError, RecursionError):
            return [str(each) for each in json.loads(payload)]
    return [payload]


def _lines(compile_: Compile) -> dict[str, None]:
    return dict.fromkeys(compile_.artifacts.guard_tree.split("\n"))


def _only_in(these: dict[str, None], others: dict[str, None]) -> list[RawGuard]:
    """Most guards are the same line in both compiles, so few need parsing."""
    return parse_tree("\n".join(x for x in these if x not in others and "Manager: " not in x))


def _against(old: Compile | None, new: Compile, lines: dict[str, None], told: Cause) -> list[Cause]:
    causes = []
    if old is not None and new.artifacts.guard_tree:
        before = _lines(old)
        seen = old.examples, new.examples
        causes = guard_changes(_only_in(before, lines), _only_in(lines, before), seen)
    told = _sharpened(told, old, new)
    return causes if any(_covers(cause, told) for cause in causes) else [told, *causes]


def _covers(cause: Cause, told: Cause) -> bool:
    """Whether torch's reason says no more than a cause that we found."""
    if told.kind in _SETTINGS or "GLOBAL_STATE" in told.guard:
        return cause.kind in _SETTINGS
    names = (cause.name, *cause.also)
    if told.kind != CauseKind.OTHER:
        return any(told.name == n or told.name.startswith((f"{n}.", f"{n}[")) for n in names)
    text = user_name(told.guard)
    return any(re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", text) for name in names)


def _sharpened(told: Cause, old: Compile | None, new: Compile) -> Cause:
    """Makes the most of a reason for which the two sets of guards hold no opposing pair."""
    text = told.guard
    if duplicate := re.match(r"Duplicate tensors found: \[(.*)\]", text):
        names = [user_name(name) for name in re.findall(r'"(.+?)"', duplicate[1])] or ["an input"]
        after = f"the same tensor as {', '.join(names[1:]) or 'another input'}"
        return Cause(CauseKind.ALIASING, names[0], "a tensor of its own", after, guard=text)
    same = re.fullmatch(r"(\S+) is (?!None$|True$|False$)(\S+)", text)
    if same:
        before = f"the same object as {user_name(same[2])}"
        name = user_name(same[1])
        return Cause(CauseKind.ALIASING, name, before, "another object", told.location, text)
    if kind := re.match(r"expected type of '(.+?)' to be .* found <class '(?:.*\.)?(\w+)'>", text):
        after = "None" if kind[2] == "NoneType" else kind[2]
        return Cause(CauseKind.TYPE, user_name(kind[1]), "Tensor", after, guard=text, aspect="type")
    if told.kind == CauseKind.OTHER and old is not None:
        return _failed_condition(told, old, new) or told
    if told.after == NOT_TOLD and told.kind == CauseKind.VALUE:
        numbers = {user_name(source): value for source, value in new.examples.numbers.items()}
        return replace(told, after=numbers.get(told.name, NOT_TOLD))
    return told


def _failed_condition(told: Cause, old: Compile, new: Compile) -> Cause | None:
    """A condition on a symbolic size or number, told with the values that each compile saw."""
    for name, dim in _SIZE.findall(told.guard):
        for source, (after, _) in new.examples.layouts.items():
            if source in old.examples.layouts and user_name(source) == user_name(name):
                before, index = old.examples.layouts[source][0], int(dim)
                if index < min(len(before), len(after)) and before[index] != after[index]:
                    cause = shape_change(user_name(source), before, after, (index,))
                    detail = cause.detail or _circumstance(told)
                    return replace(cause, location=told.location, guard=told.guard, detail=detail)
    for source, was in old.examples.numbers.items():
        now, name = new.examples.numbers.get(source, was), user_name(source)
        cause = Cause(CauseKind.VALUE, name, was, now, told.location, told.guard)
        if now != was and ".size()" not in source and _covers(cause, told):
            return replace(cause, detail=_circumstance(told))
    return None


def _circumstance(told: Cause) -> str:
    if told.location and re.search(r"\b(if|elif|while)\b", told.location.code):
        return "branch"
    return "tied" if len(set(_SIZE.findall(told.guard))) > 1 else "condition"
