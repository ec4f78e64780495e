"""`explore`: controls that compile and run a function, above the dashboard of those runs."""

from collections.abc import Mapping
from typing import Any

from inspector.explorer.panel import Explorer
from inspector.explorer.subjects import subject_for


def explore(fn: Any, /, *args: object, kwargs: Mapping[str, object] | None = None) -> Explorer:
    """A widget to choose the device, backend and sizes, run `fn`, and watch its cache.

    `fn` is a torch function, a module or a PyTensor function. The widget has a cache of its own.
    """
    return Explorer(subject_for(fn, args, dict(kwargs or {})))
