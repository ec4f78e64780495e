"""A `jit` key as the cells of its row in a cache table."""

import enum
import hashlib
import os
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from inspector.model.cache_keys import Key
from inspector.model.values import show
from inspector.observe.privacy import conceal
from inspector.observe.values import describe, dtype_name
from inspector.tracing import keys
from inspector.tracing.keys import TensorField, ValueField
from inspector.tracing.object_fields import fields_of

_HARMLESS = (bool, int, float, type(None), enum.Enum, torch.dtype, torch.device)
# With it, a digest tells values apart and gives none of them away.
_SALT = os.urandom(16)


def described(key: keys.Key, passed: Collection[str] = ()) -> Key:
    """`passed` names the tensors that are arguments. Objects are read now, since they change."""
    found = Key()
    for name, part in key.items():
        if isinstance(part, TensorField):
            found.cells |= _of_tensor(name, part)
            if name in passed:
                found.shapes[name], found.strides[name] = part.shape, part.stride
        elif isinstance(part, ValueField):
            fields = fields_of(name, part.value)
            found.cells[name] = f"<{part.kind.__name__}>" if fields else keys.text_of(part)
            found.cells |= {path: describe(held) for path, held in fields.items()}
            found.identities |= {path: _digest(keys.token(held)) for path, held in fields.items()}
            # An object that is keyed by value needs no number, if its fields say all.
            if not (fields and _is_dataclass(part) and keys.is_by_value(part)):
                found.identities[name] = _digest(part.token)
        else:
            found.cells[name.removeprefix("the ")] = keys.text_of(part)
    return found


def _is_dataclass(part: object) -> bool:
    return isinstance(part, ValueField) and hasattr(part.kind, "__dataclass_fields__")


def _of_tensor(name: str, part: TensorField) -> dict[str, str]:
    cells = {
        f"{name}.shape": show(part.shape),
        f"{name}.stride": show(part.stride),
        f"{name}.dtype": dtype_name(part.dtype) + " (lazy view)" * any(part.lazy),
        f"{name}.device": str(part.device),
        f"{name}.requires_grad": str(part.requires_grad),
    }
    return cells if part.offset is None else cells | {f"{name}.storage_offset": str(part.offset)}


def _digest(token: object) -> str:
    return hashlib.blake2b(str(hash(token)).encode(), digest_size=6, key=_SALT).hexdigest()


def steadied(new: Key, key: keys.Key, earlier: Iterable[Key], read: Collection[str]) -> Key:
    """A field that the trace did not read only labels its object, so it keeps its first value."""
    objects = [name for name, part in key.items() if isinstance(part, ValueField)]
    for old in earlier:
        for name in objects:
            if name in new.identities and old.identities.get(name) == new.identities[name]:
                for path in fields_of(name, key[name].value).keys() & old.identities.keys():
                    if path not in read:
                        new.cells[path], new.identities[path] = (
                            old.cells[path],
                            old.identities[path],
                        )
    return new


def labelled(full: Key, key: keys.Key, read: Collection[str]) -> Key:
    """An object may hold a password that the function never reads, so such text is left out."""
    plain = {n: part for n, part in key.items() if not _is_dataclass(part)}
    return replace(full, cells=full.cells | _withheld(_inner(plain), read))


def for_recording(full: Key, key: keys.Key, read: Collection[str]) -> Key:
    """A recording is passed on, so it also leaves out such text of dataclasses and modules."""
    values = ((n, part) for n, part in key.items() if "." in n and isinstance(part, ValueField))
    inner = _inner(key) | {name: part.value for name, part in values if part.kind in (str, bytes)}
    cells = full.cells | _withheld(inner, read)
    return replace(
        full,
        cells={conceal(name): text for name, text in cells.items()},
        identities={conceal(name): each for name, each in full.identities.items()},
        shapes={conceal(name): each for name, each in full.shapes.items()},
        strides={conceal(name): each for name, each in full.strides.items()},
    )


def _inner(key: keys.Key) -> dict[str, object]:
    objects = ((name, part.value) for name, part in key.items() if isinstance(part, ValueField))
    return {path: held for each in objects for path, held in fields_of(*each).items()}


def _withheld(values: dict[str, object], read: Collection[str]) -> dict[str, str]:
    return {
        path: f"<{type(value).__name__}>"
        for path, value in values.items()
        if path not in read and not isinstance(value, _HARMLESS)
    }
