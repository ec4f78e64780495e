"""What the user asks of a search."""

import math
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from inspector.errors import InspectorError
from inspector.model.tunings import TRADES
from inspector.observe.values import describe

DEFAULT_SECONDS = 300.0
#: The module that defines `generate`.
GENERATION = "transformers.generation.utils"


@dataclass(frozen=True)
class Goal:
    calls: int | None = None
    seconds: float = DEFAULT_SECONDS
    allow: tuple[str, ...] = ()
    began: float = field(default_factory=perf_counter)

    def begun(self) -> "Goal":
        """The same, with its time counted from now."""
        return replace(self, began=perf_counter())

    @property
    def deadline(self) -> float:
        return self.began + self.seconds

    @property
    def for_fixes(self) -> float:
        """The seconds that the search for fixes may take, which comes first."""
        return self.seconds / 2

    @classmethod
    def of(cls, calls: Any, seconds: Any, allow: Any) -> "Goal":
        """Checks the options of `tune`."""
        if calls is not None and (type(calls) is not int or calls < 1):
            raise InspectorError(f"calls must be a whole number above 0, not {describe(calls)}.")
        seconds = DEFAULT_SECONDS if seconds is None else seconds
        if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
            raise InspectorError(f"seconds must be a number above 0, not {describe(seconds)}.")
        names = list(allow) if isinstance(allow, list | tuple | set | frozenset) else [allow]
        for name in (each for each in names if allow is not None and each not in [*TRADES]):
            raise InspectorError(f"allow takes {', '.join(TRADES)}; got {describe(name)}.")
        return cls(calls, float(seconds), tuple(each for each in TRADES if each in names))
