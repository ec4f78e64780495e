"""Errors that name the nodes at fault and carry the graph with those nodes marked."""

import traceback
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from inspector.analysis.remedies.base import Remedy
from inspector.errors import InspectorError
from inspector.model import Location, Node, NodeKind, Stage
from inspector.observe import sources
from inspector.observe.values import error_text
from inspector.pytensor import graphs
from inspector.pytensor.graphs import Apply, Graph
from inspector.pytensor.source_map import Frame, Mark, Path, SourceMap, told


class GraphError(InspectorError):
    """A PyTensor graph could not be built or run. `graph` shows where."""

    graph: Stage | None = None
    marks: Mapping[Path, Mark] = {}
    remedy: Remedy | None = None
    #: True once a recording has the graph, which then need not be drawn beside the traceback.
    recorded = False

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphError, self.args

    def _render_traceback_(self) -> list[str]:
        """IPython calls this when the error ends a cell."""
        from IPython.display import display

        if self.graph is not None and not self.recorded:
            self.recorded = True
            display(self.graph)
        frames = traceback.extract_tb(self.__traceback__)
        packages = ("inspector", "pytensor", "IPython")
        lines = [
            f"{sources.locate(frame.filename, frame.lineno or 0)}: {frame.line}"
            for frame in frames
            if not sources.in_package(frame.filename, *packages)
        ]
        return [*lines, f"{type(self).__name__}: {self}"]


_Error = TypeVar("_Error", bound=GraphError)


class ConversionError(GraphError, NotImplementedError):
    """Some Ops have no conversion for the linker."""


class NoConversion(NotImplementedError):
    """We have none for this Op, or for these options of it."""


def unconvertible(graph: Graph, convert: Callable[[Apply], object]) -> dict[Path, Mark]:
    """Every node that `convert` refuses. Inside an inner graph, the innermost that it refuses."""
    marks: dict[Path, Mark] = {}
    for index, node in enumerate(graph.nodes):
        try:
            with warnings.catch_warnings(action="ignore"):
                convert(node)
        except Exception as error:
            # Where the Op itself has no conversion, its inner graph was never tried.
            inner = graphs.inner_graph(node) if _entered_inner_graph(error) else None
            within = unconvertible(inner, convert) if inner else {}
            marks |= {(index, *path): mark for path, mark in within.items()}
            if not within:
                marks[index,] = Mark("failed", refusal(error))
    return marks


def _entered_inner_graph(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "fgraph_to_python" for frame, _ in frames)


def raises(error: BaseException) -> str:
    """How a node failed, as a clause."""
    return f"raises {error_text(error, lines=1)}"


def refusal(error: BaseException) -> str:
    """Why a conversion failed, as a clause."""
    if isinstance(error, NoConversion) or "conversion for the given" in str(error):
        return "has no conversion"
    return f"cannot be converted ({error_text(error, lines=1).rstrip('.')})"


def listing(source_map: SourceMap, marks: Mapping[Path, Mark]) -> str:
    """One entry for each marked node, with the user's line under it."""
    entries = []
    for path, mark in marks.items():
        node = source_map.applies[path]
        within = f", inside `{node.module}`" if node.module else ""
        location = node.location or _upstream(source_map.stages["rewritten"], node)
        derived = f", which PyTensor derived from {location}" if location != node.location else ""
        code = f"\n      {location.code}" if location and location.code else ""
        asides = "".join(filter(None, (_written_as(source_map, node), derived, within)))
        entries.append(f"  {told(node)}{asides}{',' * bool(asides)} {mark.note}{code}")
    return "\n".join(dict.fromkeys(entries))


def _written_as(source_map: SourceMap, node: Node) -> str:
    """The user's Ops, if rewrites turned them into another."""
    ops = [source_map.stages[stage].node(name).op for stage, name in node.origins]
    shown = [f"`{op}`" for op in dict.fromkeys(ops) if op != "DimShuffle"]
    if node.op in ops or node.module or not shown:
        return ""
    return f", rewritten from {' and '.join(shown[:3])}"


def _upstream(stage: Stage, node: Node) -> Location | None:
    """The nearest line before a node that has none, as those of a gradient often do not."""
    nodes = {each.name: each for each in stage.nodes}
    pending = deque(node.inputs)
    while pending:
        if source := nodes.pop(pending.popleft(), None):
            if source.location and source.kind == NodeKind.OP:
                return source.location
            pending += source.inputs
    return None


def conversion_error(
    source_map: SourceMap, marks: Mapping[Path, Mark], library: str, advice: Remedy
) -> ConversionError:
    ops = ", ".join(dict.fromkeys(source_map.applies[path].op for path in marks))
    message = f"The {library} linker cannot convert {ops}:\n{listing(source_map, marks)}\n{advice}"
    return _with_graph(ConversionError(message), source_map, marks, advice)


def call_error(
    source_map: SourceMap, path: Path, note: str, cause: BaseException, advice: Remedy | None = None
) -> GraphError:
    """An error that names the node, and that handlers for the type of `cause` still catch."""
    marks = {path: Mark("failed", note)}
    message = f"{listing(source_map, marks).strip()}\n{advice or ''}".strip()
    try:
        kind: Any = type(type(cause).__name__, (GraphError, type(cause)), {})
        error: GraphError = kind.__new__(kind)
        error.args = (message,)
    except TypeError:
        error = GraphError(message)
    return _with_graph(error, source_map, marks, advice)


def _with_graph(
    error: _Error, source_map: SourceMap, marks: Mapping[Path, Mark], remedy: Remedy | None
) -> _Error:
    error.marks, error.graph = marks, source_map.marked(marks)["rewritten"]
    error.remedy = remedy
    return error


def frames_of(error: BaseException) -> list[Frame]:
    """The frames that an error passed through, then those that dynamo was tracing."""
    traced = [(each.filename, each.lineno) for each in getattr(error, "real_stack", None) or ()]
    return sources.passed_through(error) + traced


def raised_in(source_map: SourceMap, error: BaseException) -> Path | None:
    """The innermost node whose generated line is on the error's stack."""
    nodes = source_map.at(frames_of(error))
    return source_map.path(nodes[-1]) if nodes else None
