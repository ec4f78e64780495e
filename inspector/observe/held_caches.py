"""Reads the compilers' own lists of cache entries. Each compiler's observer adds its reader."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from inspector.model import Compilation, Journal
from inspector.model.cache_keys import HeldCache
from inspector.observe import hub

#: Gives the caches that these compilations are, or were, entries of.
Reader = Callable[[list[Compilation]], Iterable[HeldCache]]

_readers: list[Reader] = []


def reader(read: Reader) -> Reader:
    _readers.append(read)
    return read


def read(journal: Journal) -> list[HeldCache]:
    held: list[HeldCache] = []
    for each in _readers:
        with hub.contained("Reading the caches"):
            held += list(each(list(journal.compilations)))
    return held


@contextmanager
def kept(journal: Journal) -> Iterator[None]:
    """Inside, the lists are read when someone asks. At the end they are written down."""
    journal.read_held = partial(read, journal)
    try:
        yield
    finally:
        journal.held, journal.read_held = read(journal), None
