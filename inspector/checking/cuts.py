"""Cuts a graph down to the few operations with which it still goes wrong."""

import operator
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from inspector.checking.reference import Reference
from inspector.checking.subject import Build, Subject
from inspector.compat.torch.private import pytree
from inspector.ops import writes
from inspector.rerun import random_state
from inspector.rerun.capture import Settings
from inspector.rerun.copies import Copier
from inspector.tracing.backends import Backend

# A graph with another kind of switch, such as a transform's, is not cut.
_KNOWN = re.compile("autocast|set_grad_enabled|log_api_usage")


@dataclass
class GraphCall:
    """A graph, with copies of the inputs of its first run."""

    #: Its place in order of compilation.
    number: int
    module: GraphModule
    inputs: list[Any]
    settings: Settings


def keeping(calls: list[GraphCall]) -> Backend:
    """A backend that runs each graph eagerly, and adds its first run to `calls`."""
    modules: list[GraphModule] = []

    def backend(module: GraphModule, _: Any) -> Callable[..., Any]:
        number = len(modules)
        modules.append(module)

        def run(*inputs: Any) -> Any:
            if all(each.number != number for each in calls):
                copies = list(map(Copier(tensors_only=True), inputs))
                calls.append(GraphCall(number, module, copies, Settings.now()))
            return module(*inputs)

        return run

    return backend


@dataclass
class Cut:
    """Some operations of a graph as a function, with the values that they take."""

    whole: GraphCall
    nodes: list[Node]
    subject: Subject
    inputs: list[Any]
    #: False if time ran out before nothing more could be cut.
    is_minimal: bool = False


class Cutter:
    def __init__(self, reference: Reference, stage: str, aspect: str, deadline: float) -> None:
        """`aspect` is that of `Compared`. No compile begins after `deadline`."""
        self._reference, self._stage, self._aspect = reference, stage, aspect
        self._deadline = deadline

    def graph_calls(self) -> list[GraphCall]:
        calls: list[GraphCall] = []
        with Build(self._reference.subject, keeping(calls)) as build, build.in_use() as compiled:
            self._reference.sandbox.compiled(compiled, gradients=False)
        return calls

    def smallest(self, calls: Sequence[GraphCall]) -> Cut | None:
        """None if no graph goes wrong by itself."""
        for call in calls:
            nodes = list(filter(_is_operation, call.module.graph.nodes))
            switches = filter(_is_switch, call.module.graph.nodes)
            if all(_KNOWN.search(n.name + str(n.target)) for n in switches) and self._is_wrong(
                call, nodes
            ):
                cut = self._cut(call, self._fewest(call, nodes))
                return replace(cut, is_minimal=perf_counter() < self._deadline)
        return None

    def _fewest(self, call: GraphCall, nodes: list[Node]) -> list[Node]:
        def shortest(part: Callable[[int], list[Node]]) -> list[Node]:
            counts = range(1, len(nodes))
            return part(1 + bisect_left(counts, True, key=lambda n: self._is_wrong(call, part(n))))

        nodes = shortest(lambda count: nodes[:count])
        nodes = shortest(lambda count: nodes[-count:])
        size = len(nodes) - 1
        while size := size // 2:
            for start in reversed(range(1, len(nodes) - 1, size)):
                rest = nodes[:start] + nodes[min(start + size, len(nodes) - 1) :]
                nodes = rest if self._is_wrong(call, rest) else nodes
        return nodes

    def _is_wrong(self, call: GraphCall, nodes: list[Node]) -> bool:
        if perf_counter() < self._deadline:
            with suppress(Exception), call.settings.applied():  # A cut may be no valid program.
                cut = self._cut(call, nodes)
                gradients = self._aspect == "gradient"
                calls = self._reference.calls
                reference = Reference(cut.subject, cut.inputs, {}, calls=calls, gradients=gradients)
                with Build(cut.subject, self._reference.subject.backends[self._stage]) as build:
                    found = reference.compare_build(build)
                return bool(found.how) and found.aspect == self._aspect
        return False

    def _cut(self, call: GraphCall, nodes: list[Node]) -> Cut:
        with call.settings.applied(), random_state.restored():
            extractor = _Extractor(call.module, nodes)
            extractor.run(*map(Copier(tensors_only=True), call.inputs))
        if extractor.error:
            raise extractor.error
        is_dynamic = any(isinstance(each, int) for each in call.inputs)
        module = GraphModule(call.module, extractor.new)
        target = replace(self._reference.subject.target, fn=module, dynamic=is_dynamic)
        return Cut(call, nodes, Subject(module, replace(target, fullgraph=True)), extractor.inputs)


def _is_operation(node: Node) -> bool:
    return node.op.startswith("call_") and not (_is_switch(node) or _is_unpacking(node))


def _is_switch(node: Node) -> bool:
    """Such a node changes torch's state, as by turning autocast on. No cut has one."""
    operands = map(writes.value_of, (node, *node.all_input_nodes))
    return node.op == "call_function" and all(each is None for each in operands)


def _is_unpacking(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and isinstance(writes.value_of(source), list | tuple)


def _under(settings: Settings, devices: list[str], target: Any) -> Callable[..., Any]:
    """A node's target, inside the contexts that the switches before it had entered."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(has_grad):
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)

    def in_autocast(inner: Any, device: str, dtype: Any) -> Callable[..., Any]:
        def switched(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device, dtype, enabled=dtype is not None):
                return inner(*args, **kwargs)

        return switched

    has_grad, function = settings.has_grad, plain
    for device in devices:
        function = in_autocast(function, device, dict(settings.autocast).get(device))
    return function


class _Extractor(Interpreter):  # type: ignore[misc]
    """Runs a graph, and copies some nodes into a new one. What they read becomes its inputs."""

    def __init__(self, module: GraphModule, nodes: list[Node]) -> None:
        super().__init__(module)
        self.new = Graph()
        self.inputs: list[Any] = []
        self._kept, self._copier = set(nodes), Copier(tensors_only=True)
        self._copies: dict[Node, Any] = {}
        self._last_input: Node | None = None
        self._outer = Settings.now()
        self.error: Exception | None = None

    def run_node(self, n: Node) -> Any:
        if n.op == "output":
            results = [
                copy
                for node, copy in self._copies.items()
                if node in self._kept and torch.is_tensor(writes.value_of(node))
                if not self._kept.issuperset(node.users)
            ]
            self.new.output(tuple(results))
        elif n in self._kept or (_is_unpacking(n) and n.args[0] in self._kept):
            self._kept.add(n)
            try:
                self._copy(n)
            except Exception as error:
                self.error = error  # The graph runs on, to turn off what it has turned on.
        return super().run_node(n)

    def _copy(self, node: Node) -> None:
        copy = self._copies[node] = self.new.node_copy(node, self._operand)
        copy.meta.clear()
        if (settings := Settings.now()) != self._outer:
            devices = {device for device, _ in (*settings.autocast, *self._outer.autocast)}
            copy.op, copy.target = "call_function", _under(settings, sorted(devices), node.target)

    def _operand(self, node: Node) -> Any:
        if node not in self._copies:
            if node.op == "get_attr":
                self._copies[node] = self.new.get_attr(str(node.target))
            else:
                value = self.env[node]
                value = tuple(value) if isinstance(value, torch.Size) else value
                self._copies[node] = pytree.tree_map_only(torch.Tensor, self._input, value)
        return self._copies[node]

    def _input(self, tensor: torch.Tensor) -> Node:
        last = self._last_input
        with self.new.inserting_after(last) if last else self.new.inserting_before():
            self._last_input = self.new.placeholder(f"x{len(self.inputs)}")
        self.inputs.append(self._copier(tensor))
        return self._last_input
