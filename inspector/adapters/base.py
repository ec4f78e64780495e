"""What the public functions can ask of a thing, and finding the adapter that answers."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, ClassVar

from inspector.errors import InspectorError
from inspector.model import Check, Forecast, Journal, Trial

if TYPE_CHECKING:
    from inspector.tuning.goal import Goal

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Backends = Iterable[str] | None

_COMPILED = "a function or module from torch.compile, a PyTensor function, or a function from jit"
_VIEWABLE = "a compiled function or module, a PyTensor function or variable, an op or a recording"


class Adapter:
    """A subclass registers itself. This class answers for a thing that none of them accepts."""

    kinds: ClassVar[list[type["Adapter"]]] = []

    def __init_subclass__(cls) -> None:
        Adapter.kinds.append(cls)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    @staticmethod
    def accepts(thing: object) -> bool:
        raise NotImplementedError

    def peek(self) -> Journal:
        raise self._refusal("peek", _COMPILED)

    def forecast(self, args: Args, kwargs: Kwargs) -> Forecast:
        raise self._refusal("would_recompile", _COMPILED)

    def check(self, args: Args, kwargs: Kwargs) -> Check:
        from inspector.checking.torch import check

        return check(self.thing, args, kwargs)

    def trials(
        self, args: Args, kwargs: Kwargs, backward: bool, backends: Backends
    ) -> AbstractContextManager[Any]:
        """The calls that `profile` times."""
        from inspector.profiling.trials import of_torch

        if backends is not None:
            raise InspectorError("`backends` is for a PyTensor function or a PyMC model.")
        return of_torch(self.thing, args, kwargs, backward)

    def tune(
        self,
        args: Args,
        kwargs: Kwargs,
        backward: bool,
        goal: "Goal",
        journal: Journal,
        on_change: Callable[[], None],
    ) -> None:
        """Adds a tuning to `journal`, and calls `on_change` as that grows."""
        from inspector.tuning.entry import tune

        tune(self.thing, args, kwargs, backward, goal, journal, on_change)

    def with_settings(self, trial: Trial) -> Any:
        from inspector.tuning.entry import apply

        return apply(trial, self.thing)

    def view(self) -> object:
        """What `%inspect` displays: a record, or a journal for the dashboard."""
        raise self._refusal("%inspect", _VIEWABLE)

    def _refusal(self, action: str, accepted: str) -> InspectorError:
        return InspectorError(f"{action} takes {accepted}; got {type(self.thing).__name__}")


def adapter_for(thing: object) -> Adapter:
    # A thing cannot come from a library that was never imported, so that library stays unloaded.
    for module in iter_modules([str(Path(__file__).parent)]):
        if module.name in sys.modules:
            import_module(f"{__package__}.{module.name}")
    return next((kind for kind in Adapter.kinds if kind.accepts(thing)), Adapter)(thing)
