"""The numbers in torch's `compilation_metrics`."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

# A longer time comes from a damaged log.
_LONGEST_SECONDS = 1e7


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and 0 < value < 1e15 else 0.0


def seconds(metrics: Mapping[str, Any]) -> float:
    whole = _number(metrics.get("entire_frame_compile_time_s"))
    whole = whole or _number(metrics.get("duration_us")) / 1e6
    return whole if whole < _LONGEST_SECONDS else 0.0


def recompile_limit(metrics: Mapping[str, Any]) -> int:
    """The limit that was in force, or 0 if the metrics do not say."""
    text = f"{metrics.get('fail_reason') or ''} {metrics.get('dynamo_config') or ''}"
    found = re.search(
        r'(?:recompile limit.{0,300}currently set to|"recompile_limit":) (\d{1,9})',
        text,
        re.S | re.I,
    )
    return int(found[1]) if found else 0


def timings(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Seconds by phase, for phases that do not overlap."""

    def seconds(key: str) -> float:
        return _number(metrics.get(key))

    # Each of these spans holds the next.
    spans = [
        ("dynamo", seconds("entire_frame_compile_time_s")),
        (
            "AOTAutograd" if seconds("inductor_compile_time_s") else "backend",
            seconds("backend_compile_time_s"),
        ),
        ("inductor passes", seconds("inductor_compile_time_s")),
        ("code generation", seconds("code_gen_time_s")),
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
