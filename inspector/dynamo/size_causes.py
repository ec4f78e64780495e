"""Conditions on symbolic sizes and numbers, such as `2 <= L['x'].size()[0]`."""

import re
from collections.abc import Callable
from dataclasses import replace

from inspector.dynamo.captured import Captured
from inspector.dynamo.evaluate import Scope
from inspector.model import Cause, CauseKind, Location
from inspector.observe import sources
from inspector.observe.upstream import Private
from inspector.observe.values import describe
from inspector.parsing.guard_text import RawGuard
from inspector.parsing.guard_wording import SOURCE

_traced_stack = Private("torch._guards", "TracingContext.extract_stack")

_TERM = re.compile(
    rf"(___\w+\()?(?P<source>{SOURCE})(?(1)\))"
    r"(?:\.(?P<property>size|stride|storage_offset)\(\)(?:\[(?P<dim>\d+)\])?|\.item\(\))?"
)


def term_values(conditions: str, scope: Scope) -> dict[str, str]:
    """The number that each size or scalar in the conditions has now."""
    values = {term: scope.get(term) for term in {found[0] for found in _TERM.finditer(conditions)}}
    return {term: describe(value) for term, value in values.items() if type(value) in (int, float)}


def note_condition(captured: Captured, expression: str) -> None:
    """Remembers which line of the user's is putting a condition on a symbol right now."""
    stack = [(each.filename, each.lineno) for each in _traced_stack()]
    if frame := sources.users_frame(stack):
        location = sources.locate(*frame)
        for symbol in captured.symbols.keys() & re.findall(r"\w+", expression):
            if not _is_branch(captured.conditions.get(captured.symbols[symbol])):
                captured.conditions[captured.symbols[symbol]] = location


def explain(
    guard: RawGuard, scope: Scope, known: Captured, name: Callable[[str], str]
) -> list[Cause]:
    """For a condition that failed."""
    now = term_values(guard.code, scope)
    terms = {found[0]: found for found in _TERM.finditer(guard.code) if found[0] in now}
    layout = [each for each in terms.values() if each["property"] in ("stride", "storage_offset")]
    changed = [found for term, found in terms.items() if known.terms.get(term) != now[term]]
    causes = []
    for term in layout[:1] or changed:
        before, after = known.terms.get(term[0]), now[term[0]]
        if before is None or before == after:
            before = f"a value with {name(guard.code)}"
        line = known.conditions.get(term[0])
        branches = _is_branch(line or guard.cited)
        cause = Cause(CauseKind.VALUE, name(term["source"]), before, after)
        if term["property"] == "size":
            dim = int(term["dim"])
            if after in ("0", "1") and not re.match(r"([3-9]|\d\d+) <=", guard.code):
                detail, line = "zero_one", None
            else:
                detail = "branch" if branches else "tied" if len(terms) > 1 else "condition"
            cause = replace(
                cause, kind=CauseKind.SHAPE, aspect=f"dimension {dim}", dims=(dim,), detail=detail
            )
        elif term["property"]:
            aspect = f"stride {term['dim']}" if term["dim"] else "storage offset"
            cause = replace(cause, kind=CauseKind.STRIDE, aspect=aspect)
        elif branches:
            cause = replace(cause, detail="branch")
        causes.append(replace(cause, location=line))
    return causes


def in_hindsight(cause: Cause, new: Captured, name: Callable[[str], str]) -> Cause:
    """Adds what the new compile shows: no symbol can absorb the change, or it sets a size."""
    if cause.detail not in ("", "argument") or not cause.before.isdecimal():
        return cause
    spelt = f"{cause.name}.shape[{cause.dims[0]}]" if cause.dims else cause.name
    for term, line in new.conditions.items():
        if name(term) != spelt:
            continue
        with_old = [
            c.replace(term, cause.before) for c in conditions_in(new.guard_tree) if term in c
        ]
        fits = term in new.terms and all(Scope({}, {}).get(each, True) for each in with_old)
        if not fits:
            return replace(cause, detail="branch" if _is_branch(line) else "pinned", location=line)
    if cause.kind == CauseKind.VALUE:
        shapes = " ".join(re.findall(r': "\w+\[(.*?)\]', new.texts.get("dynamo", "")))
        in_shapes = new.symbols.keys() & re.findall(r"\w+", shapes)
        if any(name(new.symbols[symbol]) == spelt for symbol in in_shapes):
            return replace(cause, detail="size")
    return cause


def conditions_in(guard_tree: str) -> list[str]:
    return re.findall(r"^\+- LAMBDA_GUARD: (.*?)(?:  #.*)?$", guard_tree, re.MULTILINE)


def _is_branch(line: Location | None) -> bool:
    return line is not None and bool(re.search(r"\b(if|elif|while|assert)\b", line.code))
