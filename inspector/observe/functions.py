"""Reading and copying Python functions."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

# By `id`, since a copy of code equals the original.
_copies: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


def is_copy(code: CodeType) -> bool:
    return _copies.get(id(code)) is code


def closure_of(function: Any) -> dict[str, Any]:
    """The variables that a function closes over, leaving out those that are not assigned yet."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def instructions(code: CodeType) -> tuple[object, ...]:
    """Equal for two definitions with the same text, wherever they stand."""
    constants = (instructions(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.co_code, code.co_names, code.co_varnames, *constants


def copy_function(
    function: FunctionType,
    *,
    suffix: str = "",
    namespace: dict[str, Any] | None = None,
    enclosed: Callable[[Any], Any] = lambda value: value,
) -> FunctionType:
    """A function with code of its own. Dynamo keeps its cache on the code, so the copy has none.

    Dynamo remembers which sizes varied by the code's name, and a `suffix` gives it a new one.
    `namespace` replaces the globals, and `enclosed` maps each value of the closure.
    """
    code, values = function.__code__, closure_of(function)
    cells = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        value = enclosed(values[name]) if name in values else None
        # An untouched variable stays shared, so that `nonlocal` still works.
        cells.append(cell if value is values.get(name) else CellType(value))
    code = code.replace(co_name=code.co_name + suffix)
    _copies[id(code)] = code
    namespace = function.__globals__ if namespace is None else namespace
    copy = FunctionType(code, namespace, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(copy).update(vars(function))
    return copy
