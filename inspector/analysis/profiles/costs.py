"""The bytes that a kernel moves and the arithmetic that it does, from the shapes in its graph."""

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from math import prod
from typing import Any

from inspector.model import KernelKind, Node, NodeKind, Stage
from inspector.torch_trace.kernel_links import VIEWS
from inspector.torch_trace.parsers.graphs import op_name, split_arguments

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: base ** min(power, 8),
}
_MOVES = {"clone", "copy", "copy_", "cat", "full", "embedding", "index", "gather", "iota"}
#: These read no more of their first operand than they return.
_LOOKUPS = {"embedding", "index", "unsafe_index", "index_select", "gather"}
_TRANSCENDENTAL = {"exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "erf", "sigmoid"}
_TRANSCENDENTAL |= {"pow", "atan", "atan2", "asin", "acos", "sinh", "cosh", "lgamma", "digamma"}
#: How many plain operations a transcendental one counts for, when a kernel's time is shared.
_TRANSCENDENTAL_WEIGHT = 10
#: Adding at an index is atomic, so it is done for one element at a time.
_ATOMIC_WEIGHT = 20
_ATOMIC = {"scatter_add", "scatter_reduce", "unsafe_masked_index_put_accumulate"}
_PUTS = {"index_put", "unsafe_index_put"}


def _weight(node: Node) -> int:
    name = op_name(node.op).strip("_")
    if name in _ATOMIC or (name in _PUTS and node.arguments.endswith("True")):
        return _ATOMIC_WEIGHT
    return _TRANSCENDENTAL_WEIGHT if name in _TRANSCENDENTAL else 1


class Costs:
    def __init__(self, graph: Stage, sizes: Mapping[str, int]) -> None:
        """`sizes` holds the value of each symbol."""
        self.nodes = {node.name: node for node in graph.nodes}
        self._sizes = sizes
        self._users: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self._users[name].append(node)

    def members(self, launch: Node) -> list[Node]:
        return [self.nodes[name] for _, name in launch.origins if name in self.nodes]

    def weights(self, launch: Node) -> dict[str, float]:
        """Each node's share of a kernel's time: in proportion to the elements that it works on."""
        members = self.members(launch)
        working = [each for each in members if op_name(each.op) not in VIEWS] or members
        weights = {}
        for node in working:
            work = self._product_flops(node) or self._elements(node) or 1
            weights[node.name] = _weight(node) * work
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def flops(self, launch: Node) -> int | None:
        """None for a library call whose arithmetic is not known."""
        working = [n for n in self.members(launch) if op_name(n.op) not in VIEWS | _MOVES]
        is_fused = launch.kernel and launch.kernel.kind not in (KernelKind.LIBRARY, KernelKind.USER)
        counts = [self._product_flops(n) or (self._elements(n) if is_fused else 0) for n in working]
        return sum(counts) if launch.origins and all(counts) else None

    def bytes(self, launch: Node) -> int | None:
        """Each operand and each result counts once."""
        inside = {node.name for node in self.members(launch)}
        moved: dict[str, int | None] = {}
        for name in inside:
            operands = [self.nodes[each] for each in self.nodes[name].inputs if each in self.nodes]
            is_partial = op_name(self.nodes[name].op) == "index_put_"
            if is_partial and operands and self.base(operands[0]).name not in inside:
                # Of a tensor that exists, such as a cache, only the given places are written.
                moved[name], operands = self.size(operands[-1]), operands[1:]
            is_lookup = op_name(self.nodes[name].op).strip("_") in _LOOKUPS
            for operand in operands:
                base = self.base(operand)
                if base.name not in inside and self._is_tensor(operand):
                    # A slice reads less than its base, and a broadcast no more.
                    sizes = [self.size(operand), self.size(base)]
                    if is_lookup and operand is operands[0]:
                        sizes.append(self.size(self.nodes[name]))
                    read = min(filter(None, sizes), default=0)
                    moved[base.name] = max(read, moved.get(base.name) or 0) or None
            for result in self._results(self.nodes[name]):
                if op_name(self.nodes[name].op) not in VIEWS and self._leaves(result, inside):
                    moved.setdefault(result.name, self.size(result))
        return sum(filter(None, moved.values())) or None

    def _results(self, node: Node) -> list[Node]:
        parts = [each for each in self._users[node.name] if each.op == "getitem"]
        return [node] if self._is_tensor(node) else parts

    def _leaves(self, node: Node, inside: set[str]) -> bool:
        """Whether something outside the kernel reads the value, or nothing reads it at all."""
        users = self._users[node.name]
        return not users or any(
            self._leaves(each, inside) if op_name(each.op) in VIEWS else each.name not in inside
            for each in users
        )

    def base(self, node: Node) -> Node:
        """The node whose memory a chain of views reads."""
        while node.kind == NodeKind.OP and op_name(node.op) in VIEWS and node.inputs:
            source = self.nodes.get(node.inputs[0])
            if source is None or not (self._is_tensor(source) or op_name(source.op) in VIEWS):
                break
            node = source
        return node

    def size(self, node: Node) -> int | None:
        bits, shape = re.match(r"[a-z]+(\d+)", node.type), self.shape(node)
        return prod(shape) * max(int(bits[1]) // 8, 1) if bits and shape is not None else None

    def shape(self, node: Node) -> list[int] | None:
        if not self._is_tensor(node):
            return None
        try:
            sizes = split_arguments(node.type.partition("[")[2][:-1])
            return [self._evaluate(ast.parse(each, mode="eval").body) for each in sizes]
        except (SyntaxError, KeyError, ZeroDivisionError):
            return None

    @staticmethod
    def _is_tensor(node: Node) -> bool:
        return node.type.endswith("]")

    def _evaluate(self, size: ast.expr) -> int:
        match size:
            case ast.Constant(int(number)):
                return number
            case ast.Name(symbol):
                return self._sizes[symbol]
            case ast.BinOp(left, op, right):
                return int(_ARITHMETIC[type(op)](self._evaluate(left), self._evaluate(right)))
            case ast.Call(ast.Name("Max" | "Min" as name), arguments):
                return reduce(max if name == "Max" else min, map(self._evaluate, arguments))
        raise KeyError(size)

    def _operands(self, node: Node) -> list[list[int]]:
        shapes = (self.shape(self.nodes[name]) for name in node.inputs if name in self.nodes)
        return [each for each in shapes if each is not None]

    def _elements(self, node: Node) -> int:
        """Those of its result, or for a reduction, of its operand."""
        if op_name(node.op).strip("_") in _PUTS | _ATOMIC:
            # It works on the values that it is given, however large their target is.
            return max(map(prod, self._operands(node)[1:]), default=0)
        own = self.shape(node)
        is_selection = op_name(node.op) in _MOVES and own is not None
        shapes = [own] if is_selection else [own, *self._operands(node)]
        return max((prod(each) for each in shapes if each is not None), default=0)

    def _product_flops(self, node: Node) -> int:
        """0 for anything but a matrix product, a convolution and attention."""
        name, operands, elements = (
            op_name(node.op),
            self._operands(node),
            prod(self.shape(node) or [0]),
        )
        if len(operands) < 2 or not all(operands[:2]):
            return 0
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            return 2 * elements * operands[-2][-1]
        if "linear" in name:
            return 2 * elements * operands[0][-1]
        if name == "convolution" and "True" not in node.arguments:  # It is not transposed.
            return 2 * elements * prod(operands[1][1:])
        if name == "convolution_backward" and len(operands) > 2:
            wanted = node.arguments.rpartition("[")[2].split(", ")[:2].count("True")
            return wanted * 2 * prod(operands[0]) * prod(operands[2][1:])
        if "scaled_dot_product" in name and len(operands) > 2:
            is_backward = "backward" in name
            query, key = operands[is_backward : is_backward + 2]
            return (10 if is_backward else 4) * prod(query) * key[-2]
        return 0
