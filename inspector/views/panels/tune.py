"""The Tune tab. Every state of it is written here, and tune.js only chooses which one shows."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

from inspector.analysis import tunings
from inspector.analysis.units import counted, duration, precise
from inspector.model import Journal, Trial, Tuning
from inspector.views import tunings as words
from inspector.views.markup import (
    Child,
    Element,
    chip,
    el,
    message,
    pasteable,
    patch_block,
    prose,
    table,
)
from inspector.views.panels.base import Tab

_MOST_KERNELS = 40


@Tab(
    "tune",
    12,
    lambda journal: len(journal.tunings),
    scope="recording",
    optional=True,
    group="Speed",
    shows_count=False,
    about="The settings that were tried, and the fastest",
)
def tune(journal: Journal) -> list[Element]:
    cards = [_card(each) for each in journal.tunings if each.trials]
    if journal.tuned_patch:
        heading = el("h4", "The fixes and the best settings, as one patch")
        cards.append(el(".card", heading, patch_block(journal.tuned_patch)))
    return cards or [message("Nothing was tuned. Use `%%inspect --tune` or `inspector.tune`.")]


def under_way(journal: Journal) -> list[Element]:
    """The trials so far, while a search goes on."""
    if not any(each.status for each in journal.tunings):
        return []
    return [
        el(
            ".card.tuning",
            prose(each.status or words.verdict(each, each.chosen, each.calls), "p.verdict.plain"),
            _chart(each),
            _table(each),
        )
        for each in journal.tunings
        if each.trials
    ]


def _card(tuning: Tuning) -> Element:
    stops: list[int | None] = [
        *sorted({10**power for power in range(9)} | {tuning.calls or 1}),
        None,
    ]
    start = stops.index(tuning.calls)
    slider = el(
        "input.calls", type="range", min=0, max=len(stops) - 1, value=start, aria_label="Calls"
    )
    labels = (
        el("b", f"{n:,}" if n else "no end", data_stop=index, hidden="hidden" * (index != start))
        for index, n in enumerate(stops)
    )
    return el(
        ".card.tuning",
        *(_answer(tuning, calls, index, index == start) for index, calls in enumerate(stops)),
        *(prose(each, "p") for each in words.other_ways(tuning)),
        *(prose(each, "p.note") for each in tuning.notes),
        el("label.slider", "Calls that you will make", slider, *labels),
        _chart(tuning),
        _table(tuning),
        el("p.dim", words.SHARED) if any(each.shares_kernels for each in tuning.trials) else None,
        *(_details(tuning, index) for index in range(len(tuning.trials))),
        *_serving(tuning),
    )


def _answer(tuning: Tuning, calls: int | None, stop: int, is_shown: bool) -> Element:
    index = tuning.chosen if is_shown else tunings.winner(tuning, calls)
    is_gain = index and tunings.is_decided(tuning.trials[index], tuning.baseline, calls)
    return el(
        "div",
        prose(words.verdict(tuning, index, calls), f"p.verdict.{'hit' if is_gain else 'plain'}"),
        el("p.dim", words.basis(tuning, index, calls)),
        *(_code(tuning.trials[index]) if is_gain else ()),
        data_stop=stop,
        data_winner=index,
        hidden="hidden" * (not is_shown),
    )


def _kind(trial: Trial, tuning: Tuning) -> str:
    is_best = trial is tuning.best and tunings.is_sound(trial)
    kind = (
        "sound" if tunings.is_allowed(trial, tuning) else "unsound" if trial.problem else "traded"
    )
    return kind + ".winner" * is_best


def _chart(tuning: Tuning) -> Child:
    """Compile time against call time. A line joins the trials that no other beats in both."""
    timed = [each for each in tuning.trials if each.seconds and each.compile_seconds is not None]
    if len(timed) < 2:
        return None
    longest = max(each.compile_seconds or 0 for each in timed) or 1.0
    times = [each.seconds or 1.0 for each in timed]
    low, high = min(times) / 1.03, max(times) * 1.03

    def x(trial: Trial) -> float:
        return 100 * (trial.compile_seconds or 0) / longest

    def y(trial: Trial) -> float:
        return 100 * math.log((trial.seconds or low) / low) / math.log(high / low)

    points = (
        el(
            f"button.point.{_kind(trial, tuning)}",
            str(index + 1),
            type="button",
            style=f"left:{x(trial):.1f}%;bottom:{y(trial):.1f}%",
            title=trial.name,
            data_trial=index,
        )
        for index, trial in enumerate(tuning.trials)
        if trial in timed
    )
    ticks = [
        *(
            el("span.tick.y", precise(low * (high / low) ** s), style=f"bottom:{s:.0%}")
            for s in _AT
        ),
        *(
            el("span.tick.x", duration(longest * s) if s else "0", style=f"left:{s:.0%}")
            for s in _AT
        ),
    ]
    return el(
        ".scatter",
        el("span.axis.y", "time per call (log scale)"),
        el(".plot", *_steps(tunings.frontier(tuning), x, y), *ticks, *points),
        el(
            "span.axis.x",
            ("compile time. The line joins the trials that no other beats on both axes."),
        ),
    )


_AT = (0, 0.5, 1)


def _steps(
    frontier: list[Trial], x: Callable[[Trial], float], y: Callable[[Trial], float]
) -> Iterator[Element]:
    for one, other in pairwise(frontier):
        box = f"left:{x(one):.1f}%;width:{x(other) - x(one):.1f}%;"
        yield el("span.step", style=f"{box}bottom:{y(other):.1f}%;height:{y(one) - y(other):.1f}%")


def _table(tuning: Tuning) -> Element:
    def row(index: int, trial: Trial) -> Element:
        *texts, result = words.cells(trial, tuning)
        values = trial.compile_seconds, trial.seconds, 1 / (trial.seconds or math.inf)
        numbers = (
            el("td.cost", text, data_value=value or 0)
            for text, value in zip(texts, (*values, trial.peak_bytes, trial.error), strict=True)
        )
        number = el(f"span.point.{_kind(trial, tuning)}", str(index + 1), data_trial=index)
        name = el("button.link", prose(trial.name), type="button")
        outcome = chip(trial.verdict if trial.verdict == "wrong" else "failed", "error")
        return el(
            "tr",
            el("td", el(".named", number, name), data_value=index),
            *numbers,
            el("td", outcome if trial.problem else prose(result), data_value=result, title=result),
            data_trial=index,
        )

    head = (el("th", el("button.sort", name, type="button")) for name in words.COLUMNS)
    body = el("tbody", *(row(*each) for each in enumerate(tuning.trials)))
    return el("table.table.trials", el("thead", el("tr", *head)), body)


def _details(tuning: Tuning, index: int) -> Element:
    trial = tuning.trials[index]
    return el(
        ".details" + ".winner" * (index == tuning.chosen != 0),
        el(".heading.topic", el("h4", prose(f"{index + 1}. {trial.name}"))),
        prose(f"{trial.problem[0].upper()}{trial.problem[1:]}.", "p") if trial.problem else None,
        el(".own", *_code(trial)),
        *_kernels(trial, tuning.baseline),
        data_details=index,
        hidden="hidden" * (index != tuning.chosen),
    )


def _code(trial: Trial) -> list[Element]:
    return [pasteable(trial.code), *(prose(f"Condition: {e}", "p") for e in trial.conditions)]


def _kernels(trial: Trial, baseline: Trial) -> list[Child]:
    if not trial.kernels:
        return []
    ours, theirs = trial.kernels, baseline.kernels
    if trial is baseline or not theirs:
        own: list[list[Child]] = [[el("code", name), str(count)] for name, count in ours.items()]
        return [table(["kernel", "launches"], own, _MOST_KERNELS)]
    changed = [name for name in {**theirs, **ours} if ours.get(name) != theirs.get(name)]
    launches = f"{counted(sum(ours.values()), 'kernel')} per call"
    if not changed:
        return [el("p.dim", f"It launches the same {launches} as trial 1.")]
    rows: Iterator[list[Child]] = (
        [
            el(
                "code", el("del" if name not in ours else "span" if name in theirs else "ins", name)
            ),
            *(str(side.get(name, "none")) for side in (theirs, ours)),
        ]
        for name in changed
    )
    return [
        el(
            "p.dim",
            f"It launches {launches}, and trial 1 launches {sum(theirs.values())}. These differ:",
        ),
        table(["kernel", "trial 1", "this trial"], rows, _MOST_KERNELS),
    ]


def _serving(tuning: Tuning) -> Iterator[Child]:
    if tuning.warm_up:
        yield el(".heading.topic", el("h4", "Warm-up calls that build every graph"))
        yield pasteable(tuning.warm_up)
    if tuning.restarts:
        yield el(".heading.topic", el("h4", "The warm-up in a new process"))
        rows = (
            [each.name, each.problem or duration(each.seconds or 0)] for each in tuning.restarts
        )
        yield table(["start", "warm-up"], rows)
    if (quickest := words.quickest_restart(tuning)) and quickest.code:
        yield pasteable(quickest.code)
