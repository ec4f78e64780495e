"""Torch's `compilation_metrics` as phases that do not overlap."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any


def timings(metrics: Mapping[str, Any]) -> dict[str, float]:
    def seconds(key: str) -> float:
        value = metrics.get(key)
        return float(value) if isinstance(value, int | float) else 0.0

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
    return {name: spent for name, spent in phases.items() if spent > 0}
