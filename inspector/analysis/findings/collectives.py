"""Ranks whose graphs launch their collectives in different orders."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest

from inspector.analysis.findings.ranks import ranks_text
from inspector.analysis.remedies.base import Remedy
from inspector.model import Call, Finding, Journal

KIND = "collective_order"

Order = tuple[str, ...]


class SameCollectives(Remedy):
    wording = (
        "Make every rank of a process group call the same collectives in the same order: keep "
        "them out of branches on the rank or on its data, and give all ranks the same inductor "
        "options."
    )


def findings(journal: Journal) -> Iterator[Finding]:
    """The first call of a function is the one that every rank compiles, and so can be compared."""
    first: dict[str, dict[int, Call]] = defaultdict(dict)
    for call in (run.call for run in journal.calls.runs):
        is_whole = call.outcome.builds and not any(each.error for each in call.compilations)
        if call.rank is not None and is_whole:
            first[call.function].setdefault(call.rank, call)
    for function, calls in first.items():
        groups: dict[Order, list[int]] = defaultdict(list)
        for rank, call in calls.items():
            groups[tuple(op for each in call.compilations for op in each.collectives)].append(rank)
        if len(groups) > 1:
            usual, *odd = sorted(groups.items(), key=lambda group: -len(group[1]))
            told = " ".join(_contrast(usual, each) for each in odd[:3])
            message = (
                f"The ranks launch the collectives of `{function}` in different orders. {told} "
                "If they are in one process group, they wait for each other and the job hangs."
            )
            shown = calls[odd[0][1][0]].compilations[0]
            yield SameCollectives(None).finding(KIND, message, 0.0, shown.location, shown.id)


def _contrast(usual: tuple[Order, list[int]], odd: tuple[Order, list[int]]) -> str:
    pairs = enumerate(zip_longest(odd[0], usual[0]), 1)
    number, pair = next((number, pair) for number, pair in pairs if pair[0] != pair[1])
    these, those = (f"`{op}`" if op else "missing" for op in pair)
    here, there = ranks_text(odd[1]), ranks_text(usual[1])
    return f"Collective {number} is {these} on {here}, but {those} on {there}."
