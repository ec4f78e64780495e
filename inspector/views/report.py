"""A recording as a short text."""

from collections.abc import Iterator

from inspector.analysis.findings import findings
from inspector.analysis.profiles import profiles
from inspector.analysis.units import amount, precise
from inspector.model import Break, Compilation, Finding, Journal, Outcome, Profile, Repair, Timing
from inspector.model.checks import Watched, workaround_heading
from inspector.observe.privacy import shorten
from inspector.views import repairs, tunings, wording
from inspector.views.lanes import Lane, Segment, lanes

_MOST_ITEMS = 12
_MOST_EVENTS = 6
_MOST_TIMINGS = 5


def report(journal: Journal) -> str:
    """Totals, findings, what each function's calls did and why, graph breaks and notes."""
    setting = wording.setting(journal)
    sections = [
        [wording.totals(journal) + (f" ({setting})" if setting else "")],
        [tunings.report(journal)] if journal.tunings else [],
        [wording.job_split(job), wording.job_verdict(job)] if (job := journal.job) else [],
        _section("Findings", [_finding(each) for each in findings(journal)]),
        [] if journal.tunings else _repair(journal.repair),
        _section("Profiles", [list(_profile(each)) for each in profiles(journal)]),
        _section("Checks", [list(_watched(each)) for each in journal.watched]),
        _section("Calls", [list(_lane(lane)) for lane in lanes(journal)]),
        _section("Compilations", [list(_compilation(each)) for each in journal.compilations]),
        _section("Graph breaks", [list(_break(site)) for site in journal.breaks]),
        _section("Notes", [[note] for note in journal.all_notes()]),
    ]
    if journal.tunings and not journal.calls:
        # The rest is about the baseline's compile, which the user never made.
        sections = sections[1:4]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _section(title: str, items: list[list[str]]) -> list[str]:
    if not items:
        return []
    lines = [title]
    for head, *rest in items[:_MOST_ITEMS]:
        lines += [f"  {head}", *(f"    {line}" for line in rest)]
    if len(items) > _MOST_ITEMS:
        lines.append(f"  … and {len(items) - _MOST_ITEMS:,} more")
    return lines


def _finding(finding: Finding) -> list[str]:
    cost = f" ({wording.duration(finding.seconds)})" if finding.seconds else ""
    advice = [repairs.advice(finding)] if finding.fix else []
    return [finding.message + cost, *advice, *map(repairs.rejection, finding.rejected)]


def _repair(repair: Repair | None) -> list[str]:
    if repair is None:
        return []
    if not (repair.patch and repair.proof):
        return [f"No patch. {repair.note}", *(f"  {each}" for each in repairs.skipped(repair))]
    lines = [
        *repairs.proof_lines(repair.patch, repair.proof),
        repair.note,
        *repairs.skipped(repair),
    ]
    return [
        f"Proven fix. {repairs.verdict(repair.proof)}",
        *(f"  {each}" for each in lines if each),
    ]


def _watched(watched: Watched) -> Iterator[str]:
    yield f"{watched.verdict}: {wording.compared_calls(watched)}"
    if watched.verdict == "rounding" and watched.message:
        yield watched.message
    if watched.workaround:
        yield f"{workaround_heading(watched.workaround_cost)}:"
        yield from (f"  {line}" for line in watched.workaround.split("\n"))


def _profile(profile: Profile) -> Iterator[str]:
    yield wording.verdict(profile)
    yield from filter(None, ["; ".join(wording.profile_facts(profile)), profile.note])
    for noun in ("line", "module", "op", "kernel"):
        for timing in getattr(profile, f"{noun}s")[:_MOST_TIMINGS]:
            yield _timing(noun, timing)
    if any(each.is_estimate for each in (*profile.lines, *profile.modules, *profile.ops)):
        yield wording.ESTIMATES
    for part in profile.outside:
        yield f"outside: {wording.OVERHEADS[part.kind]}: {precise(part.seconds)}"
    for title, found in (("at the peak", profile.at_peak), ("saved", profile.saved_for_backward)):
        for each in found[:3]:
            made_at = each.layer or each.location or "no source line"
            yield f"{title}: {amount(each.bytes)} from {made_at}"
    for backend in profile.backends:
        compiling, call, agrees, _ = wording.backend_cells(backend)
        times = f"{compiling} to compile, {call} a call, " if call else ""
        yield f"backend: {backend.name}{' (in use)' * backend.in_use}: {times}{agrees}"
    yield from filter(None, [wording.backend_advice(profile)])


def _timing(noun: str, timing: Timing) -> str:
    is_kernel, at = noun == "kernel", timing.location
    facts = [
        "" if timing.seconds is None else wording.time_of(timing),
        f"eager {precise(timing.eager_seconds)}" if timing.eager_seconds and not is_kernel else "",
        amount(timing.bytes) if timing.bytes and is_kernel else "",
        amount(timing.flops, "FLOP") if timing.flops and is_kernel else "",
        f"{timing.of_limit:.0%} of the {timing.limit} limit" if timing.of_limit is not None else "",
    ]
    code = f" ({shorten(at.code, 50)})" if at and at.code and noun == "line" else ""
    if timing.layer and noun == "line":
        return f"{shorten(timing.layer)}: {', '.join(filter(None, facts))}"
    return f"{noun}: {shorten(timing.name)}{code}: {', '.join(filter(None, facts))}"


def _lane(lane: Lane) -> Iterator[str]:
    yield f"{lane.name}: {', '.join(wording.tally(lane.runs).values())}"
    events = [each for each in lane.segments if each.call.causes or each.call.error]
    if len(events) > _MOST_EVENTS:
        for segment in events[: _MOST_EVENTS - 2]:
            yield from _event(segment)
        yield f"… {len(events) - _MOST_EVENTS + 1:,} more"
        events = events[-1:]
    for segment in events:
        yield from _event(segment)


def _event(segment: Segment) -> Iterator[str]:
    call = segment.call
    more = f" and {segment.count - 1:,} more" if segment.count > 1 else ""
    start = f"call {segment.first + 1:,}{more}, {call.outcome}"
    if call.outcome == Outcome.ERROR:
        yield f"{start}: {wording.first_line(call.error)}"
    for cause in call.causes:
        yield f"{start}: {cause}" + (f" ({cause.location})" if cause.location else "")


def _compilation(compilation: Compilation) -> Iterator[str]:
    facts = [
        wording.duration(compilation.seconds) if compilation.seconds else "",
        wording.disk_cache(compilation.disk_cache),
        "failed" if compilation.error else "",
    ]
    if compilation.timings:
        phase = max(compilation.timings, key=compilation.timings.__getitem__)
        facts.insert(1, f"longest in {phase}")
    name = wording.lane_name(compilation.function, compilation.rank)
    yield ": ".join(filter(None, [f"{compilation.id} {name}", ", ".join(filter(None, facts))]))
    if compilation.symbols:
        symbols = ", ".join(f"{name} = {size}" for name, size in compilation.symbols.items())
        yield shorten(f"symbolic: {symbols}", 160)


def _break(site: Break) -> Iterator[str]:
    where = f" at {site.location}" if site.location else ""
    culprit = f" in {site.culprit}" if site.culprit else ""
    known_as = f" ({site.id})" if site.id else ""
    yield f"{site.kind}{culprit}{where}: {wording.first_line(site.reason)}{known_as}"
    if site.location and site.location.code:
        yield site.location.code
    if site.skipped:
        yield f"All of {site.skipped} runs uncompiled because of it."
