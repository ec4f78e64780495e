"""What a caller can observe of a call, besides its results and the values in its tensors."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.ops import writes
from inspector.rerun import reachable

#: Of a longer container, only the last items are followed.
_LONGEST = 1000


def after(path: str) -> str:
    """How a value that a call leaves behind is called in a comparison."""
    return f"`{path}` after the call"


def state_of(roots: Mapping[str, object]) -> dict[str, Any]:
    """Each number, string, array, gradient and length that can be reached, by the way to it."""
    found: dict[str, Any] = {}
    for path, value in reachable.walk(roots, _LONGEST):
        kind = type(value)
        if issubclass(kind, reachable.SCALARS + reachable.ARRAYS):
            found.setdefault(path, value)
            if issubclass(kind, torch.Tensor) and value.requires_grad and value.is_leaf:
                found.setdefault(f"{path}.grad", value.grad)
        elif base := next((each for each in reachable.CONTAINERS if issubclass(kind, each)), None):
            found.setdefault(f"len({path})", base.__len__(value))
    return found


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {
        after(path): value
        for path, value in now.items()
        if path not in before or not _is_same(before[path], value)
    }


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, str) and old == new)


def sharing(values: Mapping[str, Any], outside: Mapping[str, Any]) -> dict[str, str]:
    """For each tensor among `values`, the first from `outside`, or before it, that it overlaps."""
    owners: dict[int | None, list[tuple[str, range]]] = defaultdict(list)
    found = {}
    for name, each in [*((f"`{path}`", each) for path, each in outside.items()), *values.items()]:
        if not issubclass(type(each), torch.Tensor) or not (storage := writes.storage_of(each)):
            continue
        span, others = _bytes_of(each), owners[storage]
        if name in values:
            overlaps = (
                n for n, at in others if max(at.start, span.start) < min(at.stop, span.stop)
            )
            found[name] = next(overlaps, "")
        others.append((name, span))
    return found


def _bytes_of(tensor: Any) -> range:
    with private.no_torch_function():
        if tensor.is_nested or not tensor.numel():
            return range(0)
        first, size = tensor.storage_offset(), tensor.element_size()
        return range(first * size, (first + writes.span_of(tensor)) * size)
