"""The private names of torch, PyTensor and JAX that we rely on."""

import sys
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, ClassVar

from inspector.errors import InspectorError


class MissingUpstream(InspectorError):
    """The installed compiler lacks a private name that a feature needs."""


class Private:
    """One private name, looked up when it is used. Declare it in `inspector.compat`.

    The tests check that each declared name exists, and what happens when it does not.
    """

    declared: ClassVar[list["Private"]] = []

    def __init__(self, module: str, path: str, *, formerly: str = "", optional: bool = False):
        """`formerly` is its module in older versions. An `optional` one is only in some."""
        self.module = module
        self.path = path
        self.formerly = formerly
        self.optional = optional
        #: The module of `compat` that declares it, which tells `doctor` whose feature it is.
        self.declared_in: str = sys._getframe(1).f_globals["__name__"]
        self._read = attrgetter(path)
        Private.declared.append(self)

    def get(self) -> Any:
        try:
            return self._read(sys.modules.get(self.module) or self._import())
        except (ImportError, AttributeError) as error:
            raise MissingUpstream(f"the installed version has no {self}") from error

    def locate(self) -> tuple[Any, str]:
        """The object that holds the name, and the attribute that it goes by."""
        self.get()
        *parents, attribute = self.path.split(".")
        return reduce(getattr, parents, sys.modules.get(self.module) or self._import()), attribute

    def _import(self) -> Any:
        has_moved = not self.formerly or find_spec(self.module)
        return import_module(self.module if has_moved else self.formerly)

    def exists(self) -> bool:
        try:
            return bool(self.locate())
        except MissingUpstream:
            return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"
