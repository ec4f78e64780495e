"""The Python functions that PyTensor generates from a graph: finding and reading them."""

import ast
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from inspector.observe.functions import closure_of
from inspector.pytensor.graphs import Apply, Graph


@dataclass(frozen=True, slots=True)
class Statement:
    """`targets = callee(arguments)`, which computes one Apply node."""

    targets: tuple[str, ...]
    callee: str
    arguments: tuple[str, ...]
    line: int


@dataclass(frozen=True, slots=True)
class Listing:
    """A generated function, parsed. Its statements follow the order of the graph's nodes."""

    file: str
    source: str
    parameters: tuple[str, ...]
    statements: tuple[Statement, ...]
    results: tuple[str, ...]

    @classmethod
    def of(cls, function: Any) -> "Listing":
        definition: Any = ast.parse(function.__source__).body[0]
        *assignments, returned = definition.body
        statements = tuple(
            Statement(_names(each.targets[0]), each.value.func.id, _names(*each.value.args), line)
            for each in assignments
            for line in [each.lineno]
        )
        return cls(
            function.__code__.co_filename,
            function.__source__,
            tuple(parameter.arg for parameter in definition.args.args),
            statements,
            _names(returned.value) if returned.value else (),
        )


@dataclass
class Step:
    index: int
    node: Apply
    functor: Callable[..., Any]
    operands: list[Any]
    #: What later nodes read. Whoever takes the step sets it.
    results: Sequence[Any] = ()

    def run(self) -> list[Any]:
        returned = self.functor(*self.operands)
        return [returned] if len(self.node.outputs) == 1 else list(returned)


def steps(function: Any, graph: Graph, inputs: Sequence[Any]) -> Iterator[Step]:
    """Walks through a generated function. The caller runs each step, and sets its results."""
    listing = Listing.of(function)
    values = function.__globals__ | dict(zip(listing.parameters, inputs, strict=True))
    last_use = {name: each.line for each in listing.statements for name in each.arguments}
    for index, (node, statement) in enumerate(zip(graph.nodes, listing.statements, strict=True)):
        operands = [values[name] for name in statement.arguments]
        step = Step(index, node, values[statement.callee], operands)
        yield step
        values.update(zip(statement.targets, step.results, strict=True))
        for name in statement.arguments:
            if last_use[name] == statement.line:
                values.pop(name, None)


def _names(*expressions: ast.AST) -> tuple[str, ...]:
    return tuple(
        name.id for each in expressions for name in ast.walk(each) if isinstance(name, ast.Name)
    )


def is_generated(thing: object) -> bool:
    # `functools.wraps` copies `__source__` to wrappers.
    return (
        isinstance(thing, FunctionType)
        and "__source__" in vars(thing)
        and "__wrapped__" not in vars(thing)
    )


def inside(callee: object) -> Iterator[Any]:
    """The generated functions that a callable is, wraps or closes over, nearest first."""
    pending, seen = deque([callee]), {id(callee)}
    while pending:
        thing = pending.popleft()
        if is_generated(thing):
            yield thing
            continue
        for part in _parts(thing):
            if callable(part) and not isinstance(part, type) and id(part) not in seen:
                seen.add(id(part))
                pending.append(part)


def _parts(thing: object) -> Iterator[object]:
    if (wrapped := getattr(thing, "__wrapped__", None)) is not None:
        yield wrapped
    elif isinstance(thing, partial):
        yield from (thing.func, *thing.args)
    elif isinstance(thing, FunctionType):
        yield from (*closure_of(thing).values(), *(thing.__defaults__ or ()))


def family(function: Any) -> Iterator[Any]:
    """A generated function, and those of all the inner graphs below it."""
    yield function
    for name in function.__code__.co_names:
        if callable(callee := function.__globals__.get(name)):
            for inner in inside(callee):
                yield from family(inner)
