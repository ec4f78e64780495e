"""PyTensor's functions and variables. Only `check` runs any of their code."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from inspector.adapters.base import Adapter, Args, Backends, Kwargs
from inspector.errors import InspectorError
from inspector.model import Cause, CauseKind, Check, Forecast, Journal, Stage, Trial
from inspector.observe import excerpts
from inspector.pytensor import check, functions, reporting
from inspector.pytensor.graph_to_stage import GraphStage
from inspector.pytensor.graphs import Graph
from inspector.pytensor.native import entries
from inspector.pytensor.translation import Translator
from inspector.tuning.goal import Goal


class Variables(Adapter):
    """One variable, or a list or tuple of them such as `pytensor.grad` returns."""

    @staticmethod
    def accepts(thing: object) -> bool:
        several = thing if isinstance(thing, list | tuple) else [thing]
        return bool(several) and all(isinstance(each, Variable) for each in several)

    def view(self) -> Stage:
        outputs = list(self.thing) if isinstance(self.thing, list | tuple) else [self.thing]
        inputs = [each for each in graph_inputs(outputs) if not isinstance(each, Constant)]
        stage = GraphStage("pytensor", Graph.between(inputs, outputs)).stage
        stage.sources = excerpts.of_stage(stage)
        return stage


class Function(Adapter):
    accepts = staticmethod(functions.is_function)

    def peek(self) -> Journal:
        """With nothing compiled, the function still holds PyTensor's stages."""
        fn, target = self.thing, functions.target_of(self.thing.maker.linker)
        journal = {"torch": _peek_torch, "jax": _peek_jax, None: entries.peek}[target](fn)
        name, source_map = functions.name(fn), functions.source_map(fn)
        failure = getattr(fn.vm.jit_fn, "failure", {}) if target else {}
        marks = {**functions.fallbacks(fn), **failure}
        for compilation in journal.compilations if failure else ():
            source_map.mark(compilation, failure)
        if not journal.compilations:
            journal.compilations.append(reporting.graphs_only(name, source_map, marks))
        for finding in reporting.findings(name, source_map, marks, journal.compilations[-1].id):
            journal.report(finding)
        if unseen := source_map.stages["rewritten"].note:
            journal.note(unseen)
        return journal

    view = peek

    def forecast(self, args: Args, kwargs: Kwargs) -> Forecast:
        fn, target = self.thing, functions.target_of(self.thing.maker.linker)
        inputs = functions.bind(fn, args, kwargs)
        if target == "torch":
            return _predict_torch(fn, inputs)
        return Forecast.of((_predict_jax if target else entries.forecast)(fn, inputs))

    def trials(
        self, args: Args, kwargs: Kwargs, backward: bool, backends: Backends
    ) -> AbstractContextManager[Any]:
        from inspector.pytensor.trials import of_function

        _refuse_backward(backward)
        return nullcontext(of_function(self.thing, args, kwargs, backends))

    def tune(
        self,
        args: Args,
        kwargs: Kwargs,
        backward: bool,
        goal: Goal,
        journal: Journal,
        on_change: Callable[[], None],
    ) -> None:
        from inspector.tuning.pytensor import tune

        _refuse_backward(backward)
        tune(self.thing, args, kwargs, goal, journal, on_change)

    def with_settings(self, trial: Trial) -> Any:
        from inspector.pytensor import backends

        for backend in backends.chosen(trial.settings):
            return backends.moved(self.thing, backend)
        return self.thing

    def check(self, args: Args, kwargs: Kwargs) -> Check:
        package = functions.target_of(self.thing.maker.linker) or "native"
        linker = import_module(f"inspector.pytensor.{package}.check")
        return check.check(
            self.thing, functions.bind(self.thing, args, kwargs), linker.stage_runners
        )


def _refuse_backward(backward: bool) -> None:
    if backward:
        raise InspectorError(
            "A PyTensor function has no backward pass. Add `pytensor.grad` to its outputs."
        )


def _peek_torch(fn: Any) -> Journal:
    from inspector.dynamo import probe

    return probe.peek(fn.vm.jit_fn.fn, name=functions.name(fn), frontend=Translator(fn))


def _peek_jax(fn: Any) -> Journal:
    from inspector.pytensor.jax import calls as jax_calls

    journal = Journal(origin="peek")
    journal.compilations += [jax_calls.compilation_for(fn, key) for key in jax_calls.known_keys(fn)]
    if jax_calls.is_empty(fn) and not journal.compilations:
        journal.note(f"JAX has compiled nothing for `{functions.name(fn)}` yet.")
    elif not journal.compilations:
        journal.note(
            "JAX does not list what it has compiled. To see the stages `jaxpr` and `stablehlo`, "
            'call the function in a recording, or build it with `mode=inspector.mode("jax")`.'
        )
    if note := reporting.generator_note(fn):
        journal.note(note)
    return journal


def _predict_torch(fn: Any, inputs: list[Any]) -> Forecast:
    from inspector.dynamo import probe
    from inspector.pytensor.torch import stock

    runner, ours = fn.vm.jit_fn, functions.is_ours(fn)
    tensors = runner.tensors(inputs) if ours else stock.tensors(inputs)
    with nullcontext() if ours else stock.functors_in_place(runner):
        outcome, causes = probe.forecast(runner.fn, tensors, {}, functions.name(fn))
    translate = Translator(fn).translate_cause
    return Forecast(outcome, [c if c.kind == CauseKind.UNKNOWN else translate(c) for c in causes])


def _predict_jax(fn: Any, inputs: list[Any]) -> list[Cause]:
    from inspector.pytensor.jax import calls, signatures

    key, known, name = calls.key_of(fn, inputs), calls.known_keys(fn), functions.name(fn)
    if calls.is_empty(fn):
        return [Cause.unknown(name, "nothing is compiled yet")]
    if key in known:
        return []
    miss = signatures.nearest(key, known, functions.source_map(fn).inputs)
    if miss is None or calls.has_unseen_entries(fn):
        return [Cause.unknown(name, "JAX does not list what it compiled outside a recording")]
    return miss.causes
