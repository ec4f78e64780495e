"""Whether one replay does better than another: in graphs and breaks, and then in time."""

import math
from collections import Counter
from dataclasses import dataclass

from inspector.analysis.findings import findings
from inspector.analysis.tunings import CALL_NOISE, COMPILE_NOISE, COMPILE_NOISE_SECONDS
from inspector.analysis.units import counted, duration
from inspector.model import Journal, Outcome, Proof
from inspector.rerun import lockstep
from inspector.rerun.replay import Replay
from inspector.rerun.timing import Paired


@dataclass(frozen=True)
class Counts:
    graphs: int
    breaks: int
    #: The calls that ran no graph, and the functions that a break left uncompiled.
    eager_calls: int
    uncompiled: int
    #: As in `Finding.subjects`.
    subjects: frozenset[str]

    @classmethod
    def of(cls, journal: Journal) -> "Counts":
        """Of a job's ranks, the most that any has, since all wait for the slowest."""
        breaks = [each for each in journal.breaks if not each.internal]
        eager = (run.count for run in journal.calls.runs if run.call.outcome == Outcome.EAGER)
        own = (
            sum(not each.error for each in journal.compilations),
            len(breaks),
            sum(eager),
            sum(bool(each.skipped) for each in breaks),
        )
        subjects = {subject for each in findings(journal) for subject in each.subjects}
        counts, everyones = zip(*lockstep.gathered((own, subjects)), strict=True)
        graphs, broken, eager_calls, uncompiled = map(max, zip(*counts, strict=True))
        return cls(graphs, broken, eager_calls, uncompiled, frozenset().union(*everyones))

    def no_gain_over(self, old: "Counts") -> str:
        """Why these are no better. Empty if they are."""
        if self.eager_calls > old.eager_calls or self.uncompiled > old.uncompiled:
            return "With it, less of the program is compiled."
        # Code that ran eagerly had no graphs, and needs some.
        compiles_more = self.uncompiled < old.uncompiled
        has_fewer = self.graphs < old.graphs or self.breaks < old.breaks
        if has_fewer and self.breaks <= old.breaks and (self.graphs <= old.graphs or compiles_more):
            return ""
        left = f"{counted(self.graphs, 'graph')} and {counted(self.breaks, 'break')}"
        return f"It gains nothing: it leaves {left}, against {old.graphs} and {old.breaks}."


def by_function(journal: Journal) -> dict[str, tuple[int, int]]:
    """The graphs that the calls of each function ran, and the breaks that they met."""
    graphs: dict[str, set[object]] = {}
    for run in journal.calls.runs:
        ran = (each for each in run.call.compilations if not each.error)
        graphs.setdefault(run.call.function, set()).update(ran)
    breaks = Counter(each.function for each in journal.breaks if not each.internal)
    return {function: (len(own), breaks[function]) for function, own in graphs.items()}


def weighed(old: Replay, new: Replay, call: Paired | None) -> Proof:
    """`call` is the average call under each."""
    seconds = (call.first, call.second) if call else (0.0, 0.0)
    low, high = call.spread if call else (1.0, 1.0)
    calls = sum(each.count for each in old.calls)
    before, after = (
        lockstep.largest(max(each.cold_seconds - len(each.cold) * steady, 0.0))
        for each, steady in zip((old, new), seconds, strict=True)
    )
    is_slower, is_faster = high < 1 - CALL_NOISE, low > 1 + CALL_NOISE
    on_compiling, on_a_call = before - after, seconds[0] - seconds[1]
    noise = COMPILE_NOISE_SECONDS + COMPILE_NOISE * before
    is_trade = (is_slower and on_compiling > 0) or (is_faster and on_compiling < -noise)
    saved = on_compiling + calls * on_a_call
    noise += calls * seconds[1] * max((high - low) / 2, CALL_NOISE)
    counts = Counts.of(old.journal), Counts.of(new.journal)
    return Proof(
        (counts[0].graphs, counts[1].graphs),
        (counts[0].breaks, counts[1].breaks),
        (before, after),
        (seconds[0] or None, seconds[1] or None),
        len(new.calls),
        is_slower,
        calls,
        saved,
        is_tie=abs(saved) <= noise,
        break_even=math.ceil(-on_compiling / on_a_call) if is_trade else None,
    )


def loss(proof: Proof, is_cut_short: bool) -> str:
    """Why an edit does not pay. Empty if it does. A run that was cut short has more calls."""
    saved, even = proof.seconds_saved or 0.0, proof.break_even
    if is_cut_short and proof.is_slower:
        until = f", so it saves time only in a job of fewer than {even:,} calls" if even else ""
        return f"It makes each call slower{until}."
    if saved >= 0 or proof.is_tie:
        return ""
    calls = counted(proof.calls, "call")
    reason = f"It does not pay off: compiling and {calls} take {duration(-saved)} longer."
    if even is None:
        return reason
    wins = (
        f"in a job of fewer than {even:,} calls" if proof.is_slower else f"from {even:,} calls on"
    )
    return f"{reason} It saves time {wins}."
