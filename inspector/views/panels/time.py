"""The Time tab."""

from inspector.analysis.timeline import Share, breakdown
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

#: Phases below this share of a compile go into one row, so that the chart stays in sight.
_SMALL = 0.03


@Tab(
    "time",
    80,
    with_stages=True,
    with_journal=True,
    group="Speed",
    about="Where the compile time went",
)
def time_spent(compilation: Compilation, journal: Journal) -> list[Element]:
    facts = [compilation.backend, compilation.device, wording.disk_cache(compilation.disk_cache)]
    took = f"took {wording.duration(compilation.seconds)}" if compilation.seconds else ""
    heading = el(
        ".heading",
        el("span", el("b", compilation.id), " ", el("code", compilation.function), f" {took}"),
        el("span.dim", " · ".join(filter(None, facts))),
        place(compilation.location),
    )
    shares = breakdown(compilation)
    total = sum(share.seconds for share in shares)
    chart = flame(compilation, journal)
    if not total:
        return [heading, *(chart or [message("The phases of this compile were not timed.")])]
    small = [share for share in shares if share.seconds < _SMALL * total]
    small = [share for share in small if not share.name.endswith("compiler")]
    if len(small) > 1:
        shares = [share for share in shares if share not in small]
        shares.append(Share(f"{len(small)} shorter phases", sum(each.seconds for each in small)))
    return [heading, el(".phases", *(_row(share, total) for share in shares)), *chart]


def _row(share: Share, total: float) -> Element:
    name = f"rest of {share.name}" if share.is_rest else share.name
    return el(
        ".phase",
        el("span", name, el("span.dim", f" × {share.count}") if share.count > 1 else None),
        el("span", el("span.bar", style=f"width:{100 * share.seconds / total:.1f}%")),
        el("span.cost", wording.duration(share.seconds)),
        el("span.cost.dim", percent(share.seconds / total)),
    )
