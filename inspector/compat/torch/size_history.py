"""Dynamo's memory of the sizes and numbers that varied, which outlives a function's cache."""

from types import CodeType
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.observe.upstream import Private

_static_by_default = Private("torch._dynamo.config", "assume_static_by_default")
_SPECS = [
    Private("torch._dynamo.config", name, optional=True)
    for name in ("_shapes_spec", "_dynamic_shapes_spec")
]
_DECLARING = ("job_id", "dynamic_sources", "unbacked_sources", "dynamic_values")
_MARKS = ("dynamic", "weak_dynamic", "unbacked", "strict_unbacked")

#: What dynamo files a history under. A function that is defined again in place has the same.
Place = tuple[str, int, str]


def place_of(code: CodeType) -> Place:
    return code.co_filename, code.co_firstlineno, code.co_name


def varied() -> dict[Place, list[str]]:
    """The sources that dynamo has seen with several sizes or values, by their frame."""
    found: dict[Place, list[str]] = {}
    for code, state in list((private.size_history.get() or {}).items()):
        for source, entry in list(state.automatic_dynamic.items()):
            values = entry.size if isinstance(entry.size, tuple) else [entry.scalar]
            if any(type(value) not in (int, float) for value in values):
                found.setdefault((code.filename, code.firstlineno, code.name), []).append(source)
    return found


def is_declared_dynamic() -> bool:
    """Whether the options of the running call can make symbols without a recompile."""
    has_spec = any(spec.exists() and spec.get() is not None for spec in _SPECS)
    has_setting = any(getattr(torch.compiler.config, name, None) for name in _DECLARING)
    return has_spec or has_setting or not _static_by_default.get()


def marked_dimensions(tensor: Any) -> set[int]:
    """Those that `mark_dynamic` or its like was called on."""
    return {dim for mark in _MARKS for dim in vars(tensor).get(f"_dynamo_{mark}_indices", ())}
