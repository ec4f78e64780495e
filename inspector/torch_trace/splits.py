"""Which graph break had a frame compiled apart from the function that the user compiled."""

from collections.abc import Sequence

from inspector.model import Break, Location


class Splits:
    def __init__(self) -> None:
        #: For each line on the stack at a break, the first break that it led to.
        self._by_line: dict[tuple[str, int], Location] = {}
        self._by_frame: dict[str, Location] = {}
        self._latest: dict[str, Location] = {}

    def add(self, site: Break, stack: Sequence[tuple[str, int]]) -> None:
        # DDP breaks around the model, and hands it the caller's own arguments.
        if site.origin and not (site.internal and site.culprit):
            self._latest[site.function] = site.origin
            for line in stack:
                self._by_line.setdefault(line, site.origin)

    def find(self, function: str, frame: str, file: str, name: str) -> Location | None:
        """For a frame that is not the first in a call of `function`. `name` is that of its code."""
        line = name.rpartition("_at_")[2]
        resumed = self._by_line.get((file, int(line))) if line.isdecimal() else None
        # A function that breaks, or is called by one that dynamo gave up, is compiled right after.
        if found := resumed or self._by_frame.get(frame) or self._latest.get(function):
            self._by_frame[frame] = found
        return found
