"""Phrases that the dashboard and the text report share."""

from collections import Counter
from collections.abc import Iterable

from inspector.analysis.units import OVERHEADS as OVERHEADS
from inspector.analysis.units import amount, precise
from inspector.analysis.units import counted as counted
from inspector.analysis.units import duration as duration
from inspector.model import Job, Journal, Outcome, Profile, Timing, Watched
from inspector.model.calls import Run
from inspector.model.profiles import Backend

EMPTY = "No compiled function was called."
HOW_TO_START = (
    "Call something made by `torch.compile`, `pytensor.function` or `inspector.jit` "
    "inside `%%inspect` or `with inspector.record():`."
)
ESTIMATES = (
    "≈ marks an estimate: a fused kernel's time is measured, but not its split between source "
    "lines."
)

_ORDER = (Outcome.HIT, Outcome.COMPILE, Outcome.RECOMPILE, Outcome.EAGER, Outcome.ERROR)


def tally(runs: Iterable[Run]) -> dict[Outcome, str]:
    """Each outcome that occurred, as a phrase such as `3 hits`."""
    counts: Counter[Outcome] = Counter()
    for run in runs:
        counts[run.call.outcome] += run.count
    return {
        outcome: f"{count:,} eager" if outcome == Outcome.EAGER else counted(count, outcome)
        for outcome in _ORDER
        if (count := counts[outcome])
    }


def is_empty(journal: Journal) -> bool:
    return not (journal.tunings or len(journal.calls) or journal.compilations or journal.breaks)


def empty_text(journal: Journal) -> tuple[str, str]:
    """That there is nothing to show, and what to do about it."""
    if journal.origin == "live" and journal.compiling:
        return "The first call is still running.", ""
    if journal.origin == "live" and journal.live:
        return "Waiting for a compiled call.", "Calls appear here until the recording ends."
    if journal.raised:
        return EMPTY, f"The recorded code ended early, with `{journal.raised}`."
    return {
        "peek": ("Nothing is compiled yet.", "Call it once, then look again."),
        "explore": ("Nothing has run yet.", "Each press of Run adds a call here."),
        "log": ("The log holds no compilation.", ""),
    }.get(journal.origin, (EMPTY, HOW_TO_START))


def headline(journal: Journal) -> str:
    if journal.tunings and not len(journal.calls):
        return counted(sum(len(each.trials) for each in journal.tunings), "trial")
    if journal.origin == "peek" or not len(journal.calls):
        return counted(len(journal.compilations), "compilation")
    return counted(len(journal.calls), "call")


def totals(journal: Journal) -> str:
    """One line without timings, so that it is the same from run to run."""
    if is_empty(journal):
        return " ".join(empty_text(journal)).strip()
    outcomes = ", ".join(tally(journal.calls.runs).values())
    return f"{headline(journal)}: {outcomes}" if outcomes else headline(journal)


def setting(journal: Journal) -> str:
    """The backends, the devices and the time spent compiling."""
    compilations = list(journal.compilations)
    parts = [
        ", ".join(dict.fromkeys(each.backend for each in compilations if each.backend)),
        ", ".join(dict.fromkeys(each.device for each in compilations if each.device)),
    ]
    if seconds := sum(each.seconds for each in compilations if not journal.is_earlier(each)):
        parts.append(f"compile time {duration(seconds)}")
    return " · ".join(filter(None, parts))


def lane_name(function: str, rank: int | None) -> str:
    return function if rank is None else f"{function} · rank {rank}"


def disk_cache(state: str) -> str:
    return {
        "hit": "disk cache hit",
        "miss": "disk cache miss",
        "bypass": "bypassed the disk cache",
    }.get(state, "")


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def verdict(profile: Profile) -> str:
    """What compiling bought, in a sentence."""
    name = (
        f"`{lane_name(profile.function, profile.rank)}`"
        + " with its backward pass" * profile.backward
    )
    if profile.seconds is None:
        return f"{name} could not be timed."
    if profile.speedup is None or profile.eager_seconds is None:
        in_kernels = sum(each.seconds or 0 for each in profile.kernels) / (profile.seconds or 1)
        share = f", {in_kernels:.0%} of it in kernels" * bool(profile.kernels)
        return f"{name} takes {precise(profile.seconds)} per call{share}."
    times = f"{precise(profile.seconds)} vs {precise(profile.eager_seconds)} per call"
    if profile.is_tie:
        return f"{name} is as fast as eager: {times}, which is within measurement noise."
    is_faster = profile.speedup > 1
    ratio = profile.speedup if is_faster else 1 / (profile.speedup or 1e-9)
    return f"{name} is {ratio:.2f}× {'faster' if is_faster else 'slower'} than eager: {times}."


def time_of(timing: Timing) -> str:
    return f"{'≈ ' if timing.is_estimate else ''}{precise(timing.seconds or 0.0)}"


def profile_facts(profile: Profile) -> list[str]:
    facts = []
    if profile.spread:
        facts.append(
            f"speedup {profile.spread[0]:.2f}× to {profile.spread[1]:.2f}× (95% confidence)"
        )
    if profile.speedup is not None and profile.compile_seconds:
        pays = profile.break_even and f"pays off after {counted(profile.break_even, 'call')}"
        pays = pays or ("never pays off" if profile.never_pays else "gives no measurable speedup")
        facts.append(f"{duration(profile.compile_seconds)} of compiling {pays}")
    if profile.peak_bytes is not None:
        theirs = profile.eager_peak_bytes
        beside = "" if theirs is None else f", eager {amount(theirs)}"
        facts.append(f"peak memory {amount(profile.peak_bytes)}{beside}")
    return facts


def job_parts(job: Job) -> dict[str, float]:
    parts = {"compiling": job.compile_seconds, "compiled calls": job.call_seconds}
    parts |= {"the rest": job.other_seconds, "timing eager mode": job.measuring_seconds}
    return {name: seconds for name, seconds in parts.items() if seconds}


def job_split(job: Job) -> str:
    parts = (
        f"{name} {duration(s)} ({s / (job.seconds or s):.0%})" for name, s in job_parts(job).items()
    )
    return f"The job took {duration(job.seconds)}: {', '.join(parts)}."


def job_verdict(job: Job) -> str:
    """Whether compiling paid for this run."""
    if job.eager_seconds is None or job.eager_spread is None:
        return f"Whether compiling paid off is not known: {job.note}."
    ours, (low, high) = job.compile_seconds + job.call_seconds, job.eager_spread
    eager = f"in eager mode the calls would have taken about {duration(job.eager_seconds)}"
    if low > ours:
        return f"Compiling paid off, and saved about {duration(job.eager_seconds - ours)}: {eager}."
    if high >= ours:
        return f"Compiling about broke even: {eager}."
    lost = (
        f"Compiling did not pay off, and cost about {duration(ours - job.eager_seconds)}: {eager}."
    )
    if min(low, job.eager_seconds) > job.call_seconds:
        longer = job.compile_seconds / (job.eager_seconds - job.call_seconds)
        return (
            f"{lost} It would pay off in a run with {float(f'{longer:.2g}'):,g} times as many "
            "calls."
        )
    if high <= job.call_seconds:
        return f"{lost} It never pays off, since the compiled calls are slower."
    return f"{lost} The compiled calls show no measurable speedup."


def backend_cells(backend: Backend) -> list[str]:
    """Its compile time, its call time, whether it agrees, and when it is the quickest."""
    if backend.seconds is None or backend.compile_seconds is None:
        return ["", "", f"cannot run: {backend.problem}", ""]
    agrees = {True: "agrees", False: f"differs: {backend.problem}", None: "not compared"}
    times = [duration(backend.compile_seconds), precise(backend.seconds)]
    return [*times, agrees[backend.agrees], _calls(backend.wins) if backend.wins else "never"]


def _calls(wins: tuple[int, int | None]) -> str:
    first, last = wins
    if last is None:
        return "any number of calls" if first == 1 else f"{first:,} calls or more"
    return f"{first:,} to {last:,} calls" if last > first else counted(first, "call")


def backend_advice(profile: Profile) -> str:
    winners = sorted((each.wins, each.mode) for each in profile.backends if each.wins)
    told = [f"`mode={mode}` for {_calls(wins)}" for wins, mode in winners]
    return (
        f"Fastest including compile time, with the current disk caches: {'; '.join(told)}."
        if len(profile.backends) > 1 and told
        else ""
    )


def compared_calls(watched: Watched) -> str:
    name, calls = f"`{lane_name(watched.function, watched.rank)}`", watched.calls
    if not calls:
        return f"{name}: no call was compared with eager."
    numbers = ", ".join(map(str, calls if len(calls) <= 12 else [*calls[:8], "…", *calls[-3:]]))
    return f"{name}: {counted(len(calls), 'call')} compared with eager ({numbers})."
