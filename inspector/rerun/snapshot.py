"""The Python state that some code can reach, kept so that it can be put back in place."""

import io
import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch

from inspector.compat.torch import private
from inspector.rerun import reachable

#: Puts one thing back, and says whether it had changed.
Undo = Callable[[], object]

_ABSENT = object()


class Snapshot:
    """Objects keep their identity, so every other name for one sees it restored too.

    The values in tensors are not kept. Nor are those of arrays of over `most_bytes`.
    """

    def __init__(self, roots: Mapping[str, object], most_bytes: float = np.inf) -> None:
        self._undo: list[Undo] = []
        self._objects: list[Any] = []
        self._needed: dict[int, Undo] = {}
        self._seen: set[int] = set()
        self._scopes: dict[int, dict[str, Any]] = {}
        self._most_bytes = most_bytes
        #: The names that the code uses. It cannot assign other globals.
        self._names: set[str] = set()
        #: What it met and cannot rewind, each by the way to it.
        self.iterators: dict[str, Any] = {}
        self.files: list[Any] = []
        self.large_arrays: list[Any] = []
        self.modules: list[torch.nn.Module] = []
        for path, value in reachable.walk(roots):
            if not issubclass(type(value), reachable.SCALARS) and id(value) not in self._seen:
                self._objects.append(value)
                self._keep(value)
                if _can_advance(value):
                    self.iterators[path] = value
        self._keep_globals()

    def again(self) -> "Snapshot":
        """The same objects as they are now, even those that the roots no longer lead to."""
        now = Snapshot({}, self._most_bytes)
        for value in self._objects:
            now._keep(value)
        now._keep_globals()
        return now

    def of_type(self, kind: type) -> list[Any]:
        return [each for each in self._objects if issubclass(type(each), kind)]

    @property
    def was_changed(self) -> bool:
        return bool(self._needed)

    def restore(self, *, only_as_before: bool = False) -> None:
        """`only_as_before` is quicker: it looks at what has had to be put back so far."""
        for index, undo in (
            sorted(self._needed.items()) if only_as_before else enumerate(self._undo)
        ):
            if undo():
                self._needed[index] = undo

    def keep_large_arrays(self) -> None:
        while self.large_arrays:
            self._array(self.large_arrays.pop())

    def _keep(self, value: Any) -> None:
        kind = type(value)
        self._container(value)
        if issubclass(kind, torch.Tensor):
            pass  # Writes into tensors are seen as they happen, which is cheaper than copying all.
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable and not issubclass(kind, np.memmap):
                (self.large_arrays.append if value.nbytes > self._most_bytes else self._array)(
                    value
                )
        elif kind is FunctionType and reachable.is_own(value):
            self._names.update(reachable.names_in(value.__code__))
            self._globals(value.__globals__)
            self._container(vars(value))
            for cell in value.__closure__ or ():
                self._cell(cell)
        elif issubclass(kind, ModuleType):
            if reachable.is_own(value):
                self._globals(vars(value))
        elif issubclass(kind, type):
            if reachable.is_own(value):
                self._undo.append(partial(_set_attributes, value, dict(vars(value))))
        elif issubclass(kind, io.IOBase):
            self._file(value)
        else:
            self._generator(value)
            self._instance(value)
        self._seen.add(id(value))

    def _stand_in(self, value: Any) -> Any:
        """What is put back in the place of a value."""
        return value

    def _array(self, array: Any) -> None:
        self._state(array.tobytes, partial(np.copyto, array), array.copy(), np.ndarray.tobytes)

    def _state(
        self,
        read: Callable[[], Any],
        write: Callable[[Any], object],
        held: Any,
        key: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        """`read` gives what `key` makes of the state."""

        def undo() -> bool:
            if is_changed := bool(read() != key(held)):
                write(held)
            return is_changed

        self._undo.append(undo)

    def _container(self, held: Any) -> None:
        is_mutable = issubclass(type(held), dict | list | set | deque | bytearray)
        if is_mutable and id(held) not in self._seen:
            self._seen.add(id(held))
            self._undo.append(partial(_refill, held, list(map(self._stand_in, _contents(held)))))

    def _globals(self, scope: dict[str, Any]) -> None:
        self._scopes[id(scope)] = scope
        self._seen.add(id(scope))

    def _keep_globals(self) -> None:
        """Holds only what the code names, so that the program's other values can be freed."""
        for scope in self._scopes.values():
            before = {name: self._stand_in(scope[name]) for name in self._names & scope.keys()}
            self._undo.append(partial(self._rebind, scope, before))

    def _rebind(self, scope: dict[str, Any], before: dict[str, Any]) -> bool:
        names = (self._names & scope.keys()) | before.keys()
        changed = [n for n in names if scope.get(n, _ABSENT) is not before.get(n, _ABSENT)]
        for name in changed:
            if name in before:
                scope[name] = before[name]
            else:
                del scope[name]
        return bool(changed)

    def _instance(self, value: Any) -> None:
        if (own := reachable.attributes(value)) is not None:
            self._container(own)
            self._class(value)
        if issubclass(type(value), torch.nn.Module):
            self.modules.append(value)
            for registry in private.registries(value):
                self._container(registry)
        for slot, held in reachable.slots(value).items():
            read = partial(_identity_in, value, slot.__name__)
            self._state(read, partial(slot.__set__, value), held, id)

    def _class(self, value: object) -> None:
        """A lazy module and its parameters change their class on the first call."""
        become = partial(object.__setattr__, value, "__class__")
        self._state(partial(type, value), become, type(value))

    def _cell(self, cell: CellType) -> None:
        with suppress(ValueError):
            read, write = partial(_identity_in, cell, "cell_contents"), partial(_fill, cell)
            self._state(read, write, self._stand_in(cell.cell_contents), id)

    def _file(self, file: Any) -> None:
        if file.closed:
            return
        if issubclass(type(file), io.StringIO | io.BytesIO):
            held = file.getvalue(), file.tell()
            self._state(lambda: (file.getvalue(), file.tell()), partial(_rewrite, file), held)
        elif file.writable():
            self.files.append(file)

    def _generator(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.Generator):
            self._pickled(lambda: value.get_state().tolist(), value.set_state, value.get_state())
        elif issubclass(kind, np.random.RandomState):
            self._pickled(value.get_state, value.set_state, value.get_state())
        elif issubclass(kind, np.random.Generator):
            bits = value.bit_generator
            self._pickled(lambda: bits.state, partial(setattr, bits, "state"), bits.state)
        elif kind is random.Random:
            self._pickled(value.getstate, value.setstate, value.getstate())

    def _pickled(self, read: Callable[[], Any], write: Callable[[Any], object], held: Any) -> None:
        """For a state that holds arrays, which `!=` cannot compare."""
        before = pickle.dumps(read())
        self._state(lambda: pickle.dumps(read()), write, held, lambda _: before)


def _can_advance(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, io.IOBase):
        return bool(not value.closed and value.readable())
    if kind is GeneratorType:
        return value.gi_frame is not None
    # An iterator of the user's own class keeps its place in attributes, which are restored.
    return hasattr(kind, "__next__") and not reachable.is_own(kind)


def _identity_in(holder: object, name: str) -> int:
    with suppress(AttributeError, ValueError):
        return id(object.__getattribute__(holder, name))
    return 0


def _fill(cell: CellType, value: object) -> None:
    cell.cell_contents = value


def _rewrite(file: Any, held: tuple[Any, int]) -> None:
    file.seek(0)
    file.truncate()
    file.write(held[0])
    file.seek(held[1])


def _contents(held: Any) -> list[Any]:
    return [x for pair in held.items() for x in pair] if isinstance(held, dict) else list(held)


def _refill(held: Any, contents: list[Any]) -> bool:
    now = _contents(held)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return False
    held.clear()
    if isinstance(held, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            held[key] = value
    else:
        (held.update if isinstance(held, set) else held.extend)(contents)
    return True


def _set_attributes(owner: Any, held: dict[str, Any]) -> bool:
    # Python and dynamo keep notes of their own on a class, such as `__slotnames__`.
    added = [name for name in vars(owner).keys() - held.keys() if not name.startswith("__")]
    changed = [name for name, value in held.items() if vars(owner).get(name, _ABSENT) is not value]
    for name in added:
        delattr(owner, name)
    for name in changed:
        setattr(owner, name, held[name])
    return bool(added or changed)
