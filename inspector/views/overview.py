"""The top of the dashboard: totals, lanes, and what one call changed."""

import math
import time
from collections.abc import Sequence

from inspector.model import Call, Cause, CauseKind, Compilation, Journal, Outcome
from inspector.observe.privacy import shorten
from inspector.views import wording
from inspector.views.lanes import Lane, Segment
from inspector.views.markup import (
    Child,
    Element,
    button,
    chip,
    el,
    fold,
    left_out,
    linked_place,
    prose,
    table,
)

_MOST_LANES = 200
_FIRST_SEGMENTS, _LAST_SEGMENTS = 12, 36
_MOST_LINKED = 24


def summary(journal: Journal, static: bool = False) -> list[Element]:
    """A `static` one may be read long after, and so never says that it is live."""
    # A break is seen before the compile that meets it has ended.
    is_starting = journal.compiling and not (len(journal.calls) or journal.compilations)
    if wording.is_empty(journal) or is_starting:
        head, rest = wording.empty_text(journal)
        example = "@torch.compile\ndef wave(signal):\n    return signal.sin() + 1\n\n"
        example += "wave(torch.ones(4))"
        is_stuck = rest == wording.HOW_TO_START
        top = el(
            ".empty",
            el("b", head),
            prose(rest, "p.dim"),
            el("pre.pre", example) if is_stuck else None,
        )
    else:
        outcomes = wording.tally(list(journal.calls.runs))
        top = el(
            ".totals",
            el("b", wording.headline(journal)),
            *(chip(text, outcome) for outcome, text in outcomes.items()),
            _open_mark(static) if journal.live else None,
            el("span.dim.end", wording.setting(journal)),
        )
    now = time.monotonic()
    compiling = [
        el(".compiling", el("span.spinner"), "Compiling ", el("code", name), f" for {seconds} s")
        for name, began in ({} if static else dict(journal.compiling)).items()
        for seconds in [int(now - began)]
    ]
    notes = [prose(note, "p.note") for note in journal.notes]
    if len(notes) > 2:
        notes = [fold(wording.counted(len(notes), "note"), *notes)]
    return [top, el("div", *compiling, role="status"), el(".notes", *notes)]


def _open_mark(static: bool) -> Element:
    return chip("so far") if static else chip("● live", "plain.live")


def built_by(journal: Journal) -> dict[str, int]:
    """The index of the first call that each compilation took part in, by its id."""
    first: dict[str, int] = {}
    for run in list(journal.calls.runs):
        for compilation in run.call.compilations:
            first.setdefault(compilation.id, run.first)
    return first


def lane_rows(lanes: Sequence[Lane], journal: Journal) -> list[Element]:
    first_calls = built_by(journal)
    rows = [_row(lane.name, _segments(lane, first_calls)) for lane in lanes[:_MOST_LANES]]
    if len(lanes) > _MOST_LANES:
        rows.append(_row("…", [el("span.dim", f"{len(lanes) - _MOST_LANES:,} more functions")]))
    # Entries that no recorded call ran, as from `peek`, must be reachable too.
    idle: dict[str, list[Element]] = {}
    for each in list(journal.compilations):
        if each.id not in first_calls:
            tone = "error" if each.error else "recompile" if each.causes else "compile"
            entry = button(f"segment.{tone}", {"compilation": each.id}, each.id, data_entry=each.id)
            idle.setdefault(wording.lane_name(each.function, each.rank), []).append(entry)
    if not journal.compiling:
        suffix = " (not called)" if lanes else ""
        rows += [_row(name + suffix, _latest(entries)) for name, entries in idle.items()]
    return rows


def _latest(entries: list[Element]) -> list[Element]:
    earlier = len(entries) - _LAST_SEGMENTS
    mark = [el("span.segment.plain", f"… {earlier:,} earlier …")] if earlier > 0 else []
    return [*mark, *entries[-_LAST_SEGMENTS:]]


def _row(name: str, segments: list[Element]) -> Element:
    track = el(".track", *segments, role="group", aria_label=f"Calls of {name}")
    return el(".lane", el("span.lane-name", name, title=name), track)


def _segments(lane: Lane, first_calls: dict[str, int]) -> list[Element]:
    segments = lane.segments
    if len(segments) <= _FIRST_SEGMENTS + _LAST_SEGMENTS + 1:
        return [_segment(each, first_calls) for each in segments]
    hidden = segments[_FIRST_SEGMENTS:-_LAST_SEGMENTS]
    outcomes = wording.tally(run for segment in hidden for run in segment.runs)
    return [
        *(_segment(each, first_calls) for each in segments[:_FIRST_SEGMENTS]),
        el("span.segment.plain", f"… {', '.join(outcomes.values())} …"),
        *(_segment(each, first_calls) for each in segments[-_LAST_SEGMENTS:]),
    ]


def featured(call: Call, index: int, first_calls: dict[str, int]) -> str | None:
    """The id of the compilation to show for a call: the one that explains its outcome."""
    built = [each for each in call.compilations if first_calls.get(each.id) == index]
    telling = [each for each in built if each.error] or [each for each in built if each.causes]
    return next((each.id for each in telling or built or call.compilations), None)


def _segment(segment: Segment, first_calls: dict[str, int]) -> Element:
    outcome, count = segment.call.outcome, segment.count
    shown = featured(segment.call, segment.first, first_calls)
    if segment.builds:
        label = f"{outcome} {shown}" if shown else str(outcome)
    else:
        label = f"{outcome} × {count:,}" if count > 1 else str(outcome)
    hint = f"Call {segment.first + 1:,}: {outcome}" + (f" × {count:,}" if count > 1 else "")
    return button(
        f"segment.{outcome}",
        {"call": segment.first, "compilation": shown},
        label,
        title=hint,
        aria_label=hint,
        data_call=segment.first,
        style=None if segment.builds else f"flex-grow:{math.sqrt(count):.1f}",
    )


def call_details(call: Call, index: int, segment: Segment) -> list[Element]:
    count = segment.count
    verb = {
        Outcome.COMPILE: "compiled",
        Outcome.RECOMPILE: "recompiled",
        Outcome.HIT: "hit the cache",
        Outcome.EAGER: "ran eagerly",
        Outcome.ERROR: "raised",
    }[call.outcome]
    label = " to launch, without waiting for the device" * call.is_launch_time
    facts = [f"took {wording.duration(call.seconds)}{label}"] if call.seconds else []
    if count > 1:
        mean = (
            f", {wording.duration(segment.seconds / count)} on average" if segment.seconds else ""
        )
        facts.append(f"one of {count:,} similar calls{mean}")
    if segment.builds:
        built = [each.seconds for each in call.compilations if each.is_native and each.seconds]
        facts += [f"{wording.duration(seconds)} of building and compiling" for seconds in built]
        facts += dict.fromkeys(wording.disk_cache(each.disk_cache) for each in call.compilations)
    entries = segment.compilations
    links = [
        button("chip.plain", {"call": index, "compilation": each.id}, each.id, data_entry=each.id)
        for each in entries[:_MOST_LINKED]
    ]
    links += left_out(entries, _MOST_LINKED, "graph")
    heading = el(
        ".heading",
        el("span", el("b", f"Call {index + 1:,} "), el("code", call.function), f" {verb}"),
        el("span.dim", " · ".join(filter(None, facts))),
        el("span.chips", el("span.dim", "graphs"), *links) if len(entries) > 1 else None,
    )
    error = [el("pre.pre.failure", call.error)] if call.error else []
    return [heading, *error, *causes_table(call.causes, call.compilations)]


def causes_table(causes: Sequence[Cause], compilations: Sequence[Compilation]) -> list[Element]:
    rows: list[list[Child]] = []
    for cause in causes:
        if cause.kind in (CauseKind.OTHER, CauseKind.UNKNOWN):
            subject = prose(cause.sentence)
        else:
            subject = prose(cause.subject(article=""))
        subject[1]["title"] = shorten(cause.guard, 400)
        owner = next((each for each in compilations if cause in each.causes), None)
        where = linked_place(cause.location, owner)
        rows.append([subject, cause.before, el("b", cause.after), where])
    return [el(".causes", table(["changed", "was", "now", "read at"], rows, 40))] if rows else []
