"""The seconds that each node takes when JAX runs it uncompiled."""

from collections.abc import Sequence
from statistics import median
from time import perf_counter
from typing import Any

import jax

from inspector.pytensor import functions, generated
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Graph
from inspector.pytensor.jax.signatures import arguments

_RUNS = 7


def by_node(fn: Function, inputs: Sequence[Any]) -> list[float]:
    function, graph = functions.source_function(fn), Graph.of(fn.maker.fgraph)
    times: list[list[float]] = [[] for _ in graph.nodes]
    for _ in range(_RUNS):
        given = arguments(inputs, fn.maker.linker.scalar_shape_inputs)
        for step in generated.steps(function, graph, given):
            began = perf_counter()
            step.results = jax.block_until_ready(step.run())
            times[step.index].append(perf_counter() - began)
    return list(map(median, times))
