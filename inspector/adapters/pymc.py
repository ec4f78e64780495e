"""PyMC's models, and its wrappers of a PyTensor function."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

from pytensor.gradient import NullTypeGradError

from inspector.adapters.base import Adapter, Args, Backends, Kwargs
from inspector.adapters.pytensor import Function
from inspector.compat.pytensor import wrapped_function
from inspector.errors import InspectorError
from inspector.model import Check, Forecast, Journal, Trial
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.pytensor import functions
from inspector.recording import observed
from inspector.tuning.goal import Goal

_POINT = "one dict, such as `model.initial_point()`"


class Wrapper(Adapter):
    """What `compile_logp`, `compile_fn` and `logp_dlogp_function` return."""

    @staticmethod
    def accepts(thing: object) -> bool:
        return wrapped_function(thing) is not None

    def _function(self) -> Any:
        return wrapped_function(self.thing)

    def _call(self, args: Args, kwargs: Kwargs) -> tuple[Function, Args, Kwargs]:
        """The function, and its own arguments for those of the wrapper."""
        fn, given = self._function(), [*args, *kwargs.values()]
        if hasattr(self.thing, "set_extra_values") and len(given) == 1:
            return Function(fn), _gradient_arguments(fn, given[0]), {}
        if len(given) != 1 or not isinstance(given[0], Mapping):
            raise InspectorError(f"A PyMC function takes {_POINT}.")
        return Function(fn), (), given[0]

    def peek(self) -> Journal:
        return Function(self._function()).peek()

    view = peek

    def forecast(self, args: Args, kwargs: Kwargs) -> Forecast:
        function, args, kwargs = self._call(args, kwargs)
        return function.forecast(args, kwargs)

    def check(self, args: Args, kwargs: Kwargs) -> Check:
        function, args, kwargs = self._call(args, kwargs)
        return function.check(args, kwargs)

    def trials(
        self, args: Args, kwargs: Kwargs, backward: bool, backends: Backends
    ) -> AbstractContextManager[Any]:
        function, args, kwargs = self._call(args, kwargs)
        return function.trials(args, kwargs, backward, backends)

    def tune(
        self,
        args: Args,
        kwargs: Kwargs,
        backward: bool,
        goal: Goal,
        journal: Journal,
        on_change: Callable[[], None],
    ) -> None:
        function, args, kwargs = self._call(args, kwargs)
        function.tune(args, kwargs, backward, goal, journal, on_change)

    def with_settings(self, trial: Trial) -> Any:
        raise InspectorError(
            f"PyMC builds its own functions. Pass `{trial.code}` to the method that made this one, "
            "or in `compile_kwargs` to `pm.sample`."
        )


def _gradient_arguments(fn: Any, given: Any) -> list[Any]:
    """It takes the variables apart, or raveled into one vector."""
    blocking = sys.modules["pymc.blocking"]
    specs = zip(functions.labels(fn), fn.maker.inputs, strict=True)
    names = [name for name, spec in specs if not spec.implicit]
    if isinstance(given, blocking.RaveledVars):
        is_raveled = names != [name for name, *_ in given.point_map_info]
        given = given.data if is_raveled else blocking.DictToArrayBijection.rmap(given)
    if not isinstance(given, Mapping):
        return list(given) if isinstance(given, list | tuple) else [given]
    if absent := [name for name in names if name not in given]:
        raise InspectorError(
            f"The point has no `{absent[0]}`. If the function takes one raveled vector, pass "
            "`pm.blocking.DictToArrayBijection.map(point)`."
        )
    return [given[name] for name in names]


class Model(Wrapper):
    """A model stands for its log-density and gradient, on the default backend."""

    @staticmethod
    def accepts(thing: object) -> bool:
        pymc = sys.modules["pymc"]
        return isinstance(thing, getattr(pymc.model.core, "BaseModel", pymc.Model))

    def _function(self) -> Any:
        model = self.thing
        if not model.value_vars:
            raise InspectorError(
                "The model has no free variable, so it has no log-density to show."
            )
        # Only a recording sees the graph as written, and the lines behind a gradient.
        with observed() as journal, hub.only(journal), model:
            try:
                outputs = [model.logp()]
            except Exception as error:
                reason = error_text(error, lines=2)
                raise InspectorError(f"The model has no log-density: {reason}") from error
            # A model with an Op that has no gradient is sampled without one.
            with suppress(NotImplementedError, NullTypeGradError):
                continuous = [each for each in model.free_RVs if _is_continuous(model, each)]
                outputs += [model.dlogp(continuous)] if continuous else []
            return sys.modules["pymc.pytensorf"].compile(
                model.value_vars,
                outputs,
                name="_".join(["logp", "dlogp"][: len(outputs)]),
                on_unused_input="ignore",
                trust_input=True,
            )

    def _call(self, args: Args, kwargs: Kwargs) -> tuple[Function, Args, Kwargs]:
        given = [*args, *kwargs.values()]
        if len(given) > 1 or not all(isinstance(each, Mapping) for each in given):
            raise InspectorError(f"A model takes no argument, or {_POINT}.")
        fn, names = self._function(), [each.name for each in self.thing.value_vars]
        with hub.muted():
            point = self.thing.initial_point(random_seed=0) | dict(*given)
        if unknown := [name for name in point if name not in names]:
            raise InspectorError(
                f"The model has no value `{unknown[0]}`. It has: {', '.join(names)}."
            )
        typed = [each.type.filter(point[each.name]) for each in self.thing.value_vars]
        return Function(fn), typed, {}

    def forecast(self, args: Args, kwargs: Kwargs) -> Forecast:
        return Adapter.forecast(self, args, kwargs)


def _is_continuous(model: Any, variable: Any) -> bool:
    return model.rvs_to_values[variable] in model.continuous_value_vars
