"""Findings about a compiled function that costs more than it saves."""

from collections.abc import Iterator

from inspector.analysis.profiles.summary import row_of
from inspector.analysis.remedies.base import Remedy
from inspector.analysis.units import OVERHEADS, amount, counted, duration, precise
from inspector.model import Compilation, Finding, Journal, Overhead, Profile, Timing

# Less than this is not worth a finding, whatever the ratio.
_LEAST_BYTES = 1_000_000


class CompileMore(Remedy):
    wording = "Compile a larger piece, such as the whole step, or give each call more data."


class RemoveBreaks(Remedy):
    wording = "Remove the graph breaks, so that one graph does the whole call."


class TryStaticSizes(Remedy):
    wording = "Its sizes are symbolic, which can slow a kernel: measure with `dynamic=False`."


class KeepLineEager(Remedy):
    wording = "Move that line into a function under `torch.compiler.disable`, and measure again."


class TuneKernels(Remedy):
    wording = (
        'Measure with `mode="max-autotune-no-cudagraphs"`, or move that line into a function '
        "under `torch.compiler.disable`."
    )


class UseInductor(Remedy):
    wording = "Use the default backend, inductor: the other backends do not generate faster code."


class ChooseBackend(Remedy):
    wording = (
        "Build the function with the mode that the profile's table of backends recommends for "
        "your number of calls."
    )


class RunEagerly(Remedy):
    wording = "Run it uncompiled, unless it will be called on larger inputs."


class RunEagerlyOrMoreOften(Remedy):
    wording = "Run it uncompiled, unless it will be called far more often or on larger inputs."


class SaveLess(Remedy):
    wording = (
        "Set `torch._functorch.config.activation_memory_budget` below 1, so that more is "
        "recomputed and less is saved."
    )


class SplitAtPeak(Remedy):
    wording = "Work on smaller chunks at that line, or leave it out of the compiled function."


def findings(journal: Journal) -> Iterator[Finding]:
    # Only a profile that was measured beside eager can have these, so none needs working out.
    for profile in journal.profiles:
        yield from filter(None, (_slower(journal, profile), _more_memory(profile)))
        yield from filter(None, [_never_pays(journal, profile)])


def _calls_seen(journal: Journal, profile: Profile) -> int:
    calls = sum(run.count for run in journal.calls.runs if run.call.function == profile.function)
    return calls - profile.trial_calls


def _slower(journal: Journal, profile: Profile) -> Finding | None:
    ours, theirs = profile.seconds, profile.eager_seconds
    if not (ours and theirs) or ours <= theirs or profile.is_tie:
        return None
    lost, outside = ours - theirs, profile.outside_seconds or 0.0
    shown, where = next(iter(profile.compilations), ""), None
    graphs = [each for name in profile.compilations if (each := journal.compilation(name))]
    between = sum(each.seconds for each in profile.outside if each.kind == Overhead.BETWEEN)
    worst = max(
        profile.lines, key=lambda t: (t.seconds or 0) - (t.eager_seconds or 0), default=None
    )
    behind = (worst.seconds or 0) - (worst.eager_seconds or 0) if worst and worst.location else 0
    remedy: type[Remedy]
    if any(each.is_native for each in graphs):
        why = f" {profile.lines[0].name} takes the most time." if profile.lines else ""
        remedy = ChooseBackend
    elif not profile.kernels:
        why = ""
        remedy = (
            CompileMore if any(g.backend in ("inductor", "jax") for g in graphs) else UseInductor
        )
    elif worst and behind > min(outside, lost * 0.75):
        kernel = next((k for k in profile.kernels if row_of(k) == row_of(worst)), None)
        why, remedy = _slow_line(worst, kernel), _for_slow_kernel(kernel, graphs)
        shown, where = worst.compilation, worst.location
    elif between:
        why = (
            f" Graph breaks split it into {counted(len(graphs), 'graph')}, and {precise(outside)} "
            f"is spent outside the kernels, {precise(between)} of it in code that is not compiled."
        )
        remedy = RemoveBreaks
    elif outside >= max(lost / 2, ours / 10):
        most = max(profile.outside, key=lambda each: each.seconds)
        why = (
            f" The call is small: {precise(outside)} of it is outside the kernels, "
            f"{precise(most.seconds)} of that for {OVERHEADS[most.kind]}."
        )
        remedy = CompileMore
    else:
        why, remedy = " No single line accounts for the difference.", RunEagerly
    message = (
        f"`{profile.function}` is {ours / theirs:.2f}× slower than eager: {precise(ours)} per "
        f"call vs {precise(theirs)} in eager mode.{why}"
    )
    seconds = lost * max(_calls_seen(journal, profile), 1)
    return remedy(None).finding("slower_than_eager", message, seconds, where, shown)


def _slow_line(line: Timing, kernel: Timing | None) -> str:
    ratio = (kernel.seconds or 0) / line.seconds if kernel and line.seconds else 1.0
    inside = f", in `{kernel.name}`{' and other kernels' * (ratio < 0.95)}," if kernel else ""
    return (
        f" {line.name} takes {precise(line.seconds or 0)}{inside}"
        f" and {precise(line.eager_seconds or 0)} in eager mode."
        + " That kernel fuses other lines too, so the line's share is an estimate."
        * (line.is_estimate or ratio > 1.05)
    )


def _for_slow_kernel(kernel: Timing | None, graphs: list[Compilation]) -> type[Remedy]:
    if any(each.symbols for each in graphs):
        return TryStaticSizes
    is_tuned = any(each.config.get("inductor.max_autotune") == "True" for each in graphs)
    # Inductor has nothing to tune in a fused C++ loop.
    is_loop = kernel is not None and kernel.name.startswith("cpp_")
    return KeepLineEager if is_tuned or is_loop else TuneKernels


def _more_memory(profile: Profile) -> Finding | None:
    ours, theirs = profile.peak_bytes, profile.eager_peak_bytes
    if ours is None or theirs is None or ours < max(theirs * 1.1, theirs + _LEAST_BYTES):
        return None
    most = next((each for each in profile.at_peak if each.location), None)
    message = (
        f"`{profile.function}` has a peak memory of {amount(ours)}, vs {amount(theirs)} in eager "
        "mode."
    )
    message += f" {most.layer or most.location} holds {amount(most.bytes)} of it." if most else ""
    saved = sum(each.bytes for each in profile.saved_for_backward)
    remedy = SaveLess if saved > (profile.eager_saved_bytes or 0) else SplitAtPeak
    shown = next(iter(profile.compilations), "")
    where = most.location if most else None
    return remedy(None).finding("more_memory", message, 0.0, where, shown)


def _never_pays(journal: Journal, profile: Profile) -> Finding | None:
    seen, needed, cost = _calls_seen(journal, profile), profile.break_even, profile.compile_seconds
    if profile.speedup is None or not cost or (needed is not None and not 0 < seen < needed):
        return None
    message = f"Compiling `{profile.function}` took {duration(cost)}, "
    if profile.never_pays:
        message += "and never pays off, since its calls are slower than eager."
    elif needed is None:
        message += "and its calls show no measurable speedup over eager."
    else:
        message += f"and pays off only after {needed:,} calls. This run made {seen:,}."
        cost *= 1 - seen / needed
    shown = next(iter(profile.compilations), "")
    remedy = RunEagerly if needed is None else RunEagerlyOrMoreOften
    return remedy(None).finding("never_pays", message, cost, None, shown)
