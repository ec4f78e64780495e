"""The user's values, as far as a recording keeps them."""

import ast
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Described:
    """Stands for what is not kept as itself: an object, a type, a dtype, a string that was cut."""

    text: str


#: The sizes or the strides of a tensor. None stands for a symbolic one.
Sizes = tuple[int | None, ...]
Value = bool | int | float | str | Sizes | Described | None


def from_repr(text: str) -> Value:
    """The scalar that a short repr spells, and otherwise the text."""
    if text in ("inf", "-inf", "nan"):
        return float(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(text) if len(text) < 100 else ...
        if isinstance(value, int | float | str | None) and repr(value) == text:
            return value
    return Described(text)


def show(value: Value) -> str:
    if isinstance(value, tuple):
        return f"({', '.join('any' if size is None else str(size) for size in value)})"
    return value.text if isinstance(value, Described) else repr(value)


def show_setting(value: Value) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else show(value)
