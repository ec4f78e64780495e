"""The stages that `check` tries for a function on the JAX linker."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from inspector.pytensor import failures, functions, generated, reference
from inspector.pytensor.check import Culprit, StageRunner
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Graph
from inspector.pytensor.jax import signatures


def stage_runners(fn: Function) -> list[StageRunner]:
    function = functions.source_function(fn)
    static = fn.maker.linker.scalar_shape_inputs
    device = getattr(fn.vm.jit_fn, "device", None)

    arguments = partial(signatures.arguments, static=static)

    def run(runner: Any, inputs: list[Any]) -> list[Any]:
        with jax.default_device(device) if device else nullcontext():
            return [_array(each) for each in runner(*arguments(inputs)) or ()]

    def compiled(inputs: list[Any]) -> list[Any]:
        # JAX keys its caches on the function, so a new one leaves the user's as they are.
        return run(jax.jit(lambda *values: function(*values), static_argnums=static), inputs)

    def blame(inputs: list[Any]) -> Culprit | None:
        return _first_disagreement(function, Graph.of(fn.maker.fgraph), arguments(inputs))

    def blame_tracing(inputs: list[Any]) -> Culprit | None:
        try:
            compiled(inputs)
        except Exception as error:
            if path := failures.raised_in(functions.source_map(fn), error):
                return path, failures.raises(error)
        return None

    def traced(inputs: list[Any]) -> list[Any]:
        values = arguments(inputs)
        closed, shapes = jax.make_jaxpr(
            lambda *each: function(*each), static_argnums=static, return_shape=True
        )(*values)
        leaves = jax.tree.leaves([each for i, each in enumerate(values) if i not in static])
        results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *leaves)
        return [_array(each) for each in jax.tree.structure(shapes).unflatten(results) or ()]

    return [
        StageRunner("funcified", lambda inputs: run(function, inputs), blame),
        StageRunner("jaxpr", traced, blame_tracing),
        StageRunner("stablehlo", compiled, lambda _: None),
    ]


def _array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, jax.Array | bool | int | float) else value


def _first_disagreement(function: Any, graph: Graph, inputs: list[Any]) -> Culprit | None:
    for step in generated.steps(function, graph, inputs):
        index, node = step.index, step.node
        try:
            step.results = step.run()
        except Exception as error:
            return (index,), failures.raises(error)
        # JAX's constants are Python numbers, and its generators are nothing `perform` can read.
        if not all(map(reference.is_array, node.inputs)):
            continue
        try:
            typed = zip(step.operands, node.inputs, strict=True)
            operands = [np.asarray(value, of.type.dtype) for value, of in typed]
            expected = reference.Perform(node)(operands)
        except Exception:
            continue
        compare = not reference.has_arbitrary_values(node)
        rounding = reference.Rounding.of_node(node, operands)
        for output, result, wanted in zip(node.outputs, step.results, expected, strict=True):
            if isinstance(result, jax.Array) and not result.weak_type:
                noises = rounding.noises(output, wanted)
                problem = reference.difference(
                    _array(result), wanted, values=compare, noises=noises
                )
                if problem:
                    return (index,), problem
    return None
