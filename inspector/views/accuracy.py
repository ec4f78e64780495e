"""Errors against float64, eager beside compiled: for a `Check`, and for the Values tab."""

import math
from collections.abc import Sequence

from inspector.model import Accuracy, Check, Deviation, Spread, Watched
from inspector.model.checks import workaround_heading
from inspector.observe.cells import as_typed
from inspector.observe.privacy import shorten
from inspector.views.markup import Child, Element, button, chip, el, fold, left_out, place, prose

_CHIPS = {
    "equal": ("✓ equal", "hit"),
    "rounding": ("≈ rounding", "hit"),
    "wrong": ("✕ wrong", "error"),
    "not_compared": ("? not compared", "eager"),
}
_SIDES = (("eager", "uncompiled"), ("compiled", "compiled"))
#: A bar spans errors from ten to the minus this, up to 1.
_DECADES = 9
_AROUND, _MOST_ROWS = 6, 300


def verdict_chip(found: Check | Watched) -> Element:
    return chip(*_CHIPS[found.verdict])


def details(found: Check | Watched) -> list[Child]:
    """The workaround, and the errors of the nodes and of the results."""
    parts: list[Child] = []
    if found.workaround:
        told = el("p.dim", f"{workaround_heading(found.workaround_cost)}.")
        parts += [_topic("Workaround"), el("pre.workaround", found.workaround), told]
    for title, values in (("along the graph", found.nodes), ("of the results", found.results)):
        legend = (el("span", el(f"span.swatch.{style}"), name) for name, style in _SIDES)
        heading = _topic(f"Error against float64, {title}", el("span.legend", *legend))
        parts += [heading, *_rows(values)] if values else []
    return parts


def _topic(title: str, beside: Child = None) -> Element:
    return el(".heading.topic", el("h4", title), beside)


def _rows(values: Sequence[Accuracy]) -> list[Element]:
    """Those around the first that departs stand open."""
    first = next((index for index, each in enumerate(values) if each.departs), -1)
    start, end = max(first - _AROUND, 0), max(first, 0) + _AROUND + 1
    before, after = values[:start], values[end:]
    rows = [_row(values[i], i == first) for i in range(start, min(end, len(values)))]
    if before:
        hidden = left_out(before, _MOST_ROWS, "value")
        rows.insert(0, fold(f"{len(before):,} earlier", *hidden, *map(_row, before[-_MOST_ROWS:])))
    if after:
        hidden = left_out(after, _MOST_ROWS, "value")
        rows.append(fold(f"{len(after):,} later", *map(_row, after[:_MOST_ROWS]), *hidden))
    return rows


def _row(value: Accuracy, is_first: bool = False) -> Element:
    name = el("code", value.name) if value.op else prose(value.name)
    if value.compilation:
        selection = {"compilation": value.compilation, "stage": "dynamo", "node": value.name}
        name = button("link", selection, value.name)
    at = value.location
    code = el("code", shorten(as_typed(at.code), 70)) if at and at.code else None
    word = "error jumps here" if value.eager != value.compiled else "mismatch begins here"
    mark = chip(word if value.op else "differs", "error") if is_first else None
    bars = map(_bar, (value.eager, value.compiled), _SIDES)
    label = el(".what", mark, " " * is_first, name, " ", place(at), " ", code)
    pair = el(".pair", label, el("div", *bars))
    if not value.spreads:
        return pair
    sides = el(".sides", *map(_spread, value.spreads, _SIDES))
    key = f"{value.compilation} {value.name}"
    return el("details.value", el("summary", pair), sides, data_value=key, open=is_first or None)


def _bar(error: Deviation, side: tuple[str, str]) -> Element:
    share = 1 + math.log10(max(error.relative, 1e-99)) / _DECADES
    width = f"width:calc((100% - 110px) * {1 if error.non_finite else min(max(share, 0), 1):.3f})"
    swatch = el(f"span.swatch.{side[1]}", style=width)
    return el(".measure", swatch, el("span.cost", str(error)), title=side[0])


def _spread(spread: Spread, side: tuple[str, str]) -> Element:
    facts = [f"{spread.low:.4g} to {spread.high:.4g}"] * any(spread.histogram)
    facts += [
        f"{spread.nans:,} NaN",
        *[f"{spread.infinities:,} infinite"] * bool(spread.infinities),
    ]
    top = max(*spread.histogram, 1)
    bars = (el(f"span.{side[1]}", style=f"height:{100 * n / top:.0f}%") for n in spread.histogram)
    chart = el(".chart", *bars, role="img", aria_label=f"Histogram of the {side[0]} values")
    return el(".side", el(".dim", f"{side[0]}: {', '.join(facts)}"), chart)
