"""A proof, and the edits that were not kept, in words."""

from inspector.analysis.remedies.base import listed
from inspector.analysis.units import counted, duration, precise
from inspector.model import Attempt, Finding, Proof, Repair

UNTRIED = "untried"


def verdict(proof: Proof) -> str:
    """Such as `Saves 12 s: 9 graphs became 1, same results`."""
    pairs = {"graph": proof.graphs, "break": proof.breaks}
    changed = [
        f"{counted(old, noun)} became {new}" for noun, (old, new) in pairs.items() if old != new
    ]
    counts = ", ".join([*changed, "same results"])
    if proof.seconds_saved is None:
        return counts + (", but a call is slower" if proof.is_slower else "")
    saving = (
        "No measurable change in time" if proof.is_tie else f"Saves {duration(proof.seconds_saved)}"
    )
    return f"{saving}: {counts}"


def figures(proof: Proof) -> list[tuple[str, str, str]]:
    """Each as its name, before and after."""
    old, new = (precise(each) if each else "not measured" for each in proof.call_seconds)
    rows = [
        ("compiling", duration(proof.compile_seconds[0]), duration(proof.compile_seconds[1])),
        ("time per call", old, new + " (slower)" * proof.is_slower),
        ("graphs", str(proof.graphs[0]), str(proof.graphs[1])),
        ("graph breaks", str(proof.breaks[0]), str(proof.breaks[1])),
    ]
    if proof.seconds_saved is None:
        return rows
    before = proof.compile_seconds[0] + proof.calls * (proof.call_seconds[0] or 0.0)
    total = f"compiling and {counted(proof.calls, 'call')}"
    return [(total, duration(before), duration(before - proof.seconds_saved)), *rows]


def compared(proof: Proof) -> str:
    """What the proof rests on, and where the patch stops paying."""
    what = listed(proof.compared or ["results", "mutations", "gradients"]).capitalize()
    text = f"{what} agree in {counted(proof.calls_compared, 'call')}"
    if proof.inputs_compared:
        text += f", and in eager mode on {counted(proof.inputs_compared, 'other input')}"
    if proof.break_even is None:
        return f"{text}."
    if proof.is_slower:
        return (
            f"{text}. Each call is slower, so the patch saves time only below "
            f"{proof.break_even:,} calls."
        )
    return (
        f"{text}. Compiling takes longer, so the patch saves time from {proof.break_even:,} calls "
        "on."
    )


def skipped(repair: Repair) -> list[str]:
    return [f"`{name}` was left unchanged: {reason}." for name, reason in repair.skipped]


def advice(finding: Finding) -> str:
    return f"Fix: {finding.fix}" + f" [{UNTRIED}]" * finding.is_untried


def rejection(attempt: Attempt) -> str:
    return f"Suggestion, not in the patch: {attempt.edit} {attempt.objection}"
