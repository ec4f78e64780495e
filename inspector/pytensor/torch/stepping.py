"""Running a generated function eagerly, one node at a time, to see which node is at fault."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from inspector.devices import random_state_restored
from inspector.observe import hub
from inspector.observe.values import dtype_name
from inspector.pytensor import failures, graphs, reference
from inspector.pytensor.failures import raises
from inspector.pytensor.generated import Step, steps
from inspector.pytensor.graphs import Graph, Variable
from inspector.pytensor.source_map import Path, SourceMap
from inspector.pytensor.torch.tensors import to_array, to_tensor


def _perform(step: Step) -> list[Any]:
    operands = [to_array(each) for each in step.operands]
    # The user's own call prints.
    is_print = graphs.op_name(step.node) == "Print"
    return operands if is_print else reference.Perform(step.node)(operands)


def _gives_numbers(step: Step) -> bool:
    return bool(getattr(step.functor, "gives_numbers", False))


@contextmanager
def _aside() -> Iterator[None]:
    """Keeps a run that the user did not ask for out of recordings, warnings and random state."""
    with hub.muted(), warnings.catch_warnings(action="ignore"), random_state_restored():
        yield


@dataclass(frozen=True)
class Fault:
    """A node that failed."""

    path: Path
    note: str
    error: BaseException
    #: True if the node's own `perform` works on the same values.
    avoidable: bool


class Unperformable(Exception):
    """A node's own `perform` refuses its values, so the call is wrong on any linker."""

    def __init__(self, index: int, error: Exception) -> None:
        super().__init__(index, error)
        self.fault = Fault((index,), raises(error), error, avoidable=False)


def disagreements(
    function: Any,
    graph: Graph,
    inputs: Sequence[Any],
    device: Any,
    skip: Mapping[int, str],
    only: Collection[int] | None = None,
) -> dict[int, str]:
    """The nodes that raise or depart from their own `perform`, by index, each with a clause.

    Later nodes read the right value, so one fault does not show as many. The nodes to `skip` run
    through `perform`. With `only`, the nodes that it does not name are trusted.
    """
    # Only the taken branch of an IfElse has to be computable.
    branches = any(graphs.op_name(node) == "IfElse" for node in graph.nodes)
    found: dict[int, str] = {}
    with _aside():
        for step in islice(steps(function, graph, inputs), max(only) + 1 if only else None):
            if only and step.index not in only and step.index not in skip:
                with suppress(Exception):
                    step.results = step.run()
                    continue
            try:
                expected = _perform(step)
            except Exception as error:
                if not (branches or reference.lacks_perform(error)):
                    raise Unperformable(step.index, error) from error
                step.results = step.run()
                continue
            if step.index not in skip and (problem := _compare(step, expected)):
                found[step.index] = problem
            if step.index in skip or step.index in found:
                step.results = [to_tensor(each, device) for each in expected]
    return found


def _compare(step: Step, expected: list[Any]) -> str:
    try:
        step.results = step.run()
    except Exception as error:
        return raises(error)
    values = not reference.has_arbitrary_values(step.node)
    if _gives_numbers(step):
        return reference.difference(np.array(step.results[0], expected[0].dtype), expected[0])
    if problem := _malformed(step):
        return problem
    rounding = reference.Rounding.of_node(step.node, [to_array(each) for each in step.operands])
    for output, actual, wanted in zip(step.node.outputs, step.results, expected, strict=True):
        noises = rounding.noises(output, wanted)
        if problem := reference.difference(
            to_array(actual), wanted, values=values, noises=noises, quote=False
        ):
            return problem
    return ""


def _malformed(step: Step) -> str:
    """What is plainly wrong with a node's results, with no need of a reference."""
    if len(step.results) != len(step.node.outputs):
        return f"gives {len(step.results)} results instead of {len(step.node.outputs)}"
    for variable, result in zip(step.node.outputs, step.results, strict=True):
        if reference.is_array(variable) and not _gives_numbers(step):
            if not isinstance(result, torch.Tensor | np.generic):
                return f"gives a Python {type(result).__name__} instead of a tensor"
            if result.ndim != variable.type.ndim:
                return f"gives {result.ndim} dimensions instead of {variable.type.ndim}"
    return ""


def find_fault(
    function: Any, graph: Graph, inputs: Sequence[Any], source_map: SourceMap, error: BaseException
) -> Fault | None:
    """The node behind the error of a call with these inputs, if one can be told."""
    mistyped: dict[Variable, tuple[int, str]] = {}
    with _aside():
        for step in steps(function, graph, inputs):
            inherited = next(
                (mistyped[each] for each in step.node.inputs if each in mistyped), None
            )
            try:
                step.results = step.run()
            except Exception as eager:
                return _blame(step, eager, inherited, source_map)
            if problem := _malformed(step):
                return Fault((step.index,), problem, error, avoidable=True)
            for variable, result in zip(step.node.outputs, step.results, strict=True):
                dtype = dtype_name(getattr(result, "dtype", ""))
                if reference.is_array(variable) and dtype and dtype != variable.type.dtype:
                    note = f"gives {dtype} instead of {variable.type.dtype}"
                    mistyped[variable] = inherited or (step.index, note)
    # Every node runs eagerly, so it was the compiler that failed.
    path = failures.raised_in(source_map, error)
    note = f"runs eagerly, but under torch.compile it {raises(error)}"
    return None if path is None else Fault(path, note, error, avoidable=True)


def _blame(
    step: Step, error: Exception, mistyped: tuple[int, str] | None, source_map: SourceMap
) -> Fault:
    avoidable = not any(getattr(each, "is_meta", False) for each in step.operands)
    try:
        if avoidable:
            _perform(step)
    except Exception:
        avoidable = False
    if mistyped and avoidable:
        index, note = mistyped
        note += f", so `{graphs.op_name(step.node)}` {raises(error)}"
        return Fault((index,), note, error, avoidable)
    inner = failures.raised_in(source_map, error)
    path = inner if inner and inner[0] == step.index else (step.index,)
    return Fault(path, raises(error), error, avoidable)
