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
    FROZEN_WEIGHTS: "later changes to the weights are ignored.",
    LOWER_PRECISION: "results keep two or three digits.",
    UNCHECKED_GUARDS: "later changes to a module's attributes are ignored.",
}


@dataclass(eq=False)
class Trial:
    """One combination of settings that `tune` tried. `None` means not measured."""

    settings: dict[str, bool] = field(default_factory=dict)
    """What it changes, by name. Empty for the current settings; `{"compile": False}` is eager."""
    compile_seconds: float | None = None
    """The compile time."""
    seconds: float | None = None
    """The time of a call that compiles nothing, averaged over the sizes that were seen."""
    peak_bytes: int | None = None
    """The peak memory of a call."""
    error: float | None = None
    """The largest relative error among the results, against float64."""
    needs: tuple[str, ...] = ()
    """The trade-offs that `allow` must include for this trial to be chosen."""
    problem: str = ""
    """Why it cannot be chosen. Empty if it can."""
    code: str = ""
    """The code that applies these settings."""
    name: str = ""
    """Its settings in words."""
    verdict: Verdict = Verdict.NOT_COMPARED
    """Whether its results are right, as in `Check.verdict`."""
    spread: tuple[float, float] | None = None
    """The 95% confidence interval of its speedup over the baseline."""
    conditions: tuple[str, ...] = ()
    """What must hold for its results to stay right, or for its speedup to last."""
    kernels: dict[str, int] = field(default_factory=dict)
    """The number of kernel launches in one call, by what they compute."""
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
        """Applies these settings to a function, as `code` does.

        Like `code`, it changes the model or optimizer in place for channels-last weights, repeated
        blocks and a fused step, and TF32 holds for the whole process. Unlike `code`, it freezes
        only the returned callable.

        Args:
            fn: The function or module that was tuned.

        Returns:
            The callable with these settings.
        """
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
    """The result of `tune` for one function: every trial, and the best of them."""

    function: str
    """The name of the function or module."""
    trials: list[Trial] = field(default_factory=list)
    """The trials. The first has the current settings."""
    calls: int | None = None
    """The number of calls that compile time is weighed against. `None` if it is ignored."""
    allow: tuple[str, ...] = ()
    """The trade-offs that were allowed."""
    speedup: float | None = None
    """The baseline's time divided by the best trial's. With `calls`, both include compiling."""
    spread: tuple[float, float] | None = None
    """The 95% confidence interval of the speedup."""
    #: The position of the best among the trials.
    chosen: int = 0
    notes: list[str] = field(default_factory=list)
    """What was not tried or not done, and why."""
    warm_up: str = ""
    """Code for the calls that build every graph of the best trial."""
    restarts: list[Restart] = field(default_factory=list)
    """Ways to start a new process, and how long the warm-up took with each."""
    #: What is being tried now. Empty once the search has ended.
    status: str = ""
    was_interrupted: bool = False

    def __post_init__(self) -> None:
        if self.chosen and self.chosen not in range(len(self.trials)):
            raise ValueError("the best trial is not among the trials")

    @property
    def baseline(self) -> Trial:
        """The trial with the current settings."""
        return self.trials[0]

    @property
    def best(self) -> Trial:
        """The trial that was chosen."""
        return self.trials[self.chosen]
