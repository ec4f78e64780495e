"""Records to JSON values and back. cattrs follows their fields; the format's rules are here."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import partial
from typing import Any, get_args, get_origin

import cattrs
from cattrs.cols import list_structure_factory
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from inspector.model import Cause, Code, Compilation, Config, Described, Location, Value
from inspector.model.values import from_repr
from inspector.observe.limits import Unreadable
from inspector.storage.migrations import typed_cause

#: Each file's lines. Most compilations point into the same few files.
Sources = dict[str, list[str]]

# No count or duration is this large, and past it integers no longer fit a float exactly.
_LARGEST = 2**53
_NOUNS = {
    str: "a string",
    bool: "true or false",
    int: "an integer in range",
    float: "a number in range",
}


class Malformed(Unreadable):
    def __init__(self, problem: str) -> None:
        super().__init__(f"it is damaged: {problem}")


class Encoder:
    """Locations, source files, settings, Triton's code and compilations become table indices."""

    def __init__(self) -> None:
        self.compilations: dict[Compilation, int] = {}
        self.locations: dict[tuple[Location, int | None], int] = {}
        self.sources: dict[tuple[str, ...], int] = {}
        self.configs: list[Config] = []
        self.codes: dict[Code, int] = {}
        converter = self._converter = cattrs.Converter()
        converter.register_unstructure_hook_factory(dataclasses.is_dataclass, self.fields)
        hooks: dict[Any, Callable[[Any], Any]] = {
            Compilation: self.compilations.__getitem__,
            Location: lambda at: self.locations.setdefault((at, at.cell), len(self.locations)),
            Sources: self.files,
            Config: self._config,
            Code: lambda code: self.codes.setdefault(code, len(self.codes)),
            Value: _write_value,
        }
        for hint, hook in hooks.items():
            converter.register_unstructure_hook_func(partial(_equal, hint), hook)
        cause = self.fields(Cause)
        # Without `others`, a reader takes it for an older file, and works them out from `also`.
        converter.register_unstructure_hook(
            Cause, lambda c: {"others": []} | cause(c) | {"detail": c.detail}
        )

    def fields(self, kind: Any, without: Iterable[str] = ()) -> Callable[[Any], dict[str, Any]]:
        """What writes a record's own fields, even if other records refer to it by an index."""
        # Only empty defaults are left out, so that a new default cannot change what a file says.
        options: dict[str, Any] = {
            each.name: override(omit_if_default=not each.default or callable(each.default_factory))
            for each in dataclasses.fields(kind)
        }
        data = [each.name for each in dataclasses.fields(kind) if each.metadata.get("is_data")]
        options |= {name: override(omit=True) for name in (*without, *data)}
        return make_dict_unstructure_fn(kind, self._converter, **options)

    def _config(self, config: Config) -> int:
        if config not in self.configs:
            self.configs.append(config)
        return self.configs.index(config)

    def files(self, files: Sources) -> dict[str, int]:
        table = self.sources
        return {name: table.setdefault(tuple(lines), len(table)) for name, lines in files.items()}


class Decoder:
    """Checks every value against its type hint, and passes over fields that it does not know."""

    def __init__(self) -> None:
        self.tables: dict[Any, list[Any]] = {Location: [], Compilation: [], Sources: [], Config: []}
        self.tables[Code] = []
        converter = self._converter = cattrs.Converter()
        converter.register_structure_hook_factory(_is_sequence, self._sequence)
        for kind in _NOUNS:
            converter.register_structure_hook(kind, _read_scalar)
        converter.register_structure_hook(StrEnum, _read_choice)
        hooks: dict[Any, Callable[[Any, Any], Any]] = {
            Compilation: self._row,
            Location: self._row,
            Config: self._row,
            Code: self._row,
            Sources: lambda files, _: {name: self._row(files[name], Sources) for name in files},
            Value: lambda data, _: _read_value(data),
        }
        for hint, hook in hooks.items():
            converter.register_structure_hook_func(partial(_equal, hint), hook)
        cause = self.fields(Cause)
        converter.register_structure_hook(Cause, lambda data, _: typed_cause(cause(data), data))

    def fields(self, kind: Any, without: Iterable[str] = ()) -> Callable[[Any], Any]:
        options: dict[str, Any] = {name: override(omit=True) for name in without}
        read = make_dict_structure_fn(kind, self._converter, **options)
        return lambda data: read(_exactly(dict, "an object", data), kind)

    def read(self, place: str, data: Any, how: Any) -> Any:
        """`how` is a type hint or a result of `fields`. `place` is for the error."""
        try:
            return self._converter.structure(data, how) if get_origin(how) else how(data)
        except Exception as error:
            problem, _, path = cattrs.transform_error(error, place, _problem)[0].partition(" @ ")
            raise Malformed(f"{path.lstrip('.')[:200]} {problem}") from None

    def _row(self, index: Any, table: Any) -> Any:
        if type(index) is not int or not 0 <= index < len(self.tables[table]):
            raise _Refused("points at nothing")
        return self.tables[table][index]

    def _sequence(self, hint: Any) -> Callable[[Any, Any], Any]:
        read, kind = list_structure_factory(hint, self._converter), get_origin(hint)
        return lambda data, _: kind(read(_exactly(list, "a list", data), hint))


class _Refused(ValueError):
    """What is wrong with one value."""


def _problem(error: BaseException, _: Any) -> str:
    if isinstance(error, _Refused):
        return str(error)
    return "is missing" if isinstance(error, KeyError) else "has the wrong form"


def _equal(wanted: Any, hint: Any) -> bool:
    return bool(hint == wanted)


def _is_sequence(hint: Any) -> bool:
    return get_origin(hint) is list or (get_origin(hint) is tuple and ... in get_args(hint))


def _exactly(kind: type, noun: str, data: Any) -> Any:
    if type(data) is not kind:
        raise _Refused(f"is not {noun}")
    return data


def _read_scalar(data: Any, kind: type) -> Any:
    if type(data) in (int, float):
        in_range = abs(data) <= _LARGEST
        data = (float(data) if kind is float else data) if in_range else None
    return _exactly(kind, _NOUNS[kind], data)


def _read_choice(data: Any, kind: type[StrEnum]) -> StrEnum:
    try:
        return kind(_exactly(str, "a string", data))
    except ValueError:
        # A later release may tell more kinds apart.
        if type(data) is str and "OTHER" in kind.__members__:
            return kind["OTHER"]
        raise _Refused(f"is not one of {', '.join(each.value for each in kind)}") from None


def _write_value(value: Value) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"number": repr(value)}
    return {"text": value.text} if isinstance(value, Described) else value


def _read_value(data: Any) -> Value:
    match data:
        case {"number": "inf" | "-inf" | "nan" as text}:
            return from_repr(text)
        case {"text": str(text)}:
            return Described(text)
        case list():
            return tuple(None if size is None else _read_scalar(size, int) for size in data)
        case bool() | int() | float() | str() | None:
            return data
    raise _Refused("is not a value")
