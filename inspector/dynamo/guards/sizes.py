"""Conditions on symbolic sizes and numbers, such as `2 <= L['x'].size()[0]`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from inspector.compat.torch import graphs, private
from inspector.dynamo.captured import Captured
from inspector.dynamo.guards.evaluate import Scope
from inspector.model import (
    Cause,
    CauseKind,
    Described,
    Dimension,
    Part,
    Path,
    Role,
    Root,
    Use,
    Value,
)
from inspector.observe import sources, syntax
from inspector.torch_trace import fixed_sizes
from inspector.torch_trace.fixed_sizes import Fixed
from inspector.torch_trace.parsers.guard_wording import SOURCE
from inspector.torch_trace.parsers.guards import RawGuard, is_branch
from inspector.torch_trace.parsers.names import user_name

_TERM = re.compile(
    rf"(___\w+\()?(?P<source>{SOURCE})(?(1)\))"
    r"(?:\.(?P<property>size|stride|storage_offset)\(\)(?:\[(?P<dim>\d+)\])?|\.item\(\))?"
)


def term_values(conditions: str, scope: Scope) -> dict[str, float]:
    """The number that each size or scalar in the conditions has now."""
    values = {term: scope.get(term) for term in {found[0] for found in _TERM.finditer(conditions)}}
    return {term: value for term, value in values.items() if type(value) in (int, float)}


def note_condition(captured: Captured, expression: str) -> None:
    """Remembers which line of the user's is putting a condition on a symbol right now."""
    stack = [(each.filename, each.lineno) for each in private.traced_stack()]
    if frame := sources.users_frame(stack):
        location = sources.locate(*frame)
        for symbol in captured.symbols.keys() & re.findall(r"\w+", expression):
            if not is_branch(captured.conditions.get(captured.symbols[symbol])):
                captured.conditions[captured.symbols[symbol]] = location


def locate_fixed(fixed: dict[str, Fixed], just_fixed: list[str]) -> None:
    """Completes each line from the files, and finds it where inductor is what fixes the size."""
    for source in just_fixed:
        at = fixed[source].location
        frame = (at.file, at.line) if at else sources.users_frame(graphs.lowered_stack())
        fixed[source] = replace(fixed[source], location=frame and sources.locate(*frame))


def explain(
    guard: RawGuard, scope: Scope, known: Captured, path: Callable[[str], Path]
) -> list[Cause]:
    """For a condition that failed."""
    now = term_values(guard.code, scope)
    terms = {found[0]: found for found in _TERM.finditer(guard.code) if found[0] in now}
    layout = [each for each in terms.values() if each["property"] in ("stride", "storage_offset")]
    changed = [found for term, found in terms.items() if known.terms.get(term) != now[term]]
    if not layout and len(changed) > 1 and (cause := _unequal(guard, changed, now, known, path)):
        return [cause]
    causes = []
    for term in layout[:1] or changed:
        new, line = now[term[0]], known.conditions.get(term[0])
        old: Value = known.terms.get(term[0], new)
        if old == new:
            old = Described(f"a value with {path(guard.shown)}")
        use = Use.BRANCH if is_branch(line or guard.cited) else Use.OTHER
        kind, facts, subject = CauseKind.VALUE, dict[str, Any](use=use), path(term["source"])
        if term["property"] == "size":
            if new in (0, 1) and not re.match(r"([3-9]|\d\d+) <=", guard.code):
                use, line = Use.ZERO_OR_ONE, None
            elif use == Use.OTHER:
                use = _relation(guard) if len(terms) > 1 else Use.CONDITION
            kind, facts = CauseKind.SHAPE, {"dims": (int(term["dim"]),), "use": use}
            facts["tied"] = tuple(_tied(term[0], scope, known, path))
        elif term["property"]:
            kind = CauseKind.STRIDE
            facts = {"aspect": f"stride {term['dim']}"} if term["dim"] else {"part": Part.OFFSET}
        elif isinstance(scope.get(term["source"]), torch.Tensor):
            subject = replace(subject, role=Role.TENSOR)
        causes.append(Cause.of(kind, subject, old, new, location=line, **facts))
    return causes


def _unequal(
    guard: RawGuard,
    terms: list[re.Match[str]],
    now: dict[str, float],
    known: Captured,
    path: Callable[[str], Path],
) -> Cause | None:
    """Two sizes with one symbol both changed, and came apart. Neither change alone is to blame."""
    if len(terms) != 2 or guard.code != f"{terms[0][0]} == {terms[1][0]}":
        return None
    term, other = terms
    line = known.conditions.get(term[0]) or known.conditions.get(other[0])
    if term["property"] != "size" or now[term[0]] in (0, 1) or is_branch(line):
        return None
    name = user_name(other[0], known.aliases)
    told = (
        Described(f"the same as {name}"),
        Described(f"{now[term[0]]}, while that is {now[other[0]]}"),
    )
    dims, use = (int(term["dim"]),), _relation(guard)
    return Cause.of(CauseKind.SHAPE, path(term["source"]), *told, dims=dims, use=use)


def _relation(guard: RawGuard) -> Use:
    return Use.EQUAL_BY_CHANCE if "duck" in guard.comment else Use.RELATION


def _tied(
    term: str, scope: Scope, known: Captured, path: Callable[[str], Path]
) -> Iterator[Dimension]:
    """The other sizes that had the same old value, and have the same new one."""
    for other, old in known.terms.items():
        size = _TERM.fullmatch(other)
        is_alike = size and size["property"] == "size" and old == known.terms.get(term)
        if size and is_alike and other != term and scope.get(other) == scope.get(term):
            yield Dimension(path(size["source"]), int(size["dim"]))


def in_hindsight(cause: Cause, new: Captured, fixed: dict[str, Fixed]) -> Cause:
    """Adds what the new compile shows: no symbol can absorb the change, or it sets a size."""
    if cause.use != Use.OTHER:
        return cause
    could_be_symbol = (
        cause.path.role in (Role.OTHER, Role.ARRAY) and cause.path.root != Root.INTERMEDIATE
    )
    if could_be_symbol and type(cause.old) is int:
        cause = _as_symbol(cause, new)
    cause = fixed_sizes.in_hindsight(cause, fixed, new.aliases)
    is_number = cause.kind == CauseKind.VALUE and type(cause.old) in (int, float)
    if is_number and cause.use == Use.OTHER and cause.location:
        return replace(cause, use=syntax.use_at(cause.location, cause.path.leaf))
    return cause


def _as_symbol(cause: Cause, new: Captured) -> Cause:
    spelt = f"{cause.name}.shape[{cause.dims[0]}]" if cause.dims else cause.name
    for term, line in new.conditions.items():
        if user_name(term, new.aliases) != spelt:
            continue
        with_old = [
            c.replace(term, f"({cause.old})") for c in conditions_in(new.guard_tree) if term in c
        ]
        if term not in new.terms or not all(Scope({}, {}).get(each, True) for each in with_old):
            return replace(
                cause, use=Use.BRANCH if is_branch(line) else Use.CONSTANT, location=line
            )
    if cause.kind == CauseKind.VALUE:
        shapes = " ".join(re.findall(r': "\w+\[(.*?)\]', new.texts.get("dynamo", "")))
        in_shapes = new.symbols.keys() & re.findall(r"\w+", shapes)
        if any(user_name(new.symbols[symbol], new.aliases) == spelt for symbol in in_shapes):
            return replace(cause, use=Use.SIZE)
    return cause


def conditions_in(guard_tree: str) -> list[str]:
    return re.findall(r"^\+- LAMBDA_GUARD: (.*?)(?:  #.*)?$", guard_tree, re.MULTILINE)
