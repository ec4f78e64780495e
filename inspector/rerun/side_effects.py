"""What a caller can observe of a call, besides its results and the values in its tensors."""

from collections.abc import Mapping
from typing import Any

import torch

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
    """For each tensor among `values`, the first tensor from `outside` whose memory it shares."""
    owners: dict[int | None, str] = {}
    for name, each in outside.items():
        if issubclass(type(each), torch.Tensor) and each.numel():
            owners.setdefault(writes.storage_of(each), name)
    owners.pop(None, None)
    return {
        name: owners.get(writes.storage_of(each), "")
        for name, each in values.items()
        if issubclass(type(each), torch.Tensor)
    }
