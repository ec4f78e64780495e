"""`explore`: controls that compile and run a function, above the dashboard of those runs."""

from collections.abc import Mapping
from typing import Any

from inspector.explorer.panel import Explorer
from inspector.explorer.subjects import subject_for


def explore(fn: Any, /, *args: object, kwargs: Mapping[str, object] | None = None) -> Explorer:
    """Opens a widget in which you choose a device, backend and sizes, run `fn` and watch its cache.

    The widget compiles into a cache of its own.

    Args:
        fn: A torch function, a module or a PyTensor function.
        *args: Example positional arguments.
        kwargs: Example keyword arguments.

    Returns:
        The widget.
    """
    return Explorer(subject_for(fn, args, dict(kwargs or {})))
