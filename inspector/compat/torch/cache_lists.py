"""Dynamo's list of entries for some code, read safely from any thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from inspector.compat.torch import caches
from inspector.compat.torch.entries import Entry


@contextmanager
def held_still() -> Iterator[bool]:
    """Keeps compiles and resets out, which free entries. False if one is under way."""
    lock = caches.compile_lock()
    is_free = lock.acquire(blocking=False)
    try:
        yield is_free
    finally:
        if is_free:
            lock.release()


def suppresses_errors() -> bool:
    return bool(getattr(torch._dynamo.config, "suppress_errors", False))


def counted_with(entries: list[Entry]) -> int:
    """How many count towards the recompile limit for the objects and region of the first."""

    def objects(entry: Entry) -> dict[str, Any]:
        matched = getattr(entry._guards, "id_matched_objs", {})
        return {name: held for name, ref in matched.items() if (held := ref()) is not None}

    own = objects(entries[0])
    region = (each for each in entries if each.region == entries[0].region)
    return sum(all(own.get(n) is held for n, held in objects(each).items()) for each in region)
