"""Counts, times, sizes and overheads in words."""

from inspector.model import Overhead

OVERHEADS = {
    Overhead.GUARDS: "guards and call wrappers",
    Overhead.WRAPPER: "allocating and checking between kernels",
    Overhead.BETWEEN: "code that graph breaks leave uncompiled",
    Overhead.AUTOGRAD: "autograd's engine",
    Overhead.UNTIMED: "calls with no timed kernels",
    Overhead.FUNCTION: "PyTensor's work around the graph",
    Overhead.OTHER: "other work",
}
_TIMES = [("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)]
_PREFIXES = [("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1.0)]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds >= 0.95:
        return f"{seconds:,.1f} s"
    if seconds >= 0.00095:
        return f"{seconds * 1e3:.0f} ms"
    return f"{seconds * 1e6:.0f} µs"


def precise(seconds: float) -> str:
    """With the digits that a comparison of two times needs."""
    unit, size = next((u for u in _TIMES if seconds >= u[1]), _TIMES[-1])
    return f"{_three_digits(seconds / size)} {unit}"


def amount(count: float, unit: str = "B") -> str:
    prefix, size = next((p for p in _PREFIXES if count >= p[1]), _PREFIXES[-1])
    return f"{_three_digits(count / size) if size > 1 else round(count)} {prefix}{unit}"


def _three_digits(number: float) -> str:
    return f"{number:,.{(number < 99.95) + (number < 9.995)}f}"
