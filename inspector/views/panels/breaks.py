"""The Breaks tab."""

from inspector.model import Break, BreakKind, Journal
from inspector.views.markup import (
    Element,
    chip,
    el,
    fold,
    left_out,
    linked_place,
    message,
    prose,
)
from inspector.views.panels.base import Tab

_MOST = 500
_BREAK_NAMES = {
    BreakKind.DATA_BRANCH: "branch on data",
    BreakKind.ITEM: "tensor to Python",
    BreakKind.DYNAMIC_SHAPE: "size from data",
    BreakKind.SIDE_EFFECT: "side effect",
    BreakKind.UNTRACEABLE_CALL: "untraceable call",
    BreakKind.EXPLICIT: "explicit",
    BreakKind.OTHER: "other",
}


@Tab(
    "breaks",
    40,
    lambda journal: len(journal.breaks),
    scope="recording",
    group="Recompiles",
    about="Graph breaks",
)
def breaks(journal: Journal) -> list[Element]:
    if not journal.breaks:
        return [message("No graph break was seen.")]
    sites = sorted(journal.breaks, key=lambda site: (site.internal, not site.skipped))
    return [_break(site, journal) for site in sites[:_MOST]] + left_out(sites, _MOST, "break")


def _break(site: Break, journal: Journal) -> Element:
    location = site.location
    reason, _, more = site.reason.strip().partition("\n")
    return el(
        ".card",
        el(
            ".heading",
            chip(_BREAK_NAMES[site.kind], "plain" if site.internal else "eager"),
            linked_place(location, journal.compilation_at(site)),
            prose(f"in `{site.function}`", "span.dim") if site.function else None,
            prose(f"caused by `{site.culprit}`") if site.culprit else None,
            el("span.dim", site.id) if site.id else None,
            el("span.dim", "torch breaks here by design") if site.internal else None,
        ),
        el("pre.pre", location.code) if location and location.code else None,
        _inside_library(site),
        prose(f"All of `{site.skipped}` runs uncompiled because of this break.", "p.loud")
        if site.skipped
        else None,
        prose(reason, "p"),
        fold("More from torch", el("pre.pre.wrap", more.strip())) if more.strip() else None,
    )


def _inside_library(site: Break) -> Element | None:
    if site.inner is None:
        return None
    layer = f"`{site.layer}` of " if site.layer else ""
    where = prose(f"It is in {layer}`{site.library}`, at {site.inner}.", "p")
    return el("div", where, el("pre.pre", site.inner.code) if site.inner != site.location else None)
