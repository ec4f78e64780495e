"""Running as if nothing had been compiled."""

from collections.abc import Iterator
from contextlib import contextmanager

from inspector.compat.torch import caches
from inspector.rerun.isolation import SizeHistory
from inspector.tracing import specialize


@contextmanager
def cold_caches() -> Iterator[None]:
    with (
        caches.set_aside(),
        caches.without_graphs_from_disk(),
        SizeHistory().in_use(),
        specialize.caches_set_aside(),
    ):
        yield
