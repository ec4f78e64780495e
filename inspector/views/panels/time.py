"""The Time tab."""

from inspector.model import Compilation, Journal
from inspector.views import wording
from inspector.views.flame import flame
from inspector.views.graph.heat import percent
from inspector.views.markup import (
    Element,
    el,
    message,
    place,
)
from inspector.views.panels.base import Tab


@Tab("time", 80, with_stages=True, with_journal=True)
def time_spent(compilation: Compilation, journal: Journal) -> list[Element]:
    facts = [compilation.backend, compilation.device, wording.disk_cache(compilation.disk_cache)]
    took = f"took {wording.duration(compilation.seconds)}" if compilation.seconds else ""
    heading = el(
        ".heading",
        el("span", el("b", compilation.id), " ", el("code", compilation.function), f" {took}"),
        el("span.dim", " · ".join(filter(None, facts))),
        place(compilation.location),
    )
    total = sum(compilation.timings.values())
    chart = flame(compilation, journal)
    if not total:
        return [heading, *(chart or [message("The phases of this compile were not timed.")])]
    rows = [
        el(
            ".phase",
            el("span", phase),
            el("span", el("span.bar", style=f"width:{100 * seconds / total:.1f}%")),
            el("span.cost", wording.duration(seconds)),
            el("span.cost.dim", percent(seconds / total)),
        )
        for phase, seconds in compilation.timings.items()
    ]
    return [heading, el(".phases", *rows), *chart]
