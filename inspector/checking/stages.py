"""The part of `check` that all compilers share: try each stage in turn until one departs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from inspector.model import Check


class NotCompared(Exception):
    """Nothing can be said of the function, for the reason in the message."""


class Checker(ABC):
    """Checks one call. A subclass knows its compiler's stages, and how to find a node in them."""

    name: str
    #: The start of the message for a departure, with `{stage}` to fill in.
    departs: str

    def __init__(self) -> None:
        self.compared: list[str] = []
        self.notes: list[str] = []

    @abstractmethod
    def stages(self) -> Iterable[str]:
        """The stages to try, earliest first."""

    @abstractmethod
    def departure(self, stage: str) -> str | None:
        """Runs the call as of a stage, and says how it departs. Adds the stage to `compared`."""

    @abstractmethod
    def blame(self, stage: str, result: Check) -> None:
        """Adds the graph and the node at fault to the result for the stage that departed."""

    @abstractmethod
    def agreement(self) -> Check:
        """The result when no stage has departed."""

    def check(self) -> Check:
        try:
            result = self._first_departure()
        except NotCompared as reason:
            message = f"`{self.name}` was not compared: {str(reason).rstrip('.')}."
            result = Check(False, message=message)
        result.compared = list(dict.fromkeys(self.compared))
        result.notes = list(dict.fromkeys(self.notes))
        return result

    def _first_departure(self) -> Check:
        for stage in self.stages():
            if how := self.departure(stage):
                message = f"`{self.name}` {self.departs.format(stage=stage)}: {how.rstrip('.')}."
                self.blame(stage, result := Check(False, stage, None, message))
                return result
        return self.agreement()
