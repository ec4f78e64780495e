"""The public functions that take any compiled thing."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from inspector.adapters.base import adapter_for
from inspector.display import Displayable
from inspector.model import Cause, Check, Journal
from inspector.observe import held_caches
from inspector.recording import Recording, observed


def peek(compiled: Any, /) -> Recording:
    """What a compiled function, module or PyTensor function holds now. Runs nothing."""
    journal = adapter_for(compiled).peek()
    journal.held = held_caches.read(journal)
    return Recording(journal)


def would_recompile(compiled: Any, /, *args: object, **kwargs: object) -> list[Cause]:
    """Why this call would miss the cache. Empty only if a hit is certain. Compiles nothing."""
    return adapter_for(compiled).forecast(args, kwargs).causes


def check(fn: Any, /, *args: object, kwargs: Mapping[str, object] | None = None) -> Check:
    """Finds the first stage, and the node, where a compiled result departs from its reference."""
    return adapter_for(fn).check(args, dict(kwargs or {}))


def profile(
    fn: Any,
    /,
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    backward: bool = False,
    backends: Iterable[str] | None = None,
) -> Recording:
    """Compiles if need be, and measures time and memory beside eager. The state is put back.

    A PyTensor function is also built on `backends`, which are all that are installed by default.
    """
    from inspector.profiling.measuring import measure

    with adapter_for(fn).trials(args, dict(kwargs or {}), backward, backends) as trials:
        return Recording(measure(trials, partial(observed, profile=True), backward))


def tune(
    fn: Any,
    /,
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    backward: bool = False,
    calls: int | None = None,
    seconds: float | None = None,
    allow: Iterable[str] | None = None,
) -> Recording:
    """Searches for the fastest way to run a function. `Recording.tunings` has the one result.

    With `calls`, the time of compiling counts too, beside that of so many calls. The search takes
    up to `seconds`, by default 300. `allow` names the trades that the winner may make:
    `frozen_weights`, `lower_precision` and `unchecked_guards`.
    """
    from inspector.tuning.goal import Goal

    goal, recording = Goal.of(calls, seconds, allow), Recording(Journal())
    with recording._filling() as on_change:
        adapter_for(fn).tune(
            args, dict(kwargs or {}), backward, goal, recording._journal, on_change
        )
    return recording


def viewable(thing: Any) -> object:
    """What `%inspect` displays for a thing."""
    shown = thing if isinstance(thing, Recording | Displayable) else adapter_for(thing).view()
    return Recording(shown) if isinstance(shown, Journal) else shown
