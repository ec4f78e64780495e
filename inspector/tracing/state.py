"""The Python state that traced code reaches by the names that it uses, as tables of values."""

import dis
import os
import random
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

from inspector.compat.torch import private
from inspector.observe import sources
from inspector.observe.functions import closure_of
from inspector.observe.values import describe

ABSENT = object()
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
# Code that uses one of these may read any attribute.
_REFLECTION = {"getattr", "vars", "__dict__", "globals", "asdict", "astuple", "attrgetter"}
# Python or torch calls these unnamed.
_IMPLICIT = {"forward", "backward", "setup_context", "__call__", "__wrapped__"}
# The standard library's other objects, such as loggers and locks, hold no data of the program's.
_DATA_MODULES = ("types", "argparse", "collections", "configparser")
_SERVICES = ("inspector", "IPython", "ipykernel", "tqdm")


class Names(NamedTuple):
    read: frozenset[str]
    #: Those that are only assigned, counted up or appended to. Their values reach no result.
    written: frozenset[str]
    counted: frozenset[str]
    imported: frozenset[str]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    loads, counts = Counter[str](), Counter[str]()
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("SWAP", "EXTENDED_ARG")]
    for step, then in pairwise(steps):
        if step.opname in _LOADS:
            is_appended = then.opname in _LOADS[3:] and then.argval in ("append", "extend")
            loads[step.argval] += not is_appended
        elif step.opname == "BINARY_OP" and "=" in step.argrepr and then.opname in _STORES:
            counts[then.argval] += 1
    read = set(loads - counts) | {c for c in code.co_consts if isinstance(c, str)}
    imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return Names(
        frozenset(read.union(*(each.read for each in inner))),
        frozenset({*code.co_names, *code.co_freevars}.union(*(each.written for each in inner))),
        frozenset(set(counts).union(*(each.counted for each in inner))),
        frozenset(imported),
    )


@dataclass(eq=False)
class Table:
    """Some values of one object, such as its attributes or its items."""

    #: What the user writes before a value's name or its key.
    path: str
    holder: Any
    read: Callable[[], Mapping[Any, Any]]
    #: Takes a name and a value, or `ABSENT`.
    write: Callable[[Any, Any], object] | None = None
    #: Whether the values go by names in code, so that only those that the code uses matter.
    is_named: bool = True
    #: Whether the keys of a container are shown as attributes, as those of a module's layers are.
    is_dotted: bool = False
    #: The names by which code reaches a container.
    via: set[str] = field(default_factory=set)

    def name(self, label: Any) -> str:
        if self.is_named or self.is_dotted:
            return f"{self.path}.{label}" if self.path and label else self.path or str(label)
        return f"{self.path}[{describe(label)}]"


class Walk:
    """Meets each table when code that may use it is entered, and so before that code has run."""

    def __init__(self, *, with_written: bool) -> None:
        self._with_written = with_written
        self.read, self.counted, self._followed = set(_IMPLICIT), set[str](), set(_IMPLICIT)
        self.reads_any = False
        #: Each table with what it held when it was met.
        self.tables: dict[Table, dict[Any, Any]] = {}
        #: By `id`, the code that ran or may run, with its globals.
        self.codes: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        #: By the way to them: what gives other values each time, and the generators among those.
        self.unsteady: dict[str, Any] = {}
        self.instances: list[Any] = []
        self._seen: dict[int, tuple[Any, list[Table]]] = {}
        self._waiting: dict[str, list[tuple[Table, Any]]] = defaultdict(list)
        self._pending: deque[tuple[str, Any, str]] = deque()

    def start(self, roots: Mapping[str, Any]) -> None:
        self._pending += ((name, value, "__call__") for name, value in roots.items())
        self._drain()

    def enter(self, code: CodeType, scope: dict[str, Any]) -> None:
        self._enter(code, scope)
        self._drain()

    def is_read(self, table: Table, label: Any, value: Any) -> bool:
        if not table.is_named:
            return not table.via.isdisjoint(self.read)
        # Adding to a tensor is an operation of the graph.
        is_operand = label in self.counted and isinstance(value, torch.Tensor)
        return label in self.read or is_operand or self.takes_all(table)

    def takes_all(self, table: Table) -> bool:
        kind = type(table.holder)
        if issubclass(kind, type | ModuleType | dict | FunctionType):
            return kind is dict and "globals" in self.read and self.reads_any
        ways = (getattr(kind, name, None) for name in ("__getattr__", "__getattribute__"))
        # A module's own way looks only among its layers and its tensors.
        is_own_way = any(type(each) is FunctionType for each in ways)
        return self.reads_any or (is_own_way and not issubclass(kind, torch.nn.Module))

    def _enter(self, code: CodeType, scope: dict[str, Any]) -> None:
        if id(code) in self.codes:
            return
        self.codes[id(code)] = code, scope
        names = names_in(code)
        # Generated code, such as a dataclass's, has no file but that of the module it is for.
        is_own = all(map(sources.is_editable, [code.co_filename, scope.get("__file__") or ""]))
        self.read |= names.read
        self.counted |= names.counted
        self._followed |= names.read | (names.written if self._with_written else names.counted)
        if is_own:
            self.reads_any |= not _REFLECTION.isdisjoint(names.read)
            imported = (name for name in names.imported if name in sys.modules)
            self._pending += ((name, sys.modules[name], "__call__") for name in imported)
            if not names.read.isdisjoint(("environ", "getenv")):
                self._pending.append(("os.environ", os.environ, "__call__"))
            if id(scope) not in self._seen:
                self._seen[id(scope)] = scope, []
                self._meet(Table("", scope, lambda: scope, partial(_set_item, scope)), "")
        for name in (
            list(self._waiting) if self.reads_any else self._followed & self._waiting.keys()
        ):
            for table, value in self._waiting.pop(name):
                self._offer(table, name, value, "")

    def _drain(self) -> None:
        while self._pending:
            path, value, via = self._pending.popleft()
            if issubclass(type(value), (*SCALARS, torch.Tensor)):
                continue
            if id(value) not in self._seen:
                tables = list(self._tables_of(path, value, via))
                self._seen[id(value)] = value, tables
                for table in tables:
                    self._meet(table, via)
            for table in self._seen[id(value)][1]:
                table.via.add(via)

    def _meet(self, table: Table, via: str) -> None:
        held = self.tables[table] = dict(table.read())
        for label, value in held.items():
            if not issubclass(type(value), SCALARS):
                self._offer(table, label, value, via)

    def _offer(self, table: Table, label: Any, value: Any, via: str) -> None:
        if not table.is_named:
            self._pending.append((table.name(label), value, via))
        elif label in self._followed or self.takes_all(table):
            is_registry = label in private.REGISTRIES and isinstance(table.holder, torch.nn.Module)
            path = table.path if is_registry else table.name(label)
            self._pending.append((path, value, label if label in self._followed else "__call__"))
        else:
            self._waiting[label].append((table, value))

    def _tables_of(self, path: str, value: Any, via: str) -> Iterator[Table]:
        kind = type(value)
        self._pending += ((name, part, via) for name, part in _parts(path, value))
        if _is_unsteady(value):
            self.unsteady[path] = value
        elif value is os.environ:
            yield _digest("os.environ", value, lambda: repr(sorted(os.environ.items())).encode())
        elif issubclass(kind, np.ndarray):
            yield _digest(
                path, value, lambda: repr((value.dtype, value.shape)).encode() + value.tobytes()
            )
        elif kind is FunctionType:
            if sources.is_editable(value.__code__.co_filename):
                self._enter(value.__code__, value.__globals__)
                yield Table(
                    path, value, partial(_definition, value), is_named=False, is_dotted=True
                )
            yield Table("", value, partial(closure_of, value), partial(_set_cell, value))
            yield Table(path, value, partial(vars, value), partial(_set_item, vars(value)))
        elif issubclass(kind, ModuleType):
            if sources.is_editable(vars(value).get("__file__") or "<frozen "):
                yield Table(path, value, partial(vars, value), partial(_set_item, vars(value)))
        elif issubclass(kind, type):
            if not _is_standard(value) and _package(value) not in ("torch", *_SERVICES):
                yield Table(path, value, partial(vars, value), partial(_set_attribute, value))
        else:
            yield from _containers(path, value, via in private.REGISTRIES)
            if _holds_data(kind):
                self.instances.append(value)
                self._pending.append((kind.__name__, kind, via))
                yield from _attributes(path, value)


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What an object leads to and cannot be made to let go of."""
    kind = type(value)
    if kind is MethodType:
        yield from ((path, value.__self__), (value.__name__, value.__func__))
    elif issubclass(kind, staticmethod | classmethod):
        yield path, value.__func__
    elif issubclass(kind, property):
        yield path, value.fget
    elif issubclass(kind, partial):
        yield from ((path, value.func), (f"{path}.args", value.args), (path, value.keywords))
    elif issubclass(kind, type):
        yield from ((each.__name__, each) for each in value.__bases__)
    elif callable(value) and "__wrapped__" in _own_dict(value):
        yield path, _own_dict(value)["__wrapped__"]


def _containers(path: str, value: Any, is_dotted: bool) -> Iterator[Table]:
    kind = type(value)
    if issubclass(kind, dict):
        yield Table(path, value, lambda: value, partial(_set_item, value), False, is_dotted)
    elif issubclass(kind, set):
        yield Table(path, value, lambda: dict.fromkeys(value, True), is_named=False)
    elif issubclass(kind, list | tuple | deque):
        yield Table(path, value, lambda: dict(enumerate(value)), is_named=False)


def _attributes(path: str, value: Any) -> Iterator[Table]:
    if hasattr(type(value), "__dictoffset__") and type(value).__dictoffset__:
        read = partial(_own_dict, value)
        yield Table(path, value, read, lambda name, new: _set_item(read(), name, new))
    members = (each for kind in type(value).__mro__ for each in vars(kind).values())
    slots = [e for e in members if type(e) is MemberDescriptorType and e.__name__[:2] != "__"]
    if slots:
        yield Table(path, value, partial(_filled, value, slots), partial(_set_attribute, value))


def _own_dict(value: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    return {}


def _filled(value: Any, slots: list[Any]) -> dict[str, Any]:
    held = {}
    for slot in slots:
        with suppress(AttributeError):
            held[slot.__name__] = slot.__get__(value)
    return held


def _definition(function: Any) -> dict[str, Any]:
    return {
        name: getattr(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")
    }


class Contents(int):
    """A checksum, which stands for values that are too many or too private to show."""


def _digest(path: str, holder: Any, content: Callable[[], bytes]) -> Table:
    def read() -> dict[str, Contents]:
        return {"": Contents(xxh3_128_intdigest(content()))}

    return Table(path, holder, read, is_named=False, is_dotted=True)


def _is_unsteady(value: Any) -> bool:
    kind = type(value)
    is_clock = value is time or (kind is type(time.time) and value.__self__ is time)
    is_iterator = hasattr(kind, "__next__") and _is_standard(kind)
    return is_clock or is_iterator or issubclass(kind, GENERATORS)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_standard(kind: type) -> bool:
    home = getattr(sys.modules.get(kind.__module__), "__file__", None)
    # A file of the user's may have the name of a standard module.
    return _package(kind) in sys.stdlib_module_names and not (home and sources.is_editable(home))


def _holds_data(kind: type) -> bool:
    if _is_standard(kind):
        return _package(kind) in _DATA_MODULES and not issubclass(kind, dict)
    is_compilers = kind.__module__.startswith(("torch._", "torch.fx", *_SERVICES))
    return issubclass(kind, torch.nn.Module) or not is_compilers


def _set_item(table: Any, label: Any, value: Any) -> None:
    if value is ABSENT:
        del table[label]
    else:
        table[label] = value


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    owner = type if isinstance(holder, type) else object
    if value is ABSENT:
        owner.__delattr__(holder, name)
    else:
        owner.__setattr__(holder, name, value)


def _set_cell(function: Any, name: str, value: Any) -> None:
    cell = function.__closure__[function.__code__.co_freevars.index(name)]
    _set_attribute(cell, "cell_contents", value)
