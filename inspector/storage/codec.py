"""Records to JSON values and back, driven by their dataclass fields and type hints."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from inspector.model import Compilation, Location
from inspector.storage.limits import Unreadable

#: A file's lines. Most compilations point into the same few files.
Lines = list[str]
Sources = dict[str, Lines]

# No count or duration is this large, and past it integers no longer fit a float exactly.
_LARGEST = 2**53


class Field(NamedTuple):
    name: str
    hint: Any
    required: bool
    #: True if the default is empty, zero, false or None. Only such a value is left out, so
    #: that a release that changes another default does not change what an old file says.
    omissible: bool
    default: Any


@cache
def fields_of(kind: type) -> tuple[Field, ...]:
    hints = get_type_hints(kind)
    found = []
    for each in dataclasses.fields(kind):
        factory = each.default_factory
        default = each.default if factory is dataclasses.MISSING else factory()
        required = default is dataclasses.MISSING
        found.append(
            Field(each.name, hints[each.name], required, not required and not default, default)
        )
    return tuple(found)


class Encoder:
    """Locations, source files and compilations become indices into tables."""

    def __init__(self, compilations: Iterable[Compilation]) -> None:
        self.locations: list[dict[str, Any]] = []
        self.sources: list[Lines] = []
        self._locations: dict[tuple[Location, int | None], int] = {}
        self._sources: dict[tuple[str, ...], int] = {}
        self._compilations = {each: index for index, each in enumerate(compilations)}

    def record(self, record: Any, without: Iterable[str] = ()) -> dict[str, Any]:
        encoded = {}
        kind: type = type(record)
        for field in fields_of(kind):
            value = getattr(record, field.name)
            if field.name in without or (field.omissible and value == field.default):
                continue
            if field.hint == Sources:
                encoded[field.name] = {file: self._source(value[file]) for file in list(value)}
            else:
                encoded[field.name] = self.value(value)
        return encoded

    def value(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list | tuple):
            return [self.value(each) for each in value]
        if isinstance(value, dict):
            return {key: self.value(each) for key, each in list(value.items())}
        if isinstance(value, Location):
            return self._location(value)
        if isinstance(value, Compilation):
            return self._compilations[value]
        return self.record(value)

    def _location(self, location: Location) -> int:
        index = self._locations.setdefault((location, location.cell), len(self.locations))
        if index == len(self.locations):
            self.locations.append(self.record(location))
        return index

    def _source(self, lines: Lines) -> int:
        index = self._sources.setdefault(tuple(lines), len(self.sources))
        if index == len(self.sources):
            self.sources.append(lines)
        return index


class Malformed(Unreadable):
    """A value of the wrong type. Each level that it passes adds to its path."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.path = path

    def __str__(self) -> str:
        return f"it is damaged: {self.path.lstrip('.')} {self.problem}"


Reader = Callable[[Any], Any]


class Decoder:
    """Checks every value against its type hint, and passes over fields that it does not know."""

    def __init__(self) -> None:
        self.locations: list[Location] = []
        self.sources: list[Lines] = []
        self.compilations: list[Compilation] = []
        self._readers: dict[Any, Reader] = {}
        self._plans: dict[type, list[tuple[str, bool, Reader]]] = {}

    def member(self, document: dict[str, Any], name: str, read: Reader) -> Any:
        """A required member of an object."""
        try:
            if name not in document:
                raise Malformed("is missing")
            return read(document[name])
        except Malformed as error:
            error.path = f".{name}{error.path}"
            raise

    def record(self, kind: type, data: Any) -> Any:
        if type(data) is not dict:
            raise Malformed("is not an object")
        if kind not in self._plans:
            self._plans[kind] = [
                (field.name, field.required, self.reader(field.hint))
                for field in fields_of(kind)
                if _is_plain(field.hint)
            ]
        return kind(
            **{
                name: self.member(data, name, read)
                for name, required, read in self._plans[kind]
                if required or name in data
            }
        )

    def reader(self, hint: Any) -> Reader:
        if hint not in self._readers:
            self._readers[hint] = self._make_reader(hint)
        return self._readers[hint]

    def _make_reader(self, hint: Any) -> Reader:
        origin, arguments = get_origin(hint), get_args(hint)
        if hint in _SCALARS:
            return _SCALARS[hint]
        if hint is Location:
            return lambda data: _row(self.locations, data)
        if hint is Compilation:
            return lambda data: _row(self.compilations, data)
        if hint == Sources:
            return _mapping(lambda data: _row(self.sources, data))
        if origin in (Union, UnionType):
            (present,) = (self.reader(each) for each in arguments if each is not NoneType)
            return lambda data: None if data is None else present(data)
        if origin is dict:
            return _mapping(self.reader(arguments[1]))
        if origin is list:
            return sequence(self.reader(arguments[0]))
        if origin is tuple and arguments[-1] is ...:
            items = sequence(self.reader(arguments[0]))
            return lambda data: tuple(items(data))
        if origin is tuple:
            return _fixed([self.reader(each) for each in arguments])
        if issubclass(hint, Enum):
            return _choice(hint)
        return lambda data: self.record(hint, data)


def _is_plain(hint: Any) -> bool:
    """False for a class with a layout of its own, such as the call log."""
    if get_origin(hint) or hint in _SCALARS:
        return True
    return issubclass(hint, Enum) or dataclasses.is_dataclass(hint)


def _exactly(kind: type, noun: str) -> Reader:
    def read(data: Any) -> Any:
        if type(data) is not kind:
            raise Malformed(f"is not {noun}")
        return data

    return read


def _integer(data: Any) -> int:
    if type(data) is not int or abs(data) > _LARGEST:
        raise Malformed("is not an integer in range")
    return data


def _number(data: Any) -> float:
    if type(data) not in (int, float) or abs(data) > _LARGEST or math.isnan(data):
        raise Malformed("is not a number in range")
    return float(data)


_SCALARS: dict[Any, Reader] = {
    str: _exactly(str, "a string"),
    bool: _exactly(bool, "true or false"),
    int: _integer,
    float: _number,
}


def _row(table: list[Any], index: Any) -> Any:
    if type(index) is not int or not 0 <= index < len(table):
        raise Malformed("points at nothing")
    return table[index]


def sequence(read: Reader) -> Reader:
    def read_all(data: Any) -> list[Any]:
        if type(data) is not list:
            raise Malformed("is not a list")
        items = []
        try:
            for each in data:
                items.append(read(each))
        except Malformed as error:
            error.path = f"[{len(items)}]{error.path}"
            raise
        return items

    return read_all


def _mapping(read: Reader) -> Reader:
    def read_all(data: Any) -> dict[str, Any]:
        if type(data) is not dict:
            raise Malformed("is not an object")
        items = {}
        try:
            for key, each in data.items():
                items[key] = read(each)
        except Malformed as error:
            error.path = f"[{key[:40]!r}]{error.path}"
            raise
        return items

    return read_all


def _fixed(readers: list[Reader]) -> Reader:
    def read_all(data: Any) -> tuple[Any, ...]:
        if type(data) is not list or len(data) != len(readers):
            raise Malformed(f"is not a list of {len(readers)}")
        return tuple([read(each) for read, each in zip(readers, data, strict=True)])

    return read_all


def _choice(kind: type[Enum]) -> Reader:
    members = {member.value: member for member in kind}

    def read(data: Any) -> Enum:
        # A later release may tell more kinds apart.
        member = members.get(data, members.get("other")) if type(data) is str else None
        if member is None:
            raise Malformed(f"is not one of {', '.join(members)}")
        return member

    return read
