"""The Profile tab."""

from collections.abc import Sequence

from inspector.analysis.profiles import profiles
from inspector.analysis.units import amount, precise
from inspector.model import Allocation, Job, Journal, Profile, Timing
from inspector.observe.cells import as_typed
from inspector.observe.privacy import shorten
from inspector.views import wording
from inspector.views.graph.heat import percent
from inspector.views.markup import (
    Child,
    Element,
    button,
    chip,
    el,
    fold,
    left_out,
    linked_place,
    message,
    place,
    prose,
    table,
)
from inspector.views.panels.base import Tab

_MOST_PROFILES, _MOST_BARS, _MOST_KERNELS = 20, 200, 300
_BARS_OPEN = 8


def _count(journal: Journal) -> int:
    """A live recording is counted often, so its profiles are not worked out for that."""
    return len(journal.profiles) or int(bool(journal.samples and len(journal.calls) > 1))


@Tab(
    "profile",
    15,
    _count,
    scope="recording",
    optional=True,
    group="Speed",
    shows_count=False,
    about="Run time and memory, by line and by kernel",
)
def profile(journal: Journal) -> list[Element]:
    found = profiles(journal)
    nothing = "Nothing was timed. Use `%%inspect --profile` or `inspector.profile`."
    cards = [_job(journal.job)] if journal.job else []
    cards += (_card(each, journal) for each in found[:_MOST_PROFILES])
    return cards + left_out(found, _MOST_PROFILES, "profile") or [message(nothing)]


def _job(job: Job) -> Element:
    parts = [Timing(name, None, seconds) for name, seconds in wording.job_parts(job).items()]
    return el(
        ".card",
        prose(wording.job_verdict(job), "p.verdict.plain"),
        el(".heading.topic", el("h4", f"Where the job's {precise(job.seconds)} went")),
        *_bars(parts, "part", Journal()),
    )


def _card(profile: Profile, journal: Journal) -> Element:
    is_paired = profile.speedup is not None
    tone = (
        "plain"
        if not is_paired or profile.is_tie
        else "hit"
        if profile.break_even is not None
        else "eager"
    )
    facts = wording.profile_facts(profile)
    facts += [] if is_paired else ["`inspector.profile` also measures eager mode"]
    outside = [Timing(wording.OVERHEADS[each.kind], None, each.seconds) for each in profile.outside]
    has_eager_lines = any(each.eager_seconds is not None for each in profile.lines)
    legend = el(
        "span.legend",
        el("span", el("span.swatch.compiled"), "compiled"),
        el("span", el("span.swatch.estimated"), "≈ estimated", title=wording.ESTIMATES)
        if any(each.is_estimate for each in (*profile.lines, *profile.modules, *profile.ops))
        else None,
        el("span", el("span.swatch.uncompiled"), "eager") if has_eager_lines else None,
    )
    lines = sorted([*profile.lines, *outside], key=lambda each: -_longer(each))
    return el(
        ".card",
        prose(wording.verdict(profile), f"p.verdict.{tone}"),
        el("p.dim", *[part for fact in facts for part in (" · ", prose(fact, "span.fact"))][1:]),
        prose(profile.note, "p.note") if profile.note else None,
        el(".heading.topic", el("h4", "Time by line"), legend) if lines else None,
        *_bars(lines, "line", journal),
        fold("By module", *_bars(profile.modules, "module", journal)) if profile.modules else None,
        fold("By Op", *_bars(profile.ops, "Op", journal)) if profile.ops else None,
        *_backends(profile),
        *_memory(profile),
        *_kernels(profile.kernels, profile.seconds or 0.0),
    )


def _backends(profile: Profile) -> list[Child]:
    rows: list[list[Child]] = [
        [
            el("span", el("b", each.name), " ", chip("in use") if each.in_use else None),
            el("code", each.mode),
            *wording.backend_cells(each),
        ]
        for each in profile.backends
    ]
    head = ["backend", "mode", "compile", "one call", "vs the Python backend", "fastest for"]
    advice = wording.backend_advice(profile)
    parts = [el(".heading.topic", el("h4", "Backends")), advice and prose(advice, "p")]
    return [*parts, table(head, rows)] if rows else []


def _longer(timing: Timing) -> float:
    return max(timing.seconds or 0, timing.eager_seconds or 0)


def _bars(timings: Sequence[Timing], noun: str, journal: Journal) -> list[Element]:
    longest = max(map(_longer, timings), default=0) or 1

    def bar(parts: dict[str, float], text: str, hint: str) -> Element:
        """`parts` holds the seconds to draw in each style."""
        swatches = (
            el(f"span.swatch.{style}", style=f"width:calc((100% - 84px) * {part / longest:.4f})")
            for style, part in parts.items()
        )
        return el(".measure", *swatches, el("span.cost", text), title=hint)

    def compiled(timing: Timing) -> Child:
        if timing.seconds is None:
            return None
        if not timing.is_estimate:
            text = precise(timing.seconds) if timing.seconds else "none"
            return bar({"compiled": timing.seconds}, text, "compiled")
        shared = timing.seconds * timing.estimated
        parts = {"compiled": timing.seconds - shared} if timing.estimated < 0.99 else {}
        hint = f"{precise(shared)} of it is an estimated share of fused kernels"
        return bar(parts | {"estimated": shared}, wording.time_of(timing), hint)

    def eager(seconds: float | None) -> Child:
        if seconds is None:
            return None
        return bar({"uncompiled": seconds}, precise(seconds) if seconds else "none", "eager")

    rows = [
        el(".pair", _label(each, journal), el("div", compiled(each), eager(each.eager_seconds)))
        for each in timings[:_MOST_BARS]
    ]
    if len(rows) <= _BARS_OPEN + 1:
        return rows
    title = wording.counted(len(timings) - _BARS_OPEN, f"more {noun}")
    more = fold(title, *rows[_BARS_OPEN:], *left_out(timings, _MOST_BARS, noun))
    return [*rows[:_BARS_OPEN], more]


def _label(timing: Timing, journal: Journal) -> Element:
    at, compilation = timing.location, journal.compilation(timing.compilation)
    if timing.layer:
        return el(".what", el("code", timing.layer))
    if at is None or timing.name != str(at):
        return el(".what", el("code" if compilation and at else "span.dim", timing.name))
    code = el("code", shorten(as_typed(at.code), 90)) if at.code else None
    return el(".what", linked_place(at, compilation), " ", code)


def _memory(profile: Profile) -> list[Child]:
    if not profile.memory:
        return []
    top = max(*profile.memory, *profile.eager_memory, 1)
    charts = [
        el(
            ".side",
            el(".dim", f"{name}: peak {amount(max(totals))}"),
            el(
                ".chart",
                *(el(f"span.{style}", style=f"height:{100 * each / top:.1f}%") for each in totals),
                role="img",
                aria_label=f"Memory over the {name} call",
            ),
        )
        for name, style, totals in (
            ("compiled", "compiled", profile.memory),
            ("eager", "uncompiled", profile.eager_memory),
        )
        if totals
    ]
    saved, theirs = (
        sum(each.bytes for each in profile.saved_for_backward),
        profile.eager_saved_bytes,
    )
    beside = "" if theirs is None else f", eager {amount(theirs)}"
    return [
        el(".heading.topic", el("h4", "Memory over the call")),
        el(".sides", *charts),
        _allocations("Alive at the peak", profile.at_peak),
        _allocations(f"Saved for backward: {amount(saved)}{beside}", profile.saved_for_backward),
    ]


def _allocations(title: str, found: Sequence[Allocation]) -> Child:
    rows = (
        [
            each.layer or place(each.location) or "no source line",
            el("code", shorten(each.location.code, 80))
            if each.location and not each.layer
            else None,
            f"{each.count:,}",
            amount(each.bytes),
        ]
        for each in found
    )
    return fold(title, table(["allocated at", "", "buffers", "size"], rows, 40)) if found else None


def _kernels(kernels: Sequence[Timing], whole: float) -> list[Child]:
    # The machine is measured only once the recording has ended.
    has_limits = any(each.of_limit is not None for each in kernels)
    are_nodes = all(each.stage == "rewritten" for each in kernels)

    def number(value: float | None, text: str) -> Element:
        return el("td.cost", text if value is not None else "", data_value=value or 0)

    def row(kernel: Timing) -> Element:
        seconds, share = kernel.seconds or 0.0, kernel.of_limit
        at = {"compilation": kernel.compilation, "stage": kernel.stage, "node": kernel.name}
        link = button("link", at, shorten(kernel.name, 44), title=kernel.name, data_tab="graph")
        side = el("span.dim", " backward") if kernel.stage == "backward_kernels" else None
        return el(
            "tr",
            el("td", link, side, data_value=kernel.name),
            el(
                "td",
                kernel.layer or place(kernel.location),
                data_value=kernel.layer or kernel.location,
            ),
            number(seconds, f"{precise(seconds)} · {percent(seconds / (whole or 1))}"),
            None if are_nodes else number(kernel.bytes, amount(kernel.bytes or 0)),
            None if are_nodes else number(kernel.flops, amount(kernel.flops or 0, "").strip()),
            number(share, f"{percent(share or 0)} of {kernel.limit}") if has_limits else None,
        )

    names = ["node" if are_nodes else "kernel", "main source line", "time"]
    names += [] if are_nodes else ["bytes", "FLOPs"]
    names += ["of this machine's limit"] * has_limits
    head = (
        el("th", el("button.sort", name, type="button"), aria_sort="descending" * (name == "time"))
        for name in names
    )
    body = el("tbody", *map(row, kernels[:_MOST_KERNELS]))
    hidden = len(kernels) - _MOST_KERNELS
    more = message(f"… and {hidden:,} faster ones") if hidden > 0 else None
    listed = el("table.table.kernels", el("thead", el("tr", *head)), body)
    title = el("h4", "Nodes" if are_nodes else "Kernels")
    return [el(".heading.topic", title), listed, more] if kernels else []
