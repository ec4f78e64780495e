"""What dynamo says of generated code, translated into the names and lines of the PyTensor graph."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from inspector.causes.tensors import TensorFacts, compare
from inspector.model import (
    Break,
    Cause,
    CauseKind,
    Compilation,
    Guard,
    Location,
    Node,
    NodeKind,
    Path,
    Root,
    Stage,
)
from inspector.model.compilation import Detail
from inspector.observe import hub
from inspector.observe.sources import frames
from inspector.pytensor import functions
from inspector.pytensor.functions import Function
from inspector.pytensor.source_map import Frame, SourceMap

_OURS = ("pytensor", "rewritten", "funcified")
_OF_VALUES = (CauseKind.SHAPE, CauseKind.RANK, CauseKind.STRIDE, CauseKind.VALUE)

# By a function's `vm`: the shapes of its inputs at the last call that brought a compilation.
_shapes: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


class Translator:
    """The `hub.Frontend` of one call. What it leaves in a compilation is plain data."""

    def __init__(self, fn: Function) -> None:
        self._fn = fn
        self._changes: list[Cause] | None = None

    def adopt(self, compilation: Compilation) -> None:
        source_map = functions.source_map(self._fn)
        start, compilation.generated = compilation.location, True
        # After a break inside a node, its functor is a frame of its own, below generated code.
        own_frame = start is not None and start.file not in source_map.files
        callers = _live_stack(source_map) if start and start.file != _outermost(source_map) else []
        source_map.add_to(compilation, functions.fallbacks(self._fn))
        hub.defer(
            compilation, "Linking to PyTensor's graph", _linking(source_map, callers, own_frame)
        )
        within = source_map.at([*callers, *([(start.file, start.line)] if start else [])])
        compilation.location = _first_location(within[::-1] or source_map.stages["rewritten"].nodes)
        compilation.causes = self._at_their_source(compilation.causes, own_frame, within)
        if not own_frame:
            constants = {
                n for n, of in source_map.variables.items() if of.kind == NodeKind.CONSTANT
            }
            compilation.symbols = {
                symbol: _renamed(meaning, source_map)
                for symbol, meaning in compilation.symbols.items()
                if meaning.removesuffix(".item()") not in constants
            }

    def _at_their_source(
        self, causes: tuple[Cause, ...], own_frame: bool, within: list[Node]
    ) -> tuple[Cause, ...]:
        """After a graph break, a changed input shows again in each value that is made from it."""
        call, inputs = hub.current(), set(functions.labels(self._fn))
        earlier = [each for each in (call.causes if call else ()) if each.name in inputs]
        changed = self._changed_inputs()
        earlier = earlier or changed
        translated = []
        for cause in causes:
            if cause.kind not in _OF_VALUES or (cause.name in inputs and not own_frame):
                translated.append(cause)
            elif earlier:
                translated += earlier
            elif own_frame and within:
                path = Path(Root.OTHER, f"an operand of {within[-1].op}")
                translated.append(cause.about(path, location=within[-1].location).along_with(()))
            else:
                translated.append(cause)
        return tuple(dict.fromkeys(translated))

    def _changed_inputs(self) -> list[Cause]:
        """The shapes that differ from those of the last call that brought a compilation.

        Where a break comes before any operation, dynamo builds no graph that guards the inputs.
        """
        if self._changes is None:
            vm, self._changes = self._fn.vm, []
            now = [getattr(cell[0], "shape", None) for cell in vm.inputs]
            nodes = functions.source_map(self._fn).inputs
            for node, old, new in zip(nodes, _shapes.get(vm, now), now, strict=True):
                if old is not None and new is not None:
                    causes = compare(
                        Path(Root.ARGUMENT, node.label), TensorFacts(old), TensorFacts(new)
                    )
                    self._changes += (replace(each, location=node.location) for each in causes)
            if hub.current():
                _shapes[vm] = now
        return self._changes

    def translate_cause(self, cause: Cause) -> Cause:
        source_map = functions.source_map(self._fn)
        node = source_map.variables.get(cause.name)
        if node is None:
            return replace(cause, location=_user_line(cause.location, source_map))
        others = filter(None, (source_map.variables.get(path.code) for path in cause.others))
        cause = cause.along_with(Path(Root.ARGUMENT, _called(each)) for each in others)
        return cause.about(Path(Root.ARGUMENT, _called(node)), location=node.location)

    def translate_break(self, site: Break, stack: list[Frame]) -> Break:
        source_map = functions.source_map(self._fn)
        nodes = source_map.at([*_live_stack(source_map), *stack])
        skipped = site.skipped and functions.name(self._fn)
        # The line of a conversion is nothing that the user can look up or change.
        site = replace(site, library="", layer="", inner=None)
        if not nodes:
            # Dynamo's line would be one of PyTensor's, or of generated code.
            return replace(site, location=None, skipped=skipped)
        node = nodes[-1]
        reason = f"{node.op}: {site.reason}"
        if source_map.path(node) in functions.fallbacks(self._fn):
            reason = f"{node.op} runs through its perform, outside torch."
            # The node has a finding of its own.
            site = replace(site, internal=True)
        # If dynamo was compiling only the node's functor, the rest of the graph is compiled.
        if stack and stack[0][0] != _outermost(source_map):
            skipped = ""
        site = replace(site, reason=reason, location=node.location, skipped=skipped)
        # A function that was built outside a recording has not kept its graph as written.
        written = source_map.stages.get("pytensor")
        is_derived = written is not None and all(each.op != node.op for each in written.nodes)
        return replace(site, culprit=node.op, is_derived=is_derived)


def _outermost(source_map: SourceMap) -> str:
    return next((file for file, _ in source_map.lines), "")


def _live_stack(source_map: SourceMap) -> list[Frame]:
    """The lines of generated code that are running on this thread, outermost first."""
    running = ((each.f_code.co_filename, each.f_lineno) for each in frames(sys._getframe()))
    stack = [frame for frame in running if frame[0] in source_map.files]
    # A function that resumes after a break is called by the one that it continues.
    return list({file: (file, line) for file, line in reversed(stack)}.values())


def _called(node: Node) -> str:
    """What the user calls a variable of generated code."""
    if node.kind == NodeKind.OP:
        return node.label or node.origins[0][1]
    return node.label


def _renamed(text: str, source_map: SourceMap) -> str:
    """Puts the user's name for each variable whose sizes a text speaks of."""

    def users(match: re.Match[str]) -> str:
        node = source_map.variables.get(match[0])
        return _called(node) if node else match[0]

    return re.sub(r"(?<![.\w])\w+(?=\.(?:shape|size|stride|item)\b)", users, text)


def _first_location(nodes: list[Node]) -> Location | None:
    return next((node.location for node in nodes if node.location), None)


def _user_line(location: Location | None, source_map: SourceMap) -> Location | None:
    return location and _first_location(source_map.at([(location.file, location.line)]))


def _linking(
    source_map: SourceMap, callers: list[Frame], own_frame: bool
) -> Callable[[Detail], None]:
    def link(detail: Detail) -> None:
        if dynamo := detail.stages.get("dynamo"):
            _link_dynamo(dynamo, source_map, callers, own_frame)
        for name, stage in detail.stages.items():
            if name not in _OURS:
                _relocate(stage, detail.stages)
        detail.guards = [_translate_guard(each, source_map, own_frame) for each in detail.guards]

    return link


def _link_dynamo(
    stage: Stage, source_map: SourceMap, callers: list[Frame], own_frame: bool
) -> None:
    previous: list[Node] = []
    for node in stage.nodes:
        if node.kind == NodeKind.OP:
            # The few operations without a stack, such as the end of a vmap, close the node before.
            sources = source_map.at([*callers, *node.stack]) if node.stack else previous
            previous = sources
        elif (variable := source_map.variables.get(node.label)) and not own_frame:
            sources, node.label = [variable], _called(variable)
        else:
            node.label = node.label if own_frame else _renamed(node.label, source_map)
            continue
        node.origins = tuple(("funcified", source.name) for source in sources)
        if sources and node.kind == NodeKind.OP:
            node.module = sources[-1].module


def _relocate(stage: Stage, stages: Mapping[str, Stage]) -> None:
    """Points nodes at the user's lines, where torch points them into PyTensor's conversions."""
    wanted = {name for node in stage.nodes for name, _ in node.origins} & stages.keys()
    earlier = {(name, node.name): node for name in wanted for node in stages[name].nodes}
    for node in stage.nodes:
        sources = [earlier[origin] for origin in node.origins if origin in earlier]
        node.location = _first_location(sources[::-1])
        if node.kind != NodeKind.OP and len(sources) == 1 and stage.name != "dynamo":
            node.label = node.label and (sources[0].label or node.label)


def _translate_guard(guard: Guard, source_map: SourceMap, own_frame: bool) -> Guard:
    node = None if own_frame else source_map.variables.get(guard.name)
    if node is None:
        # What is not about a value of the graph is about the conversions' own code.
        internal = guard.boilerplate or not (own_frame or guard.name == "settings")
        return replace(guard, location=_user_line(guard.location, source_map), boilerplate=internal)
    constant = node.kind == NodeKind.CONSTANT
    text = _renamed(guard.text, source_map)
    return replace(
        guard, name=_called(node), text=text, location=node.location, boilerplate=constant
    )
