"""A recording as a short text."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from inspector.analysis.findings import findings
from inspector.analysis.profiles import profiles
from inspector.analysis.units import amount, counted, precise
from inspector.model import Break, Compilation, Finding, Journal, Outcome, Profile, Repair, Timing
from inspector.model.checks import Verdict, Watched, workaround_heading
from inspector.observe.privacy import shorten
from inspector.text import Trimmer
from inspector.views import repairs, tunings, wording
from inspector.views.lanes import Lane, Segment, lanes

T = TypeVar("T")

_MOST_FINDINGS = 8
_MOST_ITEMS = 5
_MOST_PROFILES = 2
_MOST_EVENTS = 3
_MOST_TIMINGS = 5
_MOST_CODE_LINES = 8
_LEFT_OUT = (
    "Long lists are shortened here. The recording's attributes, such as `findings` and "
    "`compilations`, have every item."
)
_WORST_LAST = (Verdict.EQUAL, Verdict.ROUNDING, Verdict.NOT_COMPARED, Verdict.WRONG)


def report(
    journal: Journal, trimmer: Trimmer | None = None, found: list[Finding] | None = None
) -> str:
    """The totals, then the findings, calls, compilations, graph breaks and notes.

    Each section shows its worst items and counts the rest. `found` saves working out the findings.
    """
    is_for_python = trimmer is None
    trimmer = trimmer or Trimmer()
    section = partial(_section, trimmer)
    setting = wording.setting(journal)
    sections = [
        [wording.totals(journal) + (f" ({setting})" if setting else ""), *_extent(journal)],
        [tunings.report(journal, trimmer)] if journal.tunings else [],
        [wording.job_split(job), wording.job_verdict(job)] if (job := journal.job) else [],
        findings_section("Findings", findings(journal) if found is None else found, trimmer),
        [] if journal.tunings else _repair(journal.repair, trimmer),
        section(
            "Profiles",
            profiles(journal),
            partial(_profile, trimmer=trimmer),
            lambda rest: counted(len(rest), "more profile"),
            most=_MOST_PROFILES,
        ),
        section(
            "Checks",
            journal.watched,
            _watched,
            lambda rest: _by_kind("check", [each.verdict for each in rest]),
            lambda watched: _WORST_LAST.index(watched.verdict),
        ),
        section("Calls", lanes(journal), partial(_lane, trimmer=trimmer), _other_lanes, _misses),
        section(
            "Compilations",
            journal.compilations,
            _compilation,
            _other_compilations,
            lambda compilation: (bool(compilation.error), compilation.seconds),
        ),
        section(
            "Graph breaks",
            journal.breaks,
            _break,
            lambda rest: _by_kind("graph break", [site.kind for site in rest]),
            lambda site: (bool(site.skipped), not site.internal),
        ),
        section(
            "Notes",
            journal.all_notes(),
            lambda note: [note],
            lambda rest: counted(len(rest), "more note"),
        ),
    ]
    if journal.tunings and not journal.calls:
        # The rest is about the baseline's compile, which the user never made.
        sections = sections[1:4]
    if is_for_python and trimmer.has_cut:
        sections.append([_LEFT_OUT])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def brief(journal: Journal, found: list[Finding]) -> list[str]:
    """The totals and the worst finding, for the end of `inspector run`."""
    if wording.is_empty(journal):
        return [wording.EMPTY]
    lines = [wording.totals(journal), *_extent(journal)]
    if journal.job:
        lines += [wording.job_split(journal.job), wording.job_verdict(journal.job)]
    if journal.watched:
        verdicts = _tally(each.verdict for each in journal.watched)
        lines.append(f"Functions checked against eager mode: {verdicts}")
    if not found:
        return [*lines, "No findings."]
    message, *advice = _finding(found[0], Trimmer())
    lines += [f"Finding 1 of {len(found):,}: {message}", *(f"  {line}" for line in advice)]
    return [row for line in lines for row in line.split("\n")]


def findings_section(title: str, found: Sequence[Finding], trimmer: Trimmer) -> list[str]:
    shown, rest = trimmer.split(found, _MOST_FINDINGS)
    lines = [line for finding in shown for line in _indented(_finding(finding, trimmer))]
    if rest:
        lines.append(f"  … and {_by_kind('finding', [finding.kind for finding in rest])}")
    return [title, *lines] if lines else []


def proof_section(repair: Repair, trimmer: Trimmer) -> list[str]:
    """The patch and its measurements. Empty if there is no patch."""
    if not (repair.patch and repair.proof):
        return []
    figures = (f"{name}: {old} → {new}" for name, old, new in repairs.figures(repair.proof))
    return [*trimmer.patch(repair.patch), "", *figures, repairs.compared(repair.proof)]


def skipped_functions(repair: Repair, trimmer: Trimmer) -> list[str]:
    lines = trimmer.first(repairs.skipped(repair), _MOST_ITEMS, "functions that were skipped")
    return list(map(trimmer.line, lines))


def _section(
    trimmer: Trimmer,
    title: str,
    items: Sequence[T],
    describe: Callable[[T], Iterable[str]],
    count: Callable[[list[T]], str],
    badness: Callable[[T], Any] | None = None,
    most: int = _MOST_ITEMS,
) -> list[str]:
    shown, rest = trimmer.split(items, most, badness)
    lines = [line for item in shown for line in _indented(map(trimmer.line, describe(item)))]
    if rest:
        lines.append(f"  … and {count(rest)}")
    return [title, *lines] if lines else []


def _indented(lines: Iterable[str]) -> list[str]:
    head, *rest = lines
    return [f"  {head}", *(f"    {line}" for line in rest)]


def _extent(journal: Journal) -> list[str]:
    """The totals other than calls."""
    if wording.is_empty(journal) or not journal.calls:
        return []
    calls = [run.call for run in journal.calls.runs]
    parts = [
        counted(len({call.function for call in calls}), "function"),
        counted(len(journal.compilations), "compilation"),
        counted(len(journal.breaks), "graph break"),
    ]
    if ranks := {call.rank for call in calls} - {None}:
        parts.append(counted(len(ranks), "rank"))
    return [", ".join(parts)]


def _tally(kinds: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in Counter(kinds).most_common())


def _by_kind(noun: str, kinds: Sequence[str]) -> str:
    return f"{counted(len(kinds), f'more {noun}')}: {_tally(kinds)}"


def _misses(lane: Lane) -> tuple[int, int]:
    """The calls that raised, and those that were not cache hits."""
    counts: Counter[Outcome] = Counter()
    for run in lane.runs:
        counts[run.call.outcome] += run.count
    return counts[Outcome.ERROR], counts.total() - counts[Outcome.HIT]


def _other_lanes(rest: list[Lane]) -> str:
    runs = [run for lane in rest for run in lane.runs]
    per_rank = ", counted once per rank" if any(run.call.rank is not None for run in runs) else ""
    outcomes = ", ".join(wording.tally(runs).values())
    return f"{counted(len(rest), 'more function')}{per_rank}: {outcomes}"


def _other_compilations(rest: list[Compilation]) -> str:
    seconds = sum(compilation.seconds for compilation in rest)
    took = f": {wording.duration(seconds)} in total" if seconds else ""
    return counted(len(rest), "more compilation") + took


def _finding(finding: Finding, trimmer: Trimmer) -> list[str]:
    """The advice is not wrapped or shortened, so that its code can be copied."""
    cost = f" (cost: {wording.duration(finding.seconds)})" if finding.seconds else ""
    advice = [trimmer.code(repairs.advice(finding))] if finding.fix else []
    code = trimmer.first(finding.code.splitlines(), _MOST_CODE_LINES, "lines of code")
    advice += (f"    {trimmer.code(line)}" for line in code)
    rejected = trimmer.first(map(repairs.rejection, finding.rejected), 3, "rejected edits")
    return [trimmer.line(finding.message) + cost, *advice, *map(trimmer.line, rejected)]


def _repair(repair: Repair | None, trimmer: Trimmer) -> list[str]:
    if repair is None:
        return []
    skipped = skipped_functions(repair, trimmer)
    if not (repair.patch and repair.proof):
        return [f"No patch. {repair.note}", *(f"  {line}" for line in skipped)]
    lines = [*proof_section(repair, trimmer), repair.note, *skipped]
    return [
        f"Proven fix. {repairs.verdict(repair.proof)}",
        *(f"  {line}" for line in lines if line),
    ]


def _watched(watched: Watched) -> Iterator[str]:
    yield f"{watched.verdict}: {wording.compared_calls(watched)}"
    if watched.verdict == "rounding" and watched.message:
        yield watched.message
    if watched.workaround:
        yield f"{workaround_heading(watched.workaround_cost)}:"
        yield from (f"  {line}" for line in watched.workaround.split("\n"))


def _profile(profile: Profile, trimmer: Trimmer) -> Iterator[str]:
    yield wording.verdict(profile)
    yield from filter(None, ["; ".join(wording.profile_facts(profile)), profile.note])
    for noun in ("line", "module", "op", "kernel"):
        timings = (_timing(noun, timing) for timing in getattr(profile, f"{noun}s"))
        yield from trimmer.first(timings, _MOST_TIMINGS, f"{noun}s")
    if any(each.is_estimate for each in (*profile.lines, *profile.modules, *profile.ops)):
        yield wording.ESTIMATES
    for part in profile.outside:
        yield f"outside kernels: {wording.OVERHEADS[part.kind]}: {precise(part.seconds)}"
    memory = {"at peak memory": profile.at_peak, "saved for backward": profile.saved_for_backward}
    for title, found in memory.items():
        lines = (
            f"{title}: {amount(each.bytes)} from {each.layer or each.location or 'no source line'}"
            for each in found
        )
        yield from trimmer.first(lines, 3, f"lines with memory {title.removesuffix(' memory')}")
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
        f"{amount(timing.bytes)} moved" if timing.bytes and is_kernel else "",
        amount(timing.flops, "FLOP") if timing.flops and is_kernel else "",
        f"{timing.of_limit:.0%} of the {timing.limit} limit" if timing.of_limit is not None else "",
    ]
    code = f" ({shorten(at.code, 50)})" if at and at.code and noun == "line" else ""
    if timing.layer and noun == "line":
        return f"{shorten(timing.layer)}: {', '.join(filter(None, facts))}"
    return f"{noun}: {shorten(timing.name)}{code}: {', '.join(filter(None, facts))}"


def _lane(lane: Lane, trimmer: Trimmer) -> Iterator[str]:
    yield f"{lane.name}: {', '.join(wording.tally(lane.runs).values())}"
    events = [each for each in lane.segments if each.call.causes or each.call.error]
    shown, rest = trimmer.split(events, _MOST_EVENTS, lambda segment: bool(segment.call.error))
    for segment in shown:
        yield from trimmer.first(_event(segment), _MOST_EVENTS, "causes in this call")
    if rest:
        calls = counted(sum(segment.count for segment in rest), "more call")
        yield f"… and {calls} with a cache miss or an error"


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
        f"compile time {wording.duration(compilation.seconds)}" if compilation.seconds else "",
        wording.disk_cache(compilation.disk_cache),
        "failed" if compilation.error else "",
    ]
    if compilation.timings:
        phase = max(compilation.timings, key=compilation.timings.__getitem__)
        facts.insert(1, f"slowest phase {phase}")
    name = wording.lane_name(compilation.function, compilation.rank)
    yield ": ".join(filter(None, [f"{compilation.id} {name}", ", ".join(filter(None, facts))]))
    if compilation.symbols:
        symbols = ", ".join(f"{name} = {size}" for name, size in compilation.symbols.items())
        yield shorten(f"dynamic sizes: {symbols}", 160)


def _break(site: Break) -> Iterator[str]:
    where = f" at {site.location}" if site.location else ""
    culprit = f" in {site.culprit}" if site.culprit else ""
    known_as = f" ({site.id})" if site.id else ""
    yield f"{site.kind}{culprit}{where}: {wording.first_line(site.reason)}{known_as}"
    if site.location and site.location.code:
        yield site.location.code
    if site.skipped:
        yield f"All of {site.skipped} runs uncompiled because of it."
