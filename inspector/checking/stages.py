"""The part of `check` that all compilers share: try each stage in turn until one departs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from inspector.model import Check, Verdict
from inspector.rerun.accuracy import Compared


class NotCompared(Exception):
    """Nothing can be said of the function, for the reason in the message."""


class Checker(ABC):
    """Checks one call. A subclass knows its compiler's stages, and how to find a node in them."""

    name: str
    #: The start of the message for a departure, with `{stage}` to fill in.
    departs: str
    reference_name: str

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
            result = Check(Verdict.NOT_COMPARED, message=message)
            self.compared.clear()
        result.compared = list(dict.fromkeys(self.compared))
        result.notes = list(dict.fromkeys([*self.notes, *result.notes]))
        return result

    def passed(self, found: Compared, agrees: str) -> Check:
        """The result for a last stage that does not depart. `agrees` says so, as a clause."""
        verdict = Verdict.EQUAL if found.is_equal else Verdict.ROUNDING
        theirs = self.reference_name
        message = f"`{self.name}` {agrees}{', up to rounding' * (not found.is_equal)}."
        if found.improvement:
            message = (
                f"`{self.name}` differs from {theirs}, and {theirs} is the less accurate side: "
                f"{found.improvement}. The compiled value is the one that float64 gives."
            )
        elif found.accuracies:
            first = found.accuracies[0]
            message += (
                f" Against float64, {first.name} is off by {first.compiled} compiled, and by "
                f"{first.eager} in {theirs}."
            )
        return Check(verdict, message=message, results=found.accuracies)

    def _first_departure(self) -> Check:
        for stage in self.stages():
            if how := self.departure(stage):
                message = f"`{self.name}` {self.departs.format(stage=stage)}: {how.rstrip('.')}."
                self.blame(stage, result := Check(Verdict.WRONG, stage, None, message))
                return result
        return self.agreement()
