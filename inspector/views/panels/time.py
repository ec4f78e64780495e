"""The Time tab."""

from inspector.model import Compilation
from inspector.views import wording
from inspector.views.graph.heat import percent
from inspector.views.markup import (
    Element,
    el,
    message,
    place,
)
from inspector.views.panels.base import Tab


@Tab("time", 80, with_stages=True)
def time_spent(compilation: Compilation) -> list[Element]:
    facts = [compilation.backend, compilation.device, wording.disk_cache(compilation.disk_cache)]
    took = f"took {wording.duration(compilation.seconds)}" if compilation.seconds else ""
    heading = el(
        ".heading",
        el("span", el("b", compilation.id), " ", el("code", compilation.function), f" {took}"),
        el("span.dim", " · ".join(filter(None, facts))),
        place(compilation.location),
    )
    total = sum(compilation.timings.values())
    if not total:
        return [heading, message("The phases of this compile were not timed.")]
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
    return [heading, el(".phases", *rows)]
