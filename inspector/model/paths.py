"""Where a value lives, as the way to it from a variable."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum

_LAST_STEP = re.compile(r"(.+)(?:\.([^\W\d]\w*)|\[([^\[\]]+)\])", re.DOTALL)


class Root(StrEnum):
    ARGUMENT = "argument"
    #: A variable that the compiled code makes for itself, so that its caller never holds it.
    LOCAL = "local"
    GLOBAL = "global"
    #: An element of a bare `*args`. The path's name is its position, counted from 1.
    UNNAMED = "unnamed"
    #: A value that was being computed when the graph broke.
    INTERMEDIATE = "intermediate"
    #: State around the call, such as grad mode. The path's name is a phrase.
    SETTING = "setting"
    OTHER = "other"


class Role(StrEnum):
    """What a path leads to, where that decides what can be done about it."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    #: A plain attribute of a module.
    ATTRIBUTE = "attribute"
    #: An attribute that a module lists in `__constants__`, such as dropout's `p`.
    OPTION = "option"
    #: A module, or the modules inside one.
    MODULE = "module"
    HOOKS = "hooks"
    ARRAY = "array"
    #: A tensor whose data the graph reads as a Python number.
    TENSOR = "tensor"
    #: Something that is known not to be a tensor.
    OBJECT = "object"
    #: The tensor that an input is a view of.
    BASE = "base"
    ENVIRONMENT = "environment"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Attribute:
    name: str


@dataclass(frozen=True, slots=True)
class Item:
    #: The index or the key, as Python source.
    key: str


@dataclass(frozen=True, slots=True)
class Path:
    root: Root
    #: A variable, or the expression that stands in its place.
    name: str
    steps: tuple[Attribute | Item, ...] = ()
    role: Role = Role.OTHER

    @classmethod
    def of(cls, expression: str, root: Root = Root.ARGUMENT, role: Role = Role.OTHER) -> "Path":
        """Splits a Python expression such as `self.blocks[0].width`."""
        steps: list[Attribute | Item] = []
        while found := _LAST_STEP.fullmatch(expression):
            expression = found[1]
            steps.insert(0, Attribute(found[2]) if found[2] else Item(found[3]))
        return cls(root, expression, tuple(steps), role)

    @property
    def parent(self) -> "Path":
        return replace(self, steps=self.steps[:-1], role=Role.OTHER)

    @property
    def leaf(self) -> str:
        """The last attribute on the way, or else the variable."""
        names = (step.name for step in reversed(self.steps) if isinstance(step, Attribute))
        return next(names, self.name)

    @property
    def is_internal(self) -> bool:
        """Whether only the compiled code can reach it."""
        return self.root in (Root.LOCAL, Root.INTERMEDIATE)

    def is_within(self, other: "Path") -> bool:
        """Whether this is `other`, or an attribute or an item of it at any depth."""
        return (self.name, self.steps[: len(other.steps)]) == (other.name, other.steps)

    @property
    def code(self) -> str:
        """The path as it can stand in a line of Python."""
        return (f"arg{self.name}" if self.root == Root.UNNAMED else self.name) + self._trailers

    @property
    def _trailers(self) -> str:
        return "".join(
            f".{s.name}" if isinstance(s, Attribute) else f"[{s.key}]" for s in self.steps
        )

    def __str__(self) -> str:
        if self.root != Root.UNNAMED:
            return self.code
        return f"(argument {self.name}){self._trailers}" if self.steps else f"argument {self.name}"
