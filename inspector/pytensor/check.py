"""`check` of a PyTensor function: the first stage that departs from FAST_COMPILE.

Every run is of a copy of the code, on copies of the values, so the function stays as it was.
"""

import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from inspector.analysis.remedies.others import AllowFallback
from inspector.checking.stages import Checker, NotCompared
from inspector.errors import InspectorError
from inspector.model import Accuracy, Check
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.pytensor import failures, functions, history, rebuild, reference
from inspector.pytensor.float64 import Float64
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Graph, Variable
from inspector.pytensor.source_map import Mark, Path, told
from inspector.rerun.accuracy import Compared, deviation

_DRAWS = {"torch": "Torch draws", "jax": "JAX draws", None: "Numba may draw"}

Culprit = tuple[Path, str]


@dataclass(frozen=True)
class StageRunner:
    """A stage, a way to run the graph as of that stage, and a way to find its faulty node."""

    stage: str
    run: Callable[[list[Any]], Any]
    blame: Callable[[list[Any]], Culprit | None]
    #: Whether the last run reached the stage. Dynamo may find no graph to compile.
    reached: Callable[[], bool] = lambda: True


def check(fn: Function, inputs: list[Any], linked: Callable[..., list[StageRunner]]) -> Check:
    """`linked` takes the function, and gives the stages of its linker."""
    state = np.random.get_state()
    try:
        with hub.muted(), warnings.catch_warnings(action="ignore"):
            return _PyTensorChecker(fn, inputs, linked).check()
    finally:
        np.random.set_state(state)


class _PyTensorChecker(Checker):
    departs = "differs from FAST_COMPILE at the stage `{stage}`"
    reference_name = "FAST_COMPILE"

    def __init__(
        self, fn: Function, inputs: list[Any], linked: Callable[..., list[StageRunner]]
    ) -> None:
        super().__init__()
        self.fn, self.inputs, self.name = fn, inputs, functions.name(fn)
        self.target = functions.target_of(fn.maker.linker)
        self.on_torch = self.target == "torch"
        self.rewritten = Graph.of(fn.maker.fgraph)
        self.past = history.of(fn.maker.fgraph)
        self.plain_inputs = inputs
        self.random: set[Variable] = set()
        if hasattr(fn.vm, "jit_fn") and (
            not self.on_torch or getattr(fn.vm.jit_fn, "draws", False)
        ):
            self._allow_other_draws()
        rewrites = StageRunner(
            "rewritten",
            lambda _: _fast_compile(self.rewritten, deepcopy(self.plain_inputs), rewrite=False),
            lambda _: self._first_changed_node(),
        )
        runners = [*[rewrites] * (self.past is not None), *linked(fn)]
        self.runners = {each.stage: each for each in runners}
        self.departures: dict[str, str] = {}
        if self.past is None:
            self.notes.append(
                "The graph as written was not seen, so the reference is the rewritten graph, "
                "and the rewrites are not checked."
            )
        self.written = self.past.written if self.past else self.rewritten
        self.rounding = reference.Rounding(self.written, self.plain_inputs)
        self.float64 = Float64(self.written, self.plain_inputs)
        #: By stage, how its results stand to the reference.
        self.found: dict[str, Compared] = {}
        try:
            self.expected = _fast_compile(self.written, deepcopy(self.plain_inputs))
        except Exception as error:
            raise InspectorError(
                f"`{functions.name(fn)}` cannot be checked on these arguments, because "
                f"FAST_COMPILE fails on them: {error_text(error, lines=1)}"
            ) from error

    def _allow_other_draws(self) -> None:
        self.random = {each for each in self.rewritten.inputs if isinstance(each.type, RandomType)}
        if self.random:
            self.plain_inputs = [
                np.random.default_rng(0) if variable in self.random else value
                for variable, value in zip(self.rewritten.inputs, self.inputs, strict=True)
            ]
            self.notes.append(
                f"{_DRAWS[self.target]} different random numbers than NumPy, so results that "
                "depend on a draw are compared in shape and dtype only."
            )

    def stages(self) -> Iterable[str]:
        readable = [reference.is_comparable(each) for each in self.expected]
        if not any(readable):
            raise NotCompared("it gives no dense array")
        skipped = [str(index) for index, each in enumerate(readable) if not each]
        if len(skipped) > sum(isinstance(each, np.random.Generator) for each in self.expected):
            self.notes.append(
                f"Only arrays are compared, so output {', '.join(skipped)} was skipped."
            )
        # Only the last stage's result reaches the user, so a fault that it mends does not count.
        return self.runners if self.departure([*self.runners][-1]) else ()

    def departure(self, stage: str) -> str:
        if stage not in self.departures:
            self.departures[stage] = self._departure(self.runners[stage])
        return self.departures[stage]

    def agreement(self) -> Check:
        return self.passed(self.found[[*self.runners][-1]], "agrees with FAST_COMPILE")

    def blame(self, stage: str, result: Check) -> None:
        result.results = self.found[stage].accuracies if stage in self.found else []
        self.compared.sort(key=[*self.runners].index)
        source_map = functions.source_map(self.fn)
        culprit = self.runners[stage].blame(deepcopy(self.inputs))
        marks = {culprit[0]: Mark("failed", culprit[1])} if culprit else {}
        shown = "funcified" if stage != "rewritten" and self.target else "rewritten"
        graph = result.graph = source_map.marked(marks)[shown]
        if culprit:
            names = [e.name if shown == "rewritten" else e.origins[0][1] for e in graph.nodes]
            result.node = graph.nodes[names.index(source_map.applies[culprit[0]].name)]
            result.message += (
                f" It begins with {told(result.node)}, which {culprit[1].rstrip('.')}."
            )
            if stage == "funcified" and self.on_torch:
                result.message += f" {AllowFallback(self.name)}"

    def _departure(self, runner: StageRunner) -> str:
        try:
            outputs = list(runner.run(deepcopy(self.inputs)) or ())
        except MemoryError as error:
            raise NotCompared("it ran out of memory") from error
        except Exception as error:
            cause = error.__cause__ if isinstance(error, failures.GraphError) else error
            return f"it raises {error_text(cause or error, lines=1).rstrip('.')}"
        self.compared.append(runner.stage if runner.reached() else "funcified")
        if not runner.reached():
            self.notes.append("Dynamo built no graph, so the generated code ran eagerly.")
        updates, labels = self.fn.maker.fgraph.update_mapping or {}, functions.labels(self.fn)
        found = self.found[runner.stage] = Compared()
        for index, (actual, expected) in enumerate(zip(outputs, self.expected, strict=True)):
            variables = self.rewritten.outputs[index], self.written.outputs[index]
            shared = updates.get(index)
            what = f"output {index}" if shared is None else f"the update of `{labels[shared]}`"
            problem = self._difference(*variables, actual, expected)
            if reference.is_comparable(expected) and np.shape(actual) == expected.shape:
                self._measure(found, what, variables, actual, expected, bool(problem))
            if problem:
                return f"{what} {problem}"
        return ""

    def _measure(
        self,
        found: Compared,
        what: str,
        variables: tuple[Any, Any],
        actual: Any,
        expected: Any,
        wrong: bool,
    ) -> None:
        is_drawn = self.random.intersection(ancestors(variables[:1]))
        if is_drawn or np.array_equal(actual, expected, equal_nan=expected.dtype.kind in "fc"):
            return
        found.is_equal = False
        if exact := self.float64.of(variables[1]):
            differs = self._difference(*variables, actual, expected, with_float64=False)
            theirs, ours = (deviation(each, exact.values) for each in (expected, actual))
            found.accuracies.append(Accuracy(what, theirs, ours, departs=wrong))
            is_better = (ours.non_finite, ours.relative) < (theirs.non_finite, theirs.relative)
            if differs and is_better and not (wrong or found.improvement):
                found.improvement = f"{what} {differs}"
        if names := ", ".join(f"`{each}`" for each in self.float64.narrow):
            self.notes.append(f"The run in float64 used their own precision for {names}.")

    def _difference(
        self,
        variable: Variable,
        written: Variable,
        actual: Any,
        expected: Any,
        *,
        with_float64: bool = True,
    ) -> str:
        sources = list(ancestors([variable]))
        return reference.difference(
            actual,
            expected,
            values=not self.random.intersection(sources),
            via=sources,
            noises=self.rounding.noises(written, expected),
            exact=self.float64.of(written) if with_float64 else None,
        )

    def _first_changed_node(self) -> Culprit | None:
        if self.past is None:
            return None
        before = reference.Evaluate(self.past.written).values(deepcopy(self.plain_inputs))
        after = reference.Evaluate(self.rewritten).values(deepcopy(self.plain_inputs))
        for index, node in enumerate(self.rewritten.nodes):
            for output in node.outputs:
                original = self.past.stands_for.get(output)
                if original not in before or reference.has_arbitrary_values(node):
                    continue
                if output not in after:
                    return (index,), "fails where the graph as written does not"
                if problem := self._difference(output, original, after[output], before[original]):
                    return (index,), problem
        return None


def _fast_compile(graph: Graph, values: list[Any], rewrite: bool = True) -> list[Any]:
    mode = pytensor.compile.mode.get_mode("FAST_COMPILE")
    chosen = mode if rewrite else mode.excluding("canonicalize", "stabilize", "specialize")
    with pytensor.config.change_flags(mode=mode):
        return list(rebuild.build(graph, chosen)(*values))
