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
    """Shows what a compiled function holds in its cache right now.

    It runs and compiles nothing, and does not change the order of the cache. An entry that was
    compiled outside a recording has no `aten` or `backward` stage, because torch does not keep
    them.

    Args:
        compiled: A function or module from `torch.compile`, a `jit` function or a PyTensor
            function.

    Returns:
        A recording with the cached compilations and no calls.

    Raises:
        InspectorError: If `compiled` is none of these.
    """
    journal = adapter_for(compiled).peek()
    journal.held = held_caches.read(journal)
    return Recording(journal)


def would_recompile(compiled: Any, /, *args: object, **kwargs: object) -> list[Cause]:
    """Predicts whether a call would recompile, and why, without making the call.

    It compiles nothing and does not change the order of the cache.

    Args:
        compiled: A function or module from `torch.compile`, a `jit` function or a PyTensor
            function.
        *args: The positional arguments of the call.
        **kwargs: The keyword arguments of the call.

    Returns:
        The causes of the recompile. The list is empty only if a cache hit is certain. It holds one
            cause of kind `unknown` when nothing is compiled yet, when code after a graph break
            would run, when the module itself has hooks, or when a guard reads through your own
            `__getattr__` or descriptor.
    """
    return adapter_for(compiled).forecast(args, kwargs).causes


def check(fn: Any, /, *args: object, kwargs: Mapping[str, object] | None = None) -> Check:
    """Checks that a compiled function gives the right result, and finds where it goes wrong.

    A torch function is compared with eager mode, and a PyTensor function with a reference run of
    its graph.

    Args:
        fn: The compiled function or module, `jit` function or PyTensor function.
        *args: The positional arguments to call it with.
        kwargs: The keyword arguments to call it with.

    Returns:
        The verdict and, for a mismatch, the first stage and node that differ. It is truthy if the
            results are equal or differ only by rounding.
    """
    return adapter_for(fn).check(args, dict(kwargs or {}))


def profile(
    fn: Any,
    /,
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    backward: bool = False,
    backends: Iterable[str] | None = None,
) -> Recording:
    """Measures the time and memory of a compiled function, and compares them with eager mode.

    The function is compiled first if necessary. State that the calls change is restored afterwards.

    Args:
        fn: The function or module to measure, or a PyTensor function.
        *args: The positional arguments to call it with.
        kwargs: The keyword arguments to call it with.
        backward: Include the backward pass.
        backends: For a PyTensor function, the backends to compare. The default is all that are
            installed.

    Returns:
        A recording with the result in `Recording.profiles`.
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
    """Searches compiler settings for the fastest way to run a function with the same results.

    Args:
        fn: The function or module to tune, or a PyTensor function.
        *args: The positional arguments to call it with.
        kwargs: The keyword arguments to call it with.
        backward: Include the backward pass.
        calls: The number of calls that you expect to make. If given, the search minimizes compile
            time plus the time of these calls. By default, compile time is ignored.
        seconds: The time budget for the search. The default is 300.
        allow: The trade-offs that the best trial may make: `frozen_weights` (later changes to the
            weights are ignored), `lower_precision` (results keep two or three digits) and
            `unchecked_guards` (later changes to a module's attributes are ignored).

    Returns:
        A recording with the result in `Recording.tunings`.

    Raises:
        InspectorError: If `calls`, `seconds` or `allow` is invalid.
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
