"""The numbers in torch's `compilation_metrics`."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from inspector.model import LimitKind

# A longer time comes from a damaged log.
_LONGEST_SECONDS = 1e7
_TIMES = {
    "dynamo": ("entire_frame_compile", "dynamo"),
    "backend": ("backend_compile", "aot_autograd"),
    "inductor": ("inductor_compile", "inductor"),
    "code": ("code_gen", "inductor_code_gen"),
}


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and 0 < value < 1e15 else 0.0


def _spent(metrics: Mapping[str, Any], part: str) -> float:
    """Some versions of torch give each time in seconds, some in microseconds, and some in both."""
    in_seconds, in_microseconds = _TIMES[part]
    microseconds = _number(metrics.get(f"{in_microseconds}_cumulative_compile_time_us"))
    return _number(metrics.get(f"{in_seconds}_time_s")) or microseconds / 1e6


def seconds(metrics: Mapping[str, Any]) -> float:
    whole = _spent(metrics, "dynamo") or _number(metrics.get("duration_us")) / 1e6
    return whole if whole < _LONGEST_SECONDS else 0.0


def setting(metrics: Mapping[str, Any], name: str) -> int:
    """A number of dynamo's config as it was in force, or 0 if the metrics do not say."""
    found = re.search(rf'"{name}": (\d{{1,9}})', str(metrics.get("dynamo_config") or ""))
    return int(found[1]) if found else 0


def refusal(reason: str) -> tuple[LimitKind, int]:
    """The limit that torch refused a compile at. Its value is 0 if the reason does not give it."""
    found = re.search(r"currently set to (\d{1,9})", reason)
    is_accumulated = re.search(r"accumulated_(recompile|cache_size)_limit", reason[:600])
    kind = LimitKind.ACCUMULATED if is_accumulated else LimitKind.CONFIG
    return kind, int(found[1]) if found else 0


def timings(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Seconds by phase, for phases that do not overlap."""
    dynamo, backend, inductor, code = (_spent(metrics, part) for part in _TIMES)
    # Each of these spans holds the next.
    spans = [
        ("dynamo", dynamo),
        ("AOTAutograd" if inductor else "backend", backend),
        ("inductor passes", inductor),
        ("code generation", code),
        ("", 0.0),
    ]
    phases = {name: outer - inner for (name, outer), (_, inner) in pairwise(spans)}
    return {name: spent for name, spent in phases.items() if 0 < spent < _LONGEST_SECONDS}


def dynamic(metrics: Mapping[str, Any]) -> bool | None:
    """The option of `torch.compile`, which sets these two flags while it runs."""
    config = str(metrics.get("dynamo_config") or "")
    if '"assume_static_by_default": false' in config:
        return True
    return False if '"automatic_dynamic_shapes": false' in config else None


def runtime_timings(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Work that is put off until a graph first runs."""
    phases = {
        "autotuning at run time": _number(metrics.get("runtime_triton_autotune_time_us")) / 1e6,
        "recording CUDA graphs": _number(metrics.get("runtime_cudagraphify_time_us")) / 1e6,
    }
    return {name: spent for name, spent in phases.items() if spent < _LONGEST_SECONDS}
