"""Tells how far a search for fixes is."""

from collections.abc import Callable
from time import perf_counter

from inspector.rerun.interrupts import Interrupts


class Progress(Interrupts):
    def __init__(self, say: Callable[[str], None], guess: float) -> None:
        """`guess` is the seconds of a trial, until one has been made."""
        super().__init__()
        self._say, self._guess = say, guess
        self.trials = 0
        self._began = perf_counter()

    def trying(self, edit: str, more: int) -> None:
        """`more` edits are known that may be tried after this one."""
        self.check()
        each = (perf_counter() - self._began) / self.trials if self.trials else self._guess
        self.trials += 1
        seconds = max(each * (more + 1), 1)
        left = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
        self._say(f"Edit {self.trials} of {self.trials + more}, about {left} left: {edit}")
