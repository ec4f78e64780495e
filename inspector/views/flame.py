"""A compile's phases as a flame chart, on one axis with the calls and the compiles around it."""

from collections.abc import Iterator
from dataclasses import dataclass

from inspector.analysis import timeline
from inspector.model import Compilation, Journal
from inspector.views import wording
from inspector.views.markup import Element, button, el

_MOST_PHASES, _MOST_CALLS, _MOST_NEIGHBOURS = 400, 60, 20
# Compiles come early, and a page is made for each. A Chrome trace has every call.
_CALLS_READ = 20_000


@dataclass(frozen=True)
class _Bar:
    start: float
    seconds: float
    row: int
    label: str
    tone: str
    hint: str = ""
    #: Another compilation, which a click selects. Any other bar is zoomed to.
    selects: str = ""


def flame(compilation: Compilation, journal: Journal) -> list[Element]:
    own = sorted(_phases(compilation), key=lambda bar: -bar.seconds)[:_MOST_PHASES]
    if not own or not compilation.spans:
        return []
    bars = [*_calls(compilation, journal), *_neighbours(compilation, journal), *own]
    origin = min(bar.start for bar in bars)

    def window(chosen: list[_Bar]) -> str:
        start, end = min(b.start for b in chosen), max(b.start + b.seconds for b in chosen)
        return f"--from:{start - origin:.6f};--span:{max(end - start, 1e-6):.6f}"

    # The backward graph may be compiled long after, so the first view is of the longest phase.
    views = {"this compile": own[:1], "whole run": bars}
    tools = (
        el("button.tool", label, type="button", data_window=window(chosen))
        for label, chosen in views.items()
    )
    hint = el("span.dim", "Click a bar to zoom to it, or scroll with Ctrl.")
    rows = max(bar.row for bar in bars) + 1
    chart = el(
        ".flame",
        *(_element(bar, origin) for bar in sorted(bars, key=lambda bar: (bar.row, bar.start))),
        style=f"{window(own[:1])};--rows:{rows}",
        data_whole=window(bars),
    )
    return [el(".heading.topic", el("h4", "Over time"), hint, el("span.end", *tools)), chart]


def _element(bar: _Bar, origin: float) -> Element:
    took = wording.duration(bar.seconds)
    hint = " · ".join(filter(None, [bar.label, bar.hint, took]))
    start, seconds = f"{bar.start - origin:.6f}", f"{max(bar.seconds, 1e-6):.6f}"
    style = f"--start:{start};--seconds:{seconds};--row:{bar.row}"
    label = el("span", f"{bar.label} ", el("span.dim", took))
    if bar.selects:
        chosen = {"compilation": bar.selects}
        return button(f"span-bar.{bar.tone}", chosen, label, title=hint, style=style)
    zoom = f"--from:{start};--span:{seconds}"
    return el(
        f"button.span-bar.{bar.tone}",
        label,
        type="button",
        title=hint,
        style=style,
        data_window=zoom,
    )


def _phases(compilation: Compilation) -> Iterator[_Bar]:
    """A phase that is nearly all of the one around it would only add a row."""
    around: list[tuple[float, int, str]] = []
    for span, depth in timeline.phases(compilation):
        del around[depth:]
        outer_seconds, row, outer = around[-1] if around else (float("inf"), 0, "")
        label = timeline.meaning(span.name, compilation.device)
        is_wrapper = span.seconds >= 0.9 * outer_seconds or span.name.endswith("compiler_base")
        if label != outer and (label != span.name or not is_wrapper):
            row, outer = row + 1, label
            yield _Bar(span.started, span.seconds, row, label, "step", span.name)
        around.append((span.seconds, row, outer))


def _neighbours(compilation: Compilation, journal: Journal) -> Iterator[_Bar]:
    others = [
        each
        for each in list(journal.compilations)
        if each is not compilation and each.rank == compilation.rank and each.spans
    ]
    others = [each for each in others if not journal.is_earlier(each)]
    others.sort(key=lambda each: abs(each.started - compilation.started))
    for each in others[:_MOST_NEIGHBOURS]:
        first, _ = next(timeline.phases(each))
        label = f"{each.id} {each.function}"
        yield _Bar(first.started, first.seconds, 1, label, "plain", selects=each.id)


def _calls(compilation: Compilation, journal: Journal) -> Iterator[_Bar]:
    """Calls in a row that are alike make one bar."""
    stretches = [
        each
        for each in journal.calls.stretches(_CALLS_READ)
        if each.started and each.run.call.rank == compilation.rank
    ]
    stretches.sort(key=lambda each: abs(each.started - compilation.started))
    for run, count, started, seconds in stretches[:_MOST_CALLS]:
        call = run.call
        label = f"call of {call.function}: {call.outcome}" + f" × {count:,}" * (count > 1)
        yield _Bar(started, seconds, 0, label, call.outcome)
