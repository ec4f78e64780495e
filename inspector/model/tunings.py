"""The settings that were tried on a function, and what each gave. None means not measured."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from inspector.model.checks import Verdict

FROZEN_WEIGHTS = "frozen_weights"
LOWER_PRECISION = "lower_precision"
UNCHECKED_GUARDS = "unchecked_guards"
#: The names that `allow` takes, each with its risk.
TRADES = {
    FROZEN_WEIGHTS: "later changes to the weights are not seen.",
    LOWER_PRECISION: "results keep two or three digits.",
    UNCHECKED_GUARDS: "later changes to a module's attributes are not seen.",
}


@dataclass(eq=False)
class Trial:
    """One way to run a function."""

    #: What it changes, by name. Empty for the present settings; `{"compile": False}` is eager.
    settings: dict[str, bool] = field(default_factory=dict)
    compile_seconds: float | None = None
    #: One call that compiles nothing, averaged over the sizes that were seen.
    seconds: float | None = None
    peak_bytes: int | None = None
    #: The largest relative error among the results, against float64.
    error: float | None = None
    #: What `allow` must name for it to be chosen.
    needs: tuple[str, ...] = ()
    #: Why it cannot be chosen. Empty if it can.
    problem: str = ""
    code: str = ""
    #: Its settings in words.
    name: str = ""
    verdict: Verdict = Verdict.NOT_COMPARED
    #: The 95% interval of the baseline's `seconds` over these.
    spread: tuple[float, float] | None = None
    #: What must hold for its results to stay right, or for its gain to last.
    conditions: tuple[str, ...] = ()
    #: The launches in one call, by what each computes.
    kernels: dict[str, int] = field(default_factory=dict)
    #: True if an earlier trial had built some of its kernels, so that a cold compile takes longer.
    shares_kernels: bool = False
    #: True if it was timed again, in a new round, after it had come out best.
    is_confirmed: bool = False
    #: The seconds after which it was stopped, if it did not end in time.
    stopped_after: float | None = None

    def __post_init__(self) -> None:
        #: The options that the function was compiled with. A file does not hold them.
        self._keywords: dict[str, Any] | None = None

    def apply(self, fn: Any) -> Any:
        """Does to `fn` what `code` does, and gives the callable with these settings."""
        return resolve_name("inspector.adapters.base:adapter_for")(fn).with_settings(self)


@dataclass
class Restart:
    """One way to start a new process, and how long its warm-up calls then took."""

    name: str
    seconds: float | None = None
    code: str = ""
    problem: str = ""


@dataclass(eq=False)
class Tuning:
    """The search for the fastest way to run one function."""

    function: str
    #: The first has the present settings.
    trials: list[Trial] = field(default_factory=list)
    #: The calls that the time is summed over. None if only a steady call counts.
    calls: int | None = None
    allow: tuple[str, ...] = ()
    #: The baseline's time over the best's, with compiling if there are `calls`, and its interval.
    speedup: float | None = None
    spread: tuple[float, float] | None = None
    #: The position of the best among the trials.
    chosen: int = 0
    #: What was not tried or not done, and why.
    notes: list[str] = field(default_factory=list)
    #: Calls that build every graph of the best trial, as code.
    warm_up: str = ""
    restarts: list[Restart] = field(default_factory=list)
    #: What is being tried now. Empty once the search has ended.
    status: str = ""
    was_interrupted: bool = False

    def __post_init__(self) -> None:
        if self.chosen and self.chosen not in range(len(self.trials)):
            raise ValueError("the best trial is not among the trials")

    @property
    def baseline(self) -> Trial:
        return self.trials[0]

    @property
    def best(self) -> Trial:
        return self.trials[self.chosen]
