"""Putting back the settings of torch's compiler."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from inspector.observe.upstream import Private

_HOMES = ("_dynamo.config", "_inductor.config", "_functorch.config", "fx.experimental._config")
_TABLES = [Private(f"torch.{home}", "_config") for home in _HOMES]


@contextmanager
def restored() -> Iterator[None]:
    before = _read()
    try:
        yield
    finally:
        for (module, name), value in _read().items():
            old = before.get((module, name), value)
            if old is not value and old != value:
                setattr(module, name, old)


def has_flag(name: str) -> bool:
    """Whether this version of dynamo has a setting."""
    return name in _TABLES[0].get()


def _read() -> dict[tuple[Any, str], Any]:
    found = {}
    # Some settings warn that they are deprecated whenever they are read.
    with warnings.catch_warnings(action="ignore"):
        for table in _TABLES:
            module, _ = table.locate()
            for name in table.get():
                value = attrgetter(name)(module)
                is_mutable = isinstance(value, set | list | dict)
                found[module, name] = copy.copy(value) if is_mutable else value
    return found
