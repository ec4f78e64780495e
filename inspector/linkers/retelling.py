"""Dynamo's account of generated code, retold in the names and lines of the PyTensor graph."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from inspector.linkers import functions
from inspector.linkers.functions import Function
from inspector.linkers.portrait import Frame, Portrait
from inspector.model import (
    Break,
    Cause,
    CauseKind,
    Compilation,
    Guard,
    Location,
    Node,
    NodeKind,
    Stage,
)
from inspector.model.compilation import Detail
from inspector.observe import hub
from inspector.parsing.changes import shape_change

_OURS = ("pytensor", "rewritten", "funcified")
_OF_VALUES = (CauseKind.SHAPE, CauseKind.RANK, CauseKind.STRIDE, CauseKind.VALUE)

# By a function's `vm`: the shapes of its inputs at the last call that brought a compilation.
_shapes: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


class Retelling:
    """The `hub.Frontend` of one call. What it leaves in a compilation is plain data."""

    def __init__(self, fn: Function) -> None:
        self._fn = fn
        self._changes: list[Cause] | None = None

    def adopt(self, compilation: Compilation) -> None:
        portrait = functions.portrait(self._fn)
        start, compilation.generated = compilation.location, True
        # After a break inside a node, its functor is a frame of its own, below generated code.
        own_frame = start is not None and start.file not in portrait.files
        callers = _live_stack(portrait) if start and start.file != _outermost(portrait) else []
        portrait.add_to(compilation, functions.fallbacks(self._fn))
        hub.defer(
            compilation, "Linking to PyTensor's graph", _linking(portrait, callers, own_frame)
        )
        within = portrait.at([*callers, *([(start.file, start.line)] if start else [])])
        compilation.location = _first_location(within[::-1] or portrait.stages["rewritten"].nodes)
        compilation.causes = self._at_their_source(compilation.causes, own_frame, within)
        if not own_frame:
            constants = {n for n, of in portrait.variables.items() if of.kind == NodeKind.CONSTANT}
            compilation.symbols = {
                symbol: _renamed(meaning, portrait)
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
        retold = []
        for cause in causes:
            if cause.kind not in _OF_VALUES or (cause.name in inputs and not own_frame):
                retold.append(cause)
            elif earlier:
                retold += earlier
            elif own_frame and within:
                name, location = f"an operand of {within[-1].op}", within[-1].location
                retold.append(replace(cause, name=name, location=location, also=()))
            else:
                retold.append(cause)
        return tuple(dict.fromkeys(retold))

    def _changed_inputs(self) -> list[Cause]:
        """The shapes that differ from those of the last call that brought a compilation.

        Where a break comes before any operation, dynamo builds no graph that guards the inputs.
        """
        if self._changes is None:
            vm, self._changes = self._fn.vm, []
            now = [getattr(cell[0], "shape", None) for cell in vm.inputs]
            nodes = functions.portrait(self._fn).inputs
            for node, old, new in zip(nodes, _shapes.get(vm, now), now, strict=True):
                if old is not None and new is not None and old != new and len(old) == len(new):
                    dims = tuple(dim for dim, size in enumerate(old) if size != new[dim])
                    cause = shape_change(node.label, old, new, dims)
                    self._changes.append(replace(cause, location=node.location))
            if hub.current():
                _shapes[vm] = now
        return self._changes

    def retell_cause(self, cause: Cause) -> Cause:
        portrait = functions.portrait(self._fn)
        node = portrait.variables.get(cause.name)
        if node is None:
            return replace(cause, location=_user_line(cause.location, portrait))
        others = (portrait.variables.get(name) for name in cause.also)
        also = tuple(_called(each) for each in others if each)
        return replace(cause, name=_called(node), location=node.location, also=also)

    def retell_break(self, site: Break, stack: list[Frame]) -> Break:
        portrait = functions.portrait(self._fn)
        nodes = portrait.at([*_live_stack(portrait), *stack])
        skipped = site.skipped and functions.name(self._fn)
        if not nodes:
            # Dynamo's line would be one of PyTensor's, or of generated code.
            return replace(site, location=None, skipped=skipped)
        node = nodes[-1]
        reason = f"{node.op}: {site.reason}"
        if portrait.path(node) in functions.fallbacks(self._fn):
            reason = f"{node.op} runs through its perform, outside torch."
            # The node has a finding of its own.
            site = replace(site, internal=True)
        # If dynamo was compiling only the node's functor, the rest of the graph is compiled.
        if stack and stack[0][0] != _outermost(portrait):
            skipped = ""
        return replace(
            site, reason=reason, location=node.location, culprit=node.op, skipped=skipped
        )


def _outermost(portrait: Portrait) -> str:
    return next((file for file, _ in portrait.lines), "")


def _live_stack(portrait: Portrait) -> list[Frame]:
    """The lines of generated code that are running on this thread, outermost first."""
    stack = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename in portrait.files:
            stack.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    # A function that resumes after a break is called by the one that it continues.
    return list({file: (file, line) for file, line in reversed(stack)}.values())


def _called(node: Node) -> str:
    """What the user calls a variable of generated code."""
    if node.kind == NodeKind.OP:
        return node.label or node.origins[0][1]
    return node.label


def _renamed(text: str, portrait: Portrait) -> str:
    """Puts the user's name for each variable whose sizes a text speaks of."""

    def users(match: re.Match[str]) -> str:
        node = portrait.variables.get(match[0])
        return _called(node) if node else match[0]

    return re.sub(r"(?<![.\w])\w+(?=\.(?:shape|size|stride|item)\b)", users, text)


def _first_location(nodes: list[Node]) -> Location | None:
    return next((node.location for node in nodes if node.location), None)


def _user_line(location: Location | None, portrait: Portrait) -> Location | None:
    return location and _first_location(portrait.at([(location.file, location.line)]))


def _linking(portrait: Portrait, callers: list[Frame], own_frame: bool) -> Callable[[Detail], None]:
    def link(detail: Detail) -> None:
        if dynamo := detail.stages.get("dynamo"):
            _link_dynamo(dynamo, portrait, callers, own_frame)
        for name, stage in detail.stages.items():
            if name not in _OURS:
                _relocate(stage, detail.stages)
        detail.guards = [_retell_guard(each, portrait, own_frame) for each in detail.guards]

    return link


def _link_dynamo(stage: Stage, portrait: Portrait, callers: list[Frame], own_frame: bool) -> None:
    previous: list[Node] = []
    for node in stage.nodes:
        if node.kind == NodeKind.OP:
            # The few operations without a stack, such as the end of a vmap, close the node before.
            sources = portrait.at([*callers, *node.stack]) if node.stack else previous
            previous = sources
        elif (variable := portrait.variables.get(node.label)) and not own_frame:
            sources, node.label = [variable], _called(variable)
        else:
            node.label = node.label if own_frame else _renamed(node.label, portrait)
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


def _retell_guard(guard: Guard, portrait: Portrait, own_frame: bool) -> Guard:
    node = None if own_frame else portrait.variables.get(guard.name)
    if node is None:
        # What is not about a value of the graph is about the conversions' own code.
        internal = guard.boilerplate or not (own_frame or guard.name == "settings")
        return replace(guard, location=_user_line(guard.location, portrait), boilerplate=internal)
    constant = node.kind == NodeKind.CONSTANT
    text = _renamed(guard.text, portrait)
    return replace(
        guard, name=_called(node), text=text, location=node.location, boilerplate=constant
    )
