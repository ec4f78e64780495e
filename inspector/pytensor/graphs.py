"""What a PyTensor graph's parts are called, where they were written, and what they hold."""

import re
import sysconfig
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import io_toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from inspector.compat.pytensor import core_node
from inspector.model import Location
from inspector.observe import cells, sources
from inspector.observe.values import describe, shorten

# PyTensor's classes differ between the supported versions, so they go untyped here.
Apply = Any
Variable = Any

#: A frame of a variable's trace: its file, line, function and code.
Frame = tuple[str, int, str, str | None]
#: The user's frame and the model variable that a derived variable is for.
Origin = tuple[Frame | None, str]
#: The attribute of a variable's tag that holds its `Origin`.
ORIGIN = "derived_from"

_RUNNERS = ("pytensor", "inspector", "numpy", "IPython", "ipykernel", "_pytest", "pluggy")


@dataclass(frozen=True)
class Graph:
    """Apply nodes in the order that a linker generates code for them."""

    inputs: list[Variable]
    outputs: list[Variable]
    nodes: list[Apply]

    @classmethod
    def of(cls, fgraph: Any) -> "Graph":
        return cls(list(fgraph.inputs), list(fgraph.outputs), list(fgraph.toposort()))

    @classmethod
    def between(cls, inputs: list[Variable], outputs: list[Variable]) -> "Graph":
        return cls(inputs, outputs, list(io_toposort(inputs, outputs)))


def core_op(node: Apply) -> Any:
    """The Op that does the work: `Exp` for its Elemwise, and a Blockwise's own if unbatched."""
    op = node.op
    if isinstance(op, Blockwise) and not op.batch_ndim(node):
        op = op.core_op
    return op.scalar_op if isinstance(op, Elemwise) else op


def op_name(node: Apply) -> str:
    op = core_op(node)
    if isinstance(op, Blockwise):
        return f"Blockwise{{{type(op.core_op).__name__}}}"
    return type(op).__name__


def op_classes(node: Apply) -> set[str]:
    return {each.__name__ for each in type(node.op).__mro__}


def op_options(node: Apply) -> str:
    """What tells this Op from others of its class, such as `axis=0`."""
    op = core_op(node)
    if isinstance(op, Blockwise):
        return str(op.signature)
    if isinstance(op, HasInnerGraph):
        return str(getattr(op, "name", None) or "")
    braces = re.search(r"\{(.*)\}", str(op), re.DOTALL)
    return shorten(" ".join(braces[1].split())) if braces else ""


def inner_graph(node: Apply) -> Graph | None:
    op = core_op(node)
    if isinstance(op, Blockwise):
        core = core_node(op, node.inputs)
        return Graph(list(core.inputs), list(core.outputs), [core])
    return Graph.of(op.fgraph) if isinstance(op, HasInnerGraph) else None


def every_node(graph: Graph) -> Iterator[Apply]:
    """The nodes of a graph and of all graphs inside it."""
    for node in graph.nodes:
        yield node
        if inner := inner_graph(node):
            yield from every_node(inner)


def short_dtype(dtype: object) -> str:
    """`f64` for `float64`, as torch and JAX print it."""
    return re.sub(r"^([fiuc])[a-z]+(\d+)$", r"\1\2", str(dtype))


def type_text(variable: Variable) -> str:
    kind = variable.type
    if not hasattr(kind, "dtype"):
        return type(kind).__name__.removesuffix("Type").removesuffix("TypeT")
    sizes = ", ".join("?" if size is None else str(size) for size in getattr(kind, "shape", ()))
    return f"{short_dtype(kind.dtype)}[{sizes}]"


def written_numbers(graph: Graph) -> set[Any]:
    """The scalars that stand in a graph's formulas. PyMC gives observed data a name."""
    operands = [*graph.outputs, *(each for node in every_node(graph) for each in node.inputs)]
    constants = (each.data for each in operands if isinstance(each, Constant) and not each.name)
    arrays = (data for data in constants if isinstance(data, np.ndarray | np.generic))
    return {data.item() for data in arrays if not data.ndim}


def constant_text(constant: Variable, numbers: Set[Any]) -> str:
    """Only its type, unless it is one of `numbers`, which rewrites may have given dimensions."""
    data = constant.data
    if not isinstance(data, np.ndarray | np.generic):
        return describe(data)
    if data.size == 1 and data.item() in numbers:
        return f"{data.item():.6g}" if data.dtype.kind == "f" else str(data.item())
    return type_text(constant)


def expression(variable: Variable, numbers: Set[Any], depth: int = 3) -> str:
    """The top of the expression that computes a variable, such as `Log(Add(1, x))`."""
    if isinstance(variable, Constant):
        return str(variable.name or constant_text(variable, numbers))
    node = variable.owner
    if node is None or (variable.name and depth < 3):
        return str(variable.name or type_text(variable))
    if depth == 0:
        return "…"
    operands = [expression(operand, numbers, depth - 1) for operand in node.inputs[:4]]
    return f"{op_name(node)}({', '.join(operands + ['…'] * (len(node.inputs) > 4))})"


def _best_frame(variable: Variable) -> Frame | None:
    if origin := getattr(variable.tag, ORIGIN, None):
        return origin[0]  # type: ignore[no-any-return]
    traces = getattr(variable.tag, "trace", None) or ()
    frames = [frame for trace in traces if isinstance(trace, list) for frame in reversed(trace)]
    best = min(frames, key=lambda frame: _distance(frame[0]), default=None)
    return None if best is None or _distance(best[0]) == 2 else best


def users_frame(variable: Variable) -> Frame | None:
    best = _best_frame(variable)
    return best if best and is_users(best[0]) else None


def is_users(file: str) -> bool:
    return _distance(file) == 0


def written_at(variable: Variable) -> Location | None:
    """The user's line that made a variable; failing that, a line of a library such as PyMC."""
    if (best := _best_frame(variable)) is None:
        return None
    file, line, _, code = best
    return Location(file, line, code or "", cells.cell_number(file))


def model_variable(variable: Variable) -> str:
    """The name of the random variable whose log-density or gradient this is a part of."""
    return str(getattr(variable.tag, ORIGIN, (None, ""))[1])


def node_written_at(node: Apply) -> Location | None:
    found = next(filter(None, map(written_at, node.outputs)), None)
    # The sum of one term of a model is work for that term's line.
    is_of_term = len(node.inputs) == 1 and hasattr(node.outputs[0].tag, ORIGIN)
    return found or (written_at(node.inputs[0]) if is_of_term else None)


@cache
def _distance(file: str) -> int:
    """0 for the user's own code, 1 for a library, 2 for what says nothing about the model."""
    if sources.in_package(file, *_RUNNERS) or file.startswith("<frozen"):
        return 2
    if sources.is_installed(file):
        return 1
    return 2 if PurePath(file).is_relative_to(sysconfig.get_path("stdlib")) else 0


def snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W+", "_", name)
    return words.strip("_").lower()


class Names:
    """Hands out each name once, numbering the repeats."""

    def __init__(self) -> None:
        self._next: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._next:
            self._next[wanted] += 1
            name = f"{wanted}_{self._next[wanted]}"
        self._next[name] = 0
        return name
