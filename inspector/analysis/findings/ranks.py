"""Where the ranks of one job compiled differently."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from inspector.analysis.remedies import others
from inspector.analysis.remedies.base import Remedy, listed
from inspector.model import Cause, CauseKind, Compilation, Finding, Journal, Role, Use
from inspector.torch_trace.guard_changes import guard_changes
from inspector.torch_trace.parsers.guards import raw_guard

_RISK = (
    "While one rank compiles, the others wait for it in the next collective, and graphs that "
    "differ can order their collectives differently. Either can hang the job."
)
_MOST_CAUSES = 3
_MOST_GROUPS = 4
_CHECK = re.compile(r"\+- [A-Z_]+: (.*)")
_ADDRESS = re.compile(r", \d{6,}\)")
# Ranks share most of their guards, and findings are worked out again for every view.
_codes: WeakKeyDictionary[Compilation, dict[str, None]] = WeakKeyDictionary()


def ranks_text(ranks: Iterable[int]) -> str:
    """`rank 3`, `ranks 0 and 2`, or `ranks 0-5 and 7`."""
    ordered = sorted(set(ranks))
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][-1] == rank - 1:
            spans[-1].append(rank)
        else:
            spans.append([rank])
    words = [
        word
        for span in spans
        for word in ([f"{span[0]}-{span[-1]}"] if len(span) > 2 else map(str, span))
    ]
    return f"rank{'s' * (len(ordered) > 1)} {listed(words)}"


@dataclass
class _Group:
    """Ranks that compiled one function alike, and the compilations of the first of them."""

    ranks: list[int]
    compilations: list[Compilation]


def findings(journal: Journal) -> list[Finding]:
    """One finding for each compiled callable on which the ranks disagree."""
    named = journal.environment.get("ranks", "").split(",")
    ranks = {int(rank) for rank in named if rank.isdecimal() and len(rank) < 9}
    ranks |= {each.rank for each in journal.compilations if each.rank is not None}
    if len(ranks) < 2:
        return []
    return [
        _finding(function, groups)
        for function, by_rank in _by_function(journal).items()
        if len(groups := _groups({rank: by_rank.get(rank, []) for rank in sorted(ranks)})) > 1
    ]


def _by_function(journal: Journal) -> dict[str, dict[int, list[Compilation]]]:
    """Frames after a graph break go with the callable that they are part of."""
    owners: dict[Compilation, str] = {}
    for run in journal.calls.runs:
        for compilation in run.call.compilations:
            owners.setdefault(compilation, run.call.function)
    found: dict[str, dict[int, list[Compilation]]] = {}
    for each in journal.compilations:
        if each.rank is not None:
            by_rank = found.setdefault(owners.get(each, each.function), {})
            by_rank.setdefault(each.rank, []).append(each)
    return found


def _groups(by_rank: dict[int, list[Compilation]]) -> list[_Group]:
    """The largest group comes first, and is what the others are told against."""
    groups: list[_Group] = []
    for rank, compilations in by_rank.items():
        alike = (g for g in groups if _first_difference(g.compilations, compilations) is None)
        if group := next(alike, None):
            group.ranks.append(rank)
        else:
            groups.append(_Group([rank], compilations))
    return sorted(groups, key=lambda group: -len(group.ranks))


def _first_difference(usual: list[Compilation], odd: list[Compilation]) -> int | None:
    for index, (ours, theirs) in enumerate(zip(usual, odd, strict=False)):
        if _place(ours) != _place(theirs) or _changes(ours, theirs):
            return index
    return None if len(usual) == len(odd) else min(len(usual), len(odd))


def _place(compilation: Compilation) -> tuple[str, int, bool]:
    """Without the file, whose folder may differ between machines."""
    line = compilation.location.line if compilation.location else 0
    # A compile that a log's end cut short has an error but no time, and did not fail.
    return compilation.function, line, bool(compilation.error and compilation.seconds)


def _guard_codes(compilation: Compilation) -> dict[str, None]:
    """Its guards without their addresses, which differ between any two processes."""
    if compilation not in _codes:
        checks = _CHECK.findall(compilation._guard_tree) or [g.raw for g in compilation.guards]
        codes = "\n".join(raw_guard("", "", check).shown for check in checks)
        lines = _ADDRESS.sub(", 0)", codes).splitlines()
        _codes[compilation] = dict.fromkeys(map(sys.intern, lines))
    return _codes[compilation]


def _changes(usual: Compilation, odd: Compilation) -> list[Cause]:
    ours, theirs = _guard_codes(usual), _guard_codes(odd)
    if not (ours and theirs):
        return []
    return guard_changes(
        [raw_guard("", "", raw) for raw in ours if raw not in theirs],
        [raw_guard("", "", raw) for raw in theirs if raw not in ours],
        same_process=False,
    )


def _finding(function: str, groups: list[_Group]) -> Finding:
    usual, *odd_groups = groups
    told = [_describe(function, usual, odd) for odd in odd_groups[:_MOST_GROUPS]]
    sentences = [sentence[0].upper() + sentence[1:] + "." for sentence, _, _ in told]
    if rest := [rank for group in odd_groups[_MOST_GROUPS:] for rank in group.ranks]:
        sentences.append(f"It differs on {ranks_text(rest)} too.")
    _, causes, shown = told[0]
    guards = (each for each in shown.guards if causes and each.name == causes[0].name)
    location = next((each.location for each in guards if each.location), shown.location)
    message = " ".join([*sentences, _RISK])
    return _remedy(causes).finding("rank_divergence", message, shown.seconds, location, shown.id)


def _describe(function: str, usual: _Group, odd: _Group) -> tuple[str, list[Cause], Compilation]:
    """A sentence, the causes in it, and the compilation that shows the difference."""
    index = _first_difference(usual.compilations, odd.compilations) or 0
    these, those = ranks_text(odd.ranks), ranks_text(usual.ranks)
    if index >= min(len(usual.compilations), len(odd.compilations)):
        more, fewer = (odd, usual) if len(odd.compilations) > index else (usual, odd)
        extra = more.compilations[index]
        causes = list(extra.causes)
        sentence = (
            f"{ranks_text(more.ranks)} built {_graphs(len(more.compilations))} for `{function}`, "
            f"and {ranks_text(fewer.ranks)} built {index or 'none'}"
        )
        if causes:
            sentence += f": on {ranks_text(more.ranks)}, {_some(c.sentence for c in causes)}"
        return sentence, causes, extra

    ours, theirs = usual.compilations[index], odd.compilations[index]
    start = f"{these} compiled `{function}` differently from {those}"
    if _place(ours)[:2] != _place(theirs)[:2]:
        return f"{start}: {_entry(theirs)} on {these}, but {_entry(ours)} on {those}", [], theirs
    if _place(ours) != _place(theirs):
        failed, where = (theirs, these) if theirs.error else (ours, those)
        return f"{start}: the compile failed on {where}", [], failed
    causes = _changes(ours, theirs)
    contrasts = (f"{c.subject()} is {c.after} on {these} and {c.before} on {those}" for c in causes)
    return f"{start}: {_some(contrasts)}", causes, theirs


def _graphs(count: int) -> str:
    return f"{count} graph{'s' * (count != 1)}"


def _entry(compilation: Compilation) -> str:
    where = f" ({compilation.location})" if compilation.location else ""
    return f"the next graph starts in `{compilation.function}`{where}"


def _some(clauses: Iterable[str]) -> str:
    every = list(clauses)
    more = f"; and {len(every) - _MOST_CAUSES} more" if len(every) > _MOST_CAUSES else ""
    return "; ".join(every[:_MOST_CAUSES]) + more


def _remedy(causes: list[Cause]) -> Remedy:
    if not causes:
        return others.SamePathOnEveryRank(None)
    cause = causes[0]
    if cause.kind not in (CauseKind.SHAPE, CauseKind.RANK):
        return others.SameValueOnEveryRank(cause.subject())
    if len(cause.dims) == 1 and cause.use == Use.OTHER and cause.path.role == Role.OTHER:
        return others.MarkDynamicOnEveryRank(cause.path, cause.dims)
    return others.SameShapeOnEveryRank(cause.path)
