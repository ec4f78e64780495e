"""Puts the measurements of eager mode beside those of the compiled call."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from inspector.analysis.profiles.summary import new_line, row_of, slowest, thinned
from inspector.model import Location, Outside, Overhead, Profile, Timing


@dataclass
class Eager:
    """The seconds are those of traced runs, and so count only as shares of `total`."""

    total: float
    #: By line, and by layer where the line is torch's own.
    lines: Mapping[tuple[Location | None, str], float]
    modules: Mapping[str, float]
    memory: list[int]
    saved_bytes: int | None


def compare(
    profile: Profile, seconds: float, speedup: float, spread: tuple[float, float], eager: Eager
) -> None:
    """`seconds` are those of a compiled call, timed side by side with eager ones."""
    profile.speedup, profile.spread = speedup, spread
    _rescale(profile, seconds)
    profile.eager_seconds = seconds * speedup
    if speedup > 1 and not profile.is_tie:
        profile.break_even = math.ceil(profile.compile_seconds / (profile.eager_seconds - seconds))
    scale = profile.eager_seconds / (eager.total or 1)
    _pair_up(profile, eager, scale)
    if eager.memory:
        profile.eager_peak_bytes, profile.eager_memory = max(eager.memory), thinned(eager.memory)
    profile.eager_saved_bytes = eager.saved_bytes


def add_autograd(profile: Profile, whole: float) -> None:
    """`whole` is the time of a forward and a backward pass, in the runs that were sampled."""
    if profile.kernels and profile.seconds and whole > profile.seconds:
        profile.outside.append(Outside(Overhead.AUTOGRAD, whole - profile.seconds))
        profile.seconds = whole


def _rescale(profile: Profile, seconds: float) -> None:
    """The parts come from other runs than the total, and keep their shares."""
    scale, profile.seconds = seconds / (profile.seconds or seconds), seconds
    for timings in (profile.kernels, profile.lines, profile.modules):
        timings[:] = (replace(each, seconds=(each.seconds or 0) * scale) for each in timings)
    profile.outside = [replace(each, seconds=each.seconds * scale) for each in profile.outside]
    profile.outside_seconds = sum(p.seconds for p in profile.outside) if profile.kernels else None


def _pair_up(profile: Profile, eager: Eager, scale: float) -> None:
    # A line that is in no kernel takes no time there, unless the kernels were not seen.
    absent, shown = 0.0 if profile.kernels else None, next(iter(profile.compilations), "")
    lines = {row_of(each): each for each in profile.lines}
    for (at, layer), seconds in eager.lines.items():
        new = replace(new_line(at, layer, shown), seconds=absent)
        row = lines.get(row_of(new), new)
        lines[row_of(new)] = replace(row, eager_seconds=(row.eager_seconds or 0) + seconds * scale)
    modules = {each.name: each for each in profile.modules}
    for name, seconds in eager.modules.items():
        known = modules.get(name, Timing(name, None, absent))
        modules[name] = replace(known, eager_seconds=seconds * scale)
    profile.lines, profile.modules = slowest(lines.values()), slowest(modules.values())
    # A kernel is set against the eager time of its main line, shared as the compiled time is.
    on_line: dict[object, float] = defaultdict(float)
    for kernel in profile.kernels:
        on_line[row_of(kernel)] += kernel.seconds or 0
    for index, kernel in enumerate(profile.kernels):
        line = lines.get(row_of(kernel))
        if kernel.location and line and line.eager_seconds and kernel.seconds:
            share = kernel.seconds / on_line[row_of(kernel)]
            profile.kernels[index] = replace(kernel, eager_seconds=line.eager_seconds * share)
