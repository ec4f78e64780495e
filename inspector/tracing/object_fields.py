"""The fields of the objects in a `jit` key, by which a reader tells two configs apart."""

import enum
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType

import torch

_MOST, _DEEPEST = 200, 3
# A module's attributes are in the key under their own names.
_OPAQUE = (type, FunctionType, MethodType, ModuleType, enum.Enum, torch.Tensor, torch.nn.Module)


def fields_of(name: str, value: object) -> dict[str, object]:
    """By path, also those of the objects inside it. It runs none of the user's code."""
    return dict(islice(_walk(name, value, _DEEPEST), _MOST))


def _walk(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    for label, held in _own(value).items():
        if depth > 1 and _own(held):
            yield from _walk(f"{name}.{label}", held, depth - 1)
        else:
            yield f"{name}.{label}", held


def _own(value: object) -> dict[str, object]:
    kind = type(value)
    if issubclass(kind, _OPAQUE) or kind.__module__ in ("builtins", "torch", "numpy"):
        return {}
    found: dict[str, object] = {}
    if issubclass(kind, tuple):
        labels = vars(kind).get("_fields") or getattr(kind, "_fields", ())
        found |= zip(labels, tuple.__iter__(value), strict=False)  # type: ignore[arg-type]
    for label, slot in (item for base in kind.__mro__ for item in vars(base).items()):
        if type(slot) is MemberDescriptorType:
            try:
                found[label] = slot.__get__(value)
            except AttributeError:
                continue
    if kind.__dictoffset__:
        found |= object.__getattribute__(value, "__dict__")
    return {n: held for n, held in found.items() if type(n) is str and not n.startswith("_")}
