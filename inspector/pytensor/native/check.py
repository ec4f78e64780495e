"""The stage that `check` tries for a function on Numba, C or Python."""

from copy import copy, deepcopy
from typing import Any

from pytensor.compile.mode import Mode
from pytensor.graph.basic import Constant

from inspector.pytensor import failures, rebuild, reference
from inspector.pytensor.check import Culprit, StageRunner
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Graph
from inspector.pytensor.native_stages import backend_of


def stage_runners(fn: Function) -> list[StageRunner]:
    graph = Graph.of(fn.maker.fgraph)

    def run(part: Graph, inputs: list[Any]) -> list[Any]:
        # A linker that is bound to a graph makes a new one for another.
        return list(rebuild.build(part, Mode(copy(fn.maker.linker), None))(*inputs))

    def blame(inputs: list[Any]) -> Culprit | None:
        values = reference.Evaluate(graph).values(deepcopy(inputs))
        rounding = reference.Rounding(graph, inputs)
        for index, node in enumerate(graph.nodes):
            operands = [
                each for each in dict.fromkeys(node.inputs) if not isinstance(each, Constant)
            ]
            if not values.keys() >= {*operands, *node.outputs}:
                continue
            try:
                given = deepcopy([values[each] for each in operands])
                results = run(Graph(operands, node.outputs, [node]), given)
            except Exception as error:
                return (index,), failures.raises(error)
            compare = not reference.has_arbitrary_values(node) and reference.is_array(
                node.outputs[0]
            )
            for result, output in zip(results, node.outputs, strict=True):
                noises = rounding.noises(output, values[output])
                if problem := reference.difference(
                    result, values[output], values=compare, noises=noises
                ):
                    return (index,), problem
        return None

    return [StageRunner(backend_of(fn), lambda inputs: run(graph, inputs), blame)]
