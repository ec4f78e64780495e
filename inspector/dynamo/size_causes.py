"""Conditions on symbolic sizes and numbers, such as `2 <= L['x'].size()[0]`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from inspector.dynamo.evaluate import Scope
from inspector.model import Cause, CauseKind
from inspector.observe.values import describe
from inspector.parsing.guard_text import RawGuard
from inspector.parsing.guard_wording import SOURCE

_TERM = re.compile(
    rf"(___\w+\()?(?P<source>{SOURCE})(?(1)\))"
    r"(?:\.(?P<property>size|stride|storage_offset)\(\)(?:\[(?P<dim>\d+)\])?|\.item\(\))?"
)


def term_values(conditions: str, scope: Scope) -> dict[str, str]:
    """The number that each size or scalar in the conditions has now."""
    values = {term: scope.get(term) for term in {found[0] for found in _TERM.finditer(conditions)}}
    return {term: describe(value) for term, value in values.items() if type(value) in (int, float)}


def explain(
    guard: RawGuard, scope: Scope, earlier: Mapping[str, str], name: Callable[[str], str]
) -> list[Cause]:
    """For a condition that failed. `earlier` holds the terms' values at compile time."""
    terms = list({found[0]: found for found in _TERM.finditer(guard.code)}.values())
    now = term_values(guard.code, scope)
    terms = [term for term in terms if term[0] in now]
    layout = [term for term in terms if term["property"] in ("stride", "storage_offset")]
    changed = [term for term in terms if earlier.get(term[0]) != now[term[0]]]
    causes = []
    for term in layout[:1] or changed:
        after = now[term[0]]
        before = earlier.get(term[0])
        if before in (None, after):
            before = f"a value with {name(guard.code)}"
        cause = Cause(CauseKind.VALUE, name(term["source"]), before, after)
        if term["property"] == "size":
            dim = int(term["dim"])
            detail = _why(guard, after, len(terms))
            cause = replace(
                cause, kind=CauseKind.SHAPE, aspect=f"dimension {dim}", dims=(dim,), detail=detail
            )
        elif term["property"]:
            aspect = f"stride {term['dim']}" if term["dim"] else "storage offset"
            cause = replace(cause, kind=CauseKind.STRIDE, aspect=aspect)
        else:
            cause = replace(cause, detail="branch" if _is_branch(guard) else "")
        causes.append(cause)
    return causes


def _is_branch(guard: RawGuard) -> bool:
    # A range guard cites where it was narrowed, and for 0/1 where the size was first read.
    cited = guard.cited
    return cited is not None and bool(re.search(r"\b(if|elif|while|assert)\b", cited.code))


def _why(guard: RawGuard, size: str, terms: int) -> str:
    if size in ("0", "1") and ("0/1 specialization" in guard.comment or not _is_branch(guard)):
        return "zero_one"
    if _is_branch(guard):
        return "branch"
    return "tied" if terms > 1 else "condition"
