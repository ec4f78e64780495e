"""Chooses the calls that the ranks of a running job compare together."""

from dataclasses import dataclass

from inspector.rerun import lockstep

#: How long a rank holds up its job for the others to come to the same call.
WAIT_SECONDS = 5.0
_MOST_MISSES, _MOST_RETRIES = 3, 8


@dataclass
class Schedule:
    """For the calls of one function in one grad mode, since one rank alone may evaluate.

    It changes only by what all ranks learn at a meeting, so they all try the same numbers.
    """

    name: str
    has_grad: bool
    #: The factor by which the numbers of the calls grow.
    thinning: float
    calls: int = 0
    #: The first call compiles, and shows whether the function communicates.
    due: float = 2
    #: Whether this rank has compiled since the last comparison.
    is_owed: bool = True
    _misses: int = 0
    _retries: int = 0

    @property
    def is_given_up(self) -> bool:
        return self._misses >= _MOST_MISSES

    def is_due(self) -> bool:
        return self.calls >= self.due and not self.is_given_up

    def meet(self) -> bool:
        """Whether all ranks have come to this call."""
        self.due = self.calls * self.thinning
        # A rank that evaluates alone must not outwait the others at their next training step.
        seconds = WAIT_SECONDS if self.has_grad else WAIT_SECONDS / 2
        if lockstep.have_all_come(f"{self.name}/{self.has_grad}/{self.calls}", seconds):
            self._misses = 0
            return True
        self._misses += 1
        return False

    def retry(self) -> None:
        """This call cannot be compared, so the ranks try the next one."""
        self._retries += 1
        if self._retries <= _MOST_RETRIES:
            self.due = self.calls + 1

    def compared(self) -> None:
        self.is_owed, self._retries = False, 0
