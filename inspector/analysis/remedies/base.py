"""What a remedy is, and how one is chosen."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, Self, dataclass_transform

from inspector.model import Advice, Caller, Cause, Compilation, Finding, Location, Path, Root
from inspector.model.values import Described, show
from inspector.observe.sources import library_of

#: Tensors, as code, each with some of its dimensions.
Dimensions = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Change:
    """What changed under one function in one way, once or many times."""

    history: list[Cause]
    #: The compile that the first change led to.
    compilation: Compilation

    @property
    def target(self) -> Path:
        return self.history[0].path

    @property
    def sizes(self) -> Dimensions:
        """Every tensor whose sizes changed, with all of those dimensions."""
        found: dict[str, set[int]] = defaultdict(set)
        for cause in self.history:
            for path in cause.paths:
                found[path.code].update(cause.dims)
            for tied in cause.tied:
                found[tied.path.code].add(tied.index)
        return tuple((name, tuple(sorted(dims))) for name, dims in found.items())

    @property
    def caller(self) -> Caller:
        return self.compilation.caller or Caller()

    @property
    def generated(self) -> bool:
        """Whether PyTensor wrote the torch code, so that the user cannot edit it."""
        return self.compilation.generated

    @property
    def on_jax(self) -> bool:
        """Advice is for torch, unless it has this among its conditions."""
        return self.compilation.backend == "jax"

    @property
    def dynamic(self) -> bool | None:
        return self.compilation.dynamic

    @property
    def editable(self) -> bool:
        """Whether the line that reads the value is the user's own."""
        at = self.history[0].location or self.compilation.location
        return at is None or not library_of(at.file)

    @property
    def held(self) -> bool:
        """Whether the user's own code has the value in hand before the call."""
        target = self.target
        if self.generated or target.root == Root.SETTING or target.name == "self":
            return True
        if target.root in (Root.ARGUMENT, Root.UNNAMED):
            return not self.caller.library
        return not target.is_internal and self.editable

    def in_callers_words(self) -> "Change":
        """With the caller's variables in the place of the parameters of a library's module."""
        passes = dict(self.caller.passes)

        def renamed(path: Path) -> Path:
            if path.root not in (Root.ARGUMENT, Root.UNNAMED) or path.name not in passes:
                return path
            own = Path.of(passes[path.name])
            return replace(path, root=Root.ARGUMENT, name=own.name, steps=own.steps + path.steps)

        history = [
            replace(
                cause,
                path=renamed(cause.path),
                others=tuple(map(renamed, cause.others)),
                tied=tuple(replace(each, path=renamed(each.path)) for each in cause.tied),
            )
            for cause in self.history
        ]
        return Change(history, self.compilation)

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
    #: The code that the wording recommends, with the same fields in braces.
    snippet: ClassVar[str] = ""
    #: True if the remedy is to accept the recompile.
    accepts: ClassVar[bool] = False
    #: False if it only says that nothing is known.
    advises: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @property
    def asks_for_change(self) -> bool:
        return self.advises and not self.accepts

    @property
    def names_target(self) -> bool:
        return "{target}" in self.wording

    def finding(
        self,
        kind: str,
        message: str,
        seconds: float = 0.0,
        location: Location | None = None,
        compilation: str = "",
    ) -> Finding:
        """A finding that has this remedy as its whole fix."""
        accepts = not self.asks_for_change
        found = Finding(kind, message, str(self), seconds, location, compilation, accepts=accepts)
        return replace(found, remedy=self.data, code=self.code)

    @property
    def data(self) -> Advice:
        return advice_of(self, [each.name for each in fields(self)])

    @property
    def code(self) -> str:
        return self._filled(self.snippet)

    def __str__(self) -> str:
        return self._filled(self.wording)

    def _filled(self, template: str) -> str:
        words = {f.name: _WORDS.get(f.name, str)(getattr(self, f.name)) for f in fields(self)}
        return template.format(self=self, **words)


def advice_of(record: object, names: Iterable[str]) -> Advice:
    """A remedy or an edit as data. Its kind is the name of its class, as `mark_dynamic`."""
    kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(record).__name__).lower()
    return Advice(kind, {name: as_json(getattr(record, name)) for name in names})


def as_json(value: Any) -> Any:
    """A path becomes Python code, and a value that JSON lacks becomes its text."""
    if isinstance(value, Path):
        return value.code
    if isinstance(value, Described) or (isinstance(value, float) and not math.isfinite(value)):
        return show(value)
    if is_dataclass(value):
        return {each.name: as_json(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, tuple | list):
        return list(map(as_json, value))
    return value if isinstance(value, int | float | None) else str(value)


def dims_text(dims: tuple[int, ...]) -> str:
    return str(dims[0] if len(dims) == 1 else list(dims))


def listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


_WORDS: dict[str, Callable[[Any], str]] = {
    "target": lambda target: target.code if isinstance(target, Path) else str(target),
    "old": show,
    "new": show,
    "dims": dims_text,
    "location": lambda location: f" at {location}" if location else "",
}


class CauseRemedy(Remedy):
    """A remedy for a recompile. Its fields are filled from the `Change`.

    The class keywords are its conditions: each names a fact of the change, and gives the value or
    the values that it must have. `applies` holds any further one. Of the remedies that fit, one
    for a whole `kind` comes last, and otherwise the first that was defined is chosen.
    """

    target: Path
    _conditions: ClassVar[dict[str, Any]]
    _known: ClassVar[list[type["CauseRemedy"]]] = []

    def __init_subclass__(cls, **conditions: Any) -> None:
        super().__init_subclass__()
        cls._conditions = conditions
        cls._known.append(cls)
        cls._known.sort(key=lambda each: each._is_general())

    @classmethod
    def _is_general(cls) -> bool:
        return cls._conditions.keys() <= {"kind", "held"} and "applies" not in vars(cls)

    @staticmethod
    def applies(change: Change) -> bool:
        return True

    @classmethod
    def of(cls, change: Change) -> Self | None:
        for fact, wanted in ({"on_jax": False} | cls._conditions).items():
            if getattr(change, fact) not in (wanted if isinstance(wanted, tuple) else [wanted]):
                return None
        facts = {each.name: getattr(change, each.name) for each in fields(cls)}
        return cls(**facts) if cls.applies(change) else None


class NoKnownFix(Remedy):
    reason: str
    advises = False
    wording = "No fix is known{reason}."


def remedy_for(change: Change) -> Remedy:
    found = next(filter(None, (each.of(change) for each in CauseRemedy._known)), None)
    if found is not None or change.held:
        return found or NoKnownFix(None, "")
    maker = f"`{change.caller.library}`" if change.caller.library else "the compiled code"
    return NoKnownFix(None, f": {maker} makes this change itself. Every graph stays cached")
