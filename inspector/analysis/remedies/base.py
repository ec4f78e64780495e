"""What a remedy is, and how one is chosen."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, dataclass_transform

from inspector.model import Cause, Location, Path
from inspector.model.values import show


@dataclass(frozen=True)
class Change:
    """One thing that changed under one function, once or many times."""

    history: list[Cause]
    #: True if PyTensor wrote the torch code, so that the user cannot edit it.
    generated: bool = False

    @property
    def target(self) -> Path:
        return self.history[0].path

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(sorted({dim for cause in self.history for dim in cause.dims}))

    def __getattr__(self, name: str) -> Any:
        """Other facts, such as `kind` and `old`, are those of the first cause or its path."""
        first = self.history[0]
        return getattr(first.path if name in ("root", "role") else first, name)


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Remedy:
    """Something to do about a finding.

    A subclass gives its `wording`, in which `{target}` and its other fields stand in braces.
    """

    target: Path | Location | str | None
    wording: ClassVar[str]
    #: True if the remedy is to accept the recompile.
    accepts: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @property
    def names_target(self) -> bool:
        return "{target}" in self.wording

    def __str__(self) -> str:
        words = {each.name: _WORDS[each.name](getattr(self, each.name)) for each in fields(self)}
        return self.wording.format(self=self, **words)


_WORDS: dict[str, Callable[[Any], str]] = {
    "target": lambda target: target.code if isinstance(target, Path) else str(target),
    "old": show,
    "new": show,
    "dims": lambda dims: str(dims[0] if len(dims) == 1 else list(dims)),
    "location": lambda location: f" at {location}" if location else "",
}


class CauseRemedy(Remedy):
    """A remedy for a recompile. Its fields are filled from the `Change`.

    The class keywords are its conditions: each names a fact of the change, and gives the value or
    the values that it must have. `applies` holds any further one. Of the remedies that fit, one
    with only a `kind` comes last, and otherwise the first that was defined is chosen.
    """

    target: Path
    _conditions: ClassVar[dict[str, Any]]
    _known: ClassVar[list[type["CauseRemedy"]]] = []

    def __init_subclass__(cls, **conditions: Any) -> None:
        super().__init_subclass__()
        cls._conditions = conditions
        cls._known.append(cls)
        cls._known.sort(key=lambda each: len(each._conditions) == 1 and "applies" not in vars(each))

    @staticmethod
    def applies(change: Change) -> bool:
        return True

    @classmethod
    def of(cls, change: Change) -> Self | None:
        for fact, wanted in cls._conditions.items():
            if getattr(change, fact) not in (wanted if isinstance(wanted, tuple) else [wanted]):
                return None
        facts = {each.name: getattr(change, each.name) for each in fields(cls)}
        return cls(**facts) if cls.applies(change) else None


def remedy_for(change: Change) -> CauseRemedy | None:
    return next(filter(None, (each.of(change) for each in CauseRemedy._known)), None)
