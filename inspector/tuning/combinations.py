"""Which combination of settings to try next."""

import math
from collections.abc import Callable, Iterable, Iterator

from inspector.analysis import tunings
from inspector.model import Tuning
from inspector.tuning.facts import Facts
from inspector.tuning.settings import (
    Compile,
    Eager,
    Edits,
    Inductor,
    Promise,
    Setting,
    Settings,
    each_of,
    recipe_for,
)

Kind = type[Setting]


class Combinations:
    """All that promise much go first, together. Then the leaders change one setting at a time."""

    def __init__(self, facts: Facts, start: Settings, accepts: Callable[[Settings], bool]) -> None:
        """Every trial has the settings of `start`. `accepts` can refuse a combination."""
        self._facts, self._start, self._accepts = facts, start, accepts
        new = (kind for kind in Setting.known.values() if not facts.has_options(kind.options))
        promises = {kind: kind.promise(facts) for kind in new}
        self._kinds = sorted(filter(promises.get, promises), key=lambda kind: -promises[kind])
        self._likely = [kind for kind in self._kinds if promises[kind] == Promise.HIGH]

    def in_order(self, tuning: Tuning) -> Iterator[Settings]:
        """It may give one twice, or one that has been tried."""
        allowed = [kind for kind in self._kinds if self._is_allowed(kind, tuning)]
        trades = [kind for kind in self._kinds if kind not in allowed]
        bold = self._joined(self._start, (kind for kind in self._likely if kind in allowed))
        best, fastest = (
            {**self._start, **tuning.trials[tunings.winner(tuning, calls)].settings}
            for calls in (tuning.calls, None)
        )
        # This costs no compile.
        yield self._joined(
            self._start, sorted(_outside_compiler(allowed), key=lambda k: k is not Eager)
        )
        yield from (self._start, bold)
        # Each trade is measured early, on top of the rest, so that the user can weigh it.
        for name in dict.fromkeys(kind.needs for kind in trades if kind in self._likely):
            own = [kind for kind in trades if kind in self._likely and name in self._needs(kind)]
            is_compiled = recipe_for(self._facts.subject, fastest).keywords is not None
            yield self._joined(fastest if is_compiled else bold, own[:1])
        centre: Settings
        for centre in (best, fastest):
            yield from (self._swapped_in(centre, kind) for kind in allowed)
        for centre in (best, fastest, bold):
            yield from (self._without(centre, kind) for kind in reversed(each_of(centre)))
        yield self._joined(bold, (kind for kind in trades if kind in self._likely))
        yield from (self._swapped_in(fastest, kind) for kind in trades)

    def _needs(self, kind: Kind) -> set[str]:
        return {each.needs for each in (kind, *each_of(kind.requires(self._facts)))} - {""}

    def _is_allowed(self, kind: Kind, tuning: Tuning) -> bool:
        return self._needs(kind) <= set(tuning.allow)

    def _joined(self, settings: Settings, kinds: Iterable[Kind]) -> Settings:
        """With each of `kinds` that goes with those before it."""
        for kind in kinds:
            new: Settings = {**settings, **kind.requires(self._facts), kind.key: kind.value}
            if kind is Eager:
                new = {each.key: each.value for each in each_of(new) if not each.is_for_compiler}
            elif kind.is_for_compiler:
                new = self._compiling(new)
            settings = new if self._is_coherent(new) else settings
        return settings

    def _swapped_in(self, settings: Settings, new: Kind) -> Settings:
        """With a setting, in the place of those that it cannot go with."""
        fitting = (k for k in each_of(settings) if k.key not in new.excludes)
        rest = {kind.key: kind.value for kind in fitting if new.key not in kind.excludes}
        joined = self._joined(rest, [new])
        return settings if joined is rest else joined

    def _compiling(self, given: Settings) -> dict[str, bool]:
        """With what it takes for inductor to compile the subject."""
        settings = {key: value for key, value in given.items() if key != Eager.key}
        if self._facts.subject.keywords is None:
            return {**settings, **Compile.requires(self._facts), Compile.key: True}
        return settings | ({Inductor.key: True} if Inductor in self._kinds else {})

    def _without(self, settings: Settings, kind: Kind) -> Settings:
        rest = {key: value for key, value in settings.items() if key != kind.key}
        return rest if kind is not Edits and self._is_coherent(rest) else settings

    def _is_coherent(self, settings: Settings) -> bool:
        kinds = each_of(settings)
        if any(kind.is_for_compiler for kind in kinds) and settings != self._compiling(settings):
            return False
        return (
            all(kind in self._kinds or kind is Edits for kind in kinds)
            and all(kind.requires(self._facts).items() <= settings.items() for kind in kinds)
            and not any(key in settings for kind in kinds for key in kind.excludes)
            and self._accepts(settings)
        )


def _outside_compiler(kinds: list[Kind]) -> list[Kind]:
    return [kind for kind in kinds if not kind.is_for_compiler and kind is not Compile]


def slowdown(settings: Settings) -> float:
    """How many times as long as the baseline's a compile with these settings may take."""
    return math.prod(kind.slows_compile for kind in each_of(settings))
