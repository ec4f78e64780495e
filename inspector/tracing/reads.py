"""What a trace read besides its arguments, as conditions on using its graph again."""

import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.model import Described
from inspector.tracing import keys
from inspector.tracing.effects import Effects
from inspector.tracing.keys import ValueField
from inspector.tracing.state import SCALARS, Contents, Table, Walk

_VALUES = (*SCALARS, Enum, range, torch.dtype, torch.device)
#: A recording puts its watcher here.
_IGNORED = {"_compiled_call_impl"}


@dataclass(frozen=True, slots=True)
class _Tensor:
    """Stands for a tensor, which must be free to go when it is replaced."""

    kind: type
    #: If the trace used it: the number that all names of one tensor share, and what it was like.
    number: int | None = None
    facts: keys.TensorField | None = None


class Reads:
    def __init__(self, effects: Effects, used: Collection[int], keyed: Collection[int]) -> None:
        """The ids of the tensors that the trace `used`, and of those that are `keyed` anyway."""
        walk = Walk(with_written=False)
        walk.start({**effects.roots, **private.global_hooks()})
        for code, scope in effects.walk.codes.values():
            walk.enter(code, scope)
        self._instances, self._classes = walk.instances, list(map(type, walk.instances))
        self._empty: list[Any] = []
        self._tables: list[tuple[Table, set[str] | None, dict[Any, Any]]] = []
        #: By the `id` that a used tensor had, what gives the tensor that is in its place now.
        self.finders: dict[int, Callable[[], Any]] = {}
        numbers: dict[int, int] = {}
        for table, held in walk.tables.items():
            names = None
            if table.is_named and not walk.takes_all(table):
                names = walk.read - _IGNORED | {n for n in held if walk.is_read(table, n, held[n])}
            values = _chosen(table, names)
            for label, value in values.items():
                if not isinstance(value, torch.Tensor):
                    continue
                values[label] = _Tensor(type(value))
                if id(value) in used:
                    facts = None if id(value) in keyed else _facts(table.name(label), value)
                    number = numbers.setdefault(id(value), len(numbers))
                    values[label] = _Tensor(type(value), number, facts)
                    self.finders.setdefault(id(value), _finder(table, label))
            if not (values or table.is_named):
                self._empty.append(table.holder)
            self._tables.append((table, names, values))
        self._filled = [each for each in self._tables if each[2] or each[0].is_named]

    def hold(self) -> bool:
        if any(self._empty) or list(map(type, self._instances)) != self._classes:
            return False
        numbers: dict[int, int] = {}
        for table, names, before in self._filled:
            now = _chosen(table, names)
            if list(now) != list(before):
                return False
            if not all(map(operator.is_, now.values(), before.values())):
                for old, new in zip(before.values(), now.values(), strict=True):
                    if old is not new and not _serves(old, new, numbers):
                        return False
        return True

    def changes(self) -> tuple[keys.Key, keys.Key]:
        """The values that no longer hold, as they were and as they are."""
        was: keys.Key = {}
        now: keys.Key = {}
        for name, old, new in self._changed():
            was |= {} if old is _NOTHING else {name: _field(name, old)}
            now |= {} if new is _NOTHING else {name: _field(name, new)}
            if was.get(name) == now.get(name):
                was[name], now[name] = (ValueField(object, n, Described("tensor")) for n in (0, 1))
        return was, now

    def _changed(self) -> Iterator[tuple[str, Any, Any]]:
        numbers: dict[int, int] = {}
        classes = dict(zip(map(id, self._instances), self._classes, strict=True))
        for table, names, before in self._tables:
            now = _chosen(table, names)
            if (kind := classes.get(id(table.holder), type(table.holder))) is not type(
                table.holder
            ):
                yield f"{table.path}.__class__", kind, type(table.holder)
            if now.keys() == before.keys() and list(now) != list(before):
                yield table.path, tuple(before), tuple(now)
            for label in before | now:
                old, new = before.get(label, _NOTHING), now.get(label, _NOTHING)
                if old is not new and not _serves(old, new, numbers):
                    yield table.name(label), old, new

    def fields(self, names: Collection[str]) -> keys.Key:
        """What some of the values were."""
        held = ((t.name(label), v) for t, _, before in self._tables for label, v in before.items())
        return {name: _field(name, value) for name, value in held if name in names}


_NOTHING = object()


def _chosen(table: Table, names: set[str] | None) -> dict[Any, Any]:
    held = table.read()
    if names is None and not table.is_named:
        return dict(held)
    # The order of attributes means nothing to the code.
    return {
        n: held[n] for n in sorted(held.keys() - _IGNORED if names is None else held.keys() & names)
    }


def _finder(table: Table, label: Any) -> Callable[[], Any]:
    return lambda: table.read().get(label)


def _facts(name: str, tensor: Any) -> keys.TensorField:
    return keys.tensor_field(name, tensor)._replace(offset=tensor.storage_offset())


def _serves(old: Any, new: Any, numbers: dict[int, int]) -> bool:
    if type(old) is not _Tensor:
        return _is_value(old) and keys.token(old) == keys.token(new)
    if type(new) is not old.kind:
        return False
    if old.number is not None and numbers.setdefault(id(new), len(numbers)) != old.number:
        return False
    return old.facts is None or old.facts == _facts("", new)


def _is_value(value: Any) -> bool:
    """Whether an equal one is as good. What is inside any other object is watched in that one."""
    if isinstance(value, tuple | frozenset):
        return all(map(_is_value, value))
    return isinstance(value, _VALUES)


def _field(name: str, value: Any) -> Any:
    if type(value) is _Tensor:
        return value.facts or ValueField(torch.Tensor, None, Described("tensor"))
    if isinstance(value, torch.Tensor):
        return _facts(name, value)
    if type(value) is Contents:
        return ValueField(Contents, value, Described("set of values"))
    return ValueField(type(value), keys.token(value) if _is_value(value) else id(value), value)
