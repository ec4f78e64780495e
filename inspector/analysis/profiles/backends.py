"""Which backend is quickest in all, for each number of calls."""

import math
from collections.abc import Sequence
from dataclasses import replace

from inspector.model.profiles import Backend


def with_wins(backends: Sequence[Backend]) -> list[Backend]:
    """One that gives a wrong result never wins."""
    costs = {
        each.name: (each.compile_seconds, each.seconds)
        for each in backends
        if each.compile_seconds is not None
        and each.seconds is not None
        and each.agrees is not False
    }
    wins: dict[str, tuple[int, int | None]] = {}
    calls: int | None = 1
    while costs and calls is not None:
        totals = {name: (once + calls * each, each) for name, (once, each) in costs.items()}
        best = min(totals, key=totals.__getitem__)
        once, each = costs.pop(best)
        costs = {name: pair for name, pair in costs.items() if pair[1] < each}
        ties = [(theirs - once) / (each - quicker) for theirs, quicker in costs.values()]
        first, calls = calls, max(math.ceil(min(ties)), calls + 1) if ties else None
        wins[best] = first, calls and calls - 1
    return [replace(each, wins=wins.get(each.name)) for each in backends]
