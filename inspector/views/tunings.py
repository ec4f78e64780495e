"""A search for the fastest settings, in words."""

from collections.abc import Iterator

from inspector.analysis import tunings
from inspector.analysis.remedies.base import listed
from inspector.analysis.units import amount, counted, duration, precise
from inspector.model import Deviation, Journal, Restart, Trial, Tuning
from inspector.model.tunings import TRADES
from inspector.text import Trimmer

COLUMNS = ("settings", "compile", "one call", "speedup", "memory", "error", "result")
SHARED = "≥ marks a compile that reused an earlier trial's kernels. A cold compile takes longer."


def verdict(tuning: Tuning, index: int, calls: int | None) -> str:
    """What to do, if the trial at `index` is the winner for so many calls."""
    trial, baseline, name = tuning.trials[index], tuning.baseline, f"`{tuning.function}`"
    if not tunings.is_sound(trial) and tuning.was_interrupted:
        return f"The search for {name} was interrupted before any trial was timed."
    if not tunings.is_sound(trial):
        return f"No way to run {name} could be timed{' yet' * bool(tuning.status)}."
    over = f" for {counted(calls, 'call')}" if calls else ""
    if trial is baseline:
        tried = sum(tunings.is_allowed(each, tuning) for each in tuning.trials[1:])
        why = "no other trial is measurably faster" if tried else "no other trial can be chosen"
        return f"Leave the settings of {name} as they are{over}: {why}."
    if not tunings.is_decided(trial, baseline, calls):
        return (
            f"The search for {name} is inconclusive. With {baseline.name}, {baseline.problem}, so "
            "it is not known whether another way is faster. Raise `seconds`."
        )
    is_eager = trial.settings.get("compile") is False
    others = trial.name.removeprefix("the fixes, ").partition(", ")[2]
    advice = f"Do not compile {name}" if is_eager else f"Run {name} with {trial.name}"
    advice += f", and use {others}" if is_eager and others else ""
    if not tunings.is_sound(baseline):
        return f"{advice}. With {baseline.name}, {baseline.problem}."
    ratio = tunings.gain(trial, baseline, calls).ratio
    before, after = (precise(tunings.cost(each, calls)) for each in (baseline, trial))
    return f"{advice}: {_factor(ratio)}× as fast{over}, {after} instead of {before}."


def _factor(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:,.0f}"


def basis(tuning: Tuning, index: int, calls: int | None) -> str:
    """What the figure is measured against, and how sure it is."""
    trial, baseline = tuning.trials[index], tuning.baseline
    parts = ["The total includes compile time" if calls else "Compile time is not counted"]
    if trial is not baseline and tunings.is_sound(baseline) and tunings.is_sound(trial):
        _, low, high = tunings.gain(trial, baseline, calls)
        parts.append(
            f"Compared with {baseline.name}, the speedup is {_factor(low)}× to {_factor(high)}×"
        )
        parts.append("It was timed again" if trial.is_confirmed else "It was timed only once")
    if tuning.was_interrupted:
        parts.append("The search was interrupted, and this is the best so far")
    return ". ".join(parts) + "."


def other_ways(tuning: Tuning) -> Iterator[str]:
    """What would win in a longer run, or with a trade that was not allowed."""
    best = tuning.best
    if not tunings.is_sound(best):
        return
    steady = tuning.trials[tunings.winner(tuning, None)]
    saved = tunings.cost(best, None) - tunings.cost(steady, None)
    if tuning.calls and steady is not best and saved > 0:
        even = round(((steady.compile_seconds or 0) - (best.compile_seconds or 0)) / saved)
        if even > tuning.calls:
            yield f"From about {float(f'{even:.2g}'):,.0f} calls on, the best is: {steady.name}."
    traded = tuning.trials[tunings.winner(tuning, None, with_trades=True)]
    ratio = tunings.cost(steady, None) / (tunings.cost(traded, None) or 1)
    if ratio > 1 + tunings.CALL_NOISE and (missing := _not_allowed(traded, tuning)):
        yield f"If you allow {missing}, a call is another {ratio:.2f}× as fast: {traded.name}."


def _not_allowed(trial: Trial, tuning: Tuning) -> str:
    missing = [f"`{name}`" for name in trial.needs if name not in tuning.allow]
    return listed(missing) if missing else ""


def cells(trial: Trial, tuning: Tuning) -> list[str]:
    """One for each of `COLUMNS` after the first."""
    compiling = duration(trial.compile_seconds) if trial.compile_seconds else ""
    compiling = compiling or ("none" if trial.compile_seconds == 0 else "")
    speedup = ""
    if trial.spread and tuning.baseline.seconds and trial.seconds:
        gain = tunings.gain(trial, tuning.baseline, None)
        is_tie = gain.low <= 1 <= gain.high or abs(gain.ratio - 1) <= tunings.CALL_NOISE
        speedup = "tie" if is_tie else f"{gain.ratio:.2f}×"
    return [
        f"≥ {compiling}" if trial.shares_kernels else compiling,
        precise(trial.seconds) if trial.seconds else "",
        speedup,
        "" if trial.peak_bytes is None else amount(trial.peak_bytes),
        "" if trial.error is None else str(Deviation(trial.error)),
        result(trial, tuning),
    ]


def result(trial: Trial, tuning: Tuning) -> str:
    if trial.problem or trial.seconds is None:
        return trial.problem or "running"
    missing = _not_allowed(trial, tuning)
    return f"needs {missing}" if missing else trial.verdict.replace("_", " ")


def restart_line(restart: Restart) -> str:
    return f"{restart.name}: {restart.problem or duration(restart.seconds or 0)}"


def quickest_restart(tuning: Tuning) -> Restart | None:
    sound = [each for each in tuning.restarts if each.seconds and not each.problem]
    return min(sound, key=lambda each: each.seconds or 0, default=None)


def report(journal: Journal, trimmer: Trimmer) -> str:
    tuned = [tuning for tuning in journal.tunings if tuning.trials]
    shown, rest = trimmer.split(tuned, 3, lambda tuning: tuning.speedup or 0)
    parts = ["\n".join(map(trimmer.code, _lines(tuning))) for tuning in shown]
    if rest:
        changed = sum(tuning.best is not tuning.baseline for tuning in rest)
        parts.append(f"… and {counted(len(rest), 'more function')}, {changed:,} with new settings")
    if journal.tuned_patch:
        parts.append("\n".join(["The patch", *trimmer.patch(journal.tuned_patch)]))
    return "\n\n".join(parts)


def _lines(tuning: Tuning) -> Iterator[str]:
    best = tuning.best
    yield verdict(tuning, tuning.chosen, tuning.calls)
    yield f"  {basis(tuning, tuning.chosen, tuning.calls)}"
    if best is not tuning.baseline and tunings.is_decided(best, tuning.baseline, tuning.calls):
        yield from _code(best.code)
        yield from (f"  Condition: {each}" for each in best.conditions)
    yield from (f"  {each}" for each in (*other_ways(tuning), *tuning.notes))
    yield ""
    # The words come last, since they are long.
    rows = [[*COLUMNS[1:-1], COLUMNS[0]]]
    for trial in tuning.trials:
        *numbers, outcome = cells(trial, tuning)
        is_best = trial is best and tunings.is_sound(best)
        rows.append([*numbers, f"{trial.name} ({'best; ' * is_best}{outcome})"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *numbers, words in rows:
        yield "  " + "  ".join([*map(str.rjust, numbers, widths), words])
    yield from [f"  {SHARED}"] * any(each.shares_kernels for each in tuning.trials)
    traded = {name for each in tuning.trials for name in each.needs} - set(best.needs)
    yield from (f"  `{name}`: {risk}" for name, risk in TRADES.items() if name in traded)
    if tuning.warm_up:
        yield "\n  These calls build every graph that the run needed:"
        yield from _code(tuning.warm_up)
    if tuning.restarts:
        yield "  The warm-up in a new process:"
        yield from (f"    {restart_line(each)}" for each in tuning.restarts)
    if (quickest := quickest_restart(tuning)) and quickest.code:
        yield from _code(quickest.code)


def _code(code: str) -> list[str]:
    return ["", *(f"    {line}" for line in code.split("\n")), ""]
