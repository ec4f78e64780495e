"""Follows each write in a compiled graph through functionalization and inductor's passes."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch

from inspector.compat.torch.private import schema_of
from inspector.model import Compilation, Mutation, Node, NodeKind, OpSchema, Stage
from inspector.model.compilation import Detail
from inspector.observe import hub
from inspector.observe.values import dtype_name
from inspector.ops.schemas import schema
from inspector.ops.writes import Write, storage_of, value_of, writes
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.parsers.graphs import op_name

_VIEW = re.compile(
    r"alias|as_strided|detach|diagonal|expand|getitem|permute|reshape|select|slice"
    r"|split(_with_sizes)?|(un)?squeeze|t|transpose|unbind|unfold|(_unsafe_)?view"
)
# Inductor calls a library for these, so it cannot have them store straight into an input.
_LIBRARY_CALLS = frozenset(["addmm", "baddbmm", "bmm", "convolution", "mm"])
# The functional form of a partial write makes a whole new tensor.
_PARTIAL = re.compile(r"\w+_scatter|_?(unsafe_)?index_put|scatter(_add|_reduce)?")


@dataclass(frozen=True, slots=True)
class _Site:
    """What is kept of a write once the live graph is gone."""

    node: str
    op: OpSchema
    argument: str
    position: int | None
    index: int
    #: The written node, and the node that owns its memory.
    target: str
    owner: str
    kind: str
    owner_is_input: bool
    #: Whether the write changes the tensor's sizes or strides, and not its data.
    reshapes: bool
    size: str


def attach(
    compilation: Compilation, graph_module: Any, artifacts: Artifacts, stage: str = "dynamo"
) -> None:
    """Notes the writes of a graph that is, or will be, the stage `stage` of `compilation`."""
    nodes = graph_module.graph.nodes
    found = [write for node in nodes for write in writes(node)]
    if not found:
        return
    owners: dict[int | None, Any] = {}
    for node in nodes:
        owners.setdefault(storage_of(value_of(node)), node)
    owners.pop(None, None)
    schemas = {op: schema(op) for op in {write.op for write in found}}
    sites = [_site(write, owners, schemas[write.op]) for write in found]
    compilation.mutates = True
    hub.defer(compilation, "Following mutations", partial(_fill, stage, artifacts, sites))


def _site(write: Write, owners: dict[int | None, Any], op: OpSchema) -> _Site:
    target = write.target
    while earlier := [w for w in writes(target) if value_of(w.target) is value_of(target)]:
        target = earlier[0].target  # An in-place operation returns what it wrote.
    outside = ("placeholder", "get_attr")
    owner = target if target.op in outside else owners.get(storage_of(value_of(target)), target)
    if owner is not target and value_of(owner) is not value_of(target):
        kind = "view"
    elif owner.op not in outside:
        kind = "intermediate"
    else:
        kind = "buffer" if "_buffers_" in owner.name or owner.meta.get("is_buffer") else "input"
    positional = [each.name for each in schema_of(write.op).arguments if not each.kwarg_only]
    return _Site(
        write.node.name,
        op,
        write.argument,
        positional.index(write.argument) if write.argument in positional else None,
        write.index,
        target.name,
        owner.name,
        kind,
        owner.op in outside,
        torch.Tag.inplace_view in write.op.tags,
        _size(value_of(owner)),
    )


def _size(tensor: Any) -> str:
    # Reading a symbolic size as a number would add a guard; its hint is the size that was seen.
    sizes = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
    shape = f"{dtype_name(tensor.dtype)}[{', '.join(map(str, tensor.shape))}]"
    if None in sizes:
        return shape
    amount = float(prod(sizes) * tensor.element_size())
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if amount < 1024 or unit == "GiB":
            break
        amount /= 1024
    return f"{round(amount, 1):g} {unit} ({shape})"


def _fill(source: str, artifacts: Artifacts, sites: list[_Site], detail: Detail) -> None:
    fates = _Fates(source, detail.stages)
    for site in sites:
        # An input's name is cut where it spells out a long key.
        owner, target = (artifacts.input_names.get(n, n) for n in (site.owner, site.target))
        site = replace(site, owner=owner, target=target)
        node = fates.written.get(site.node)
        copied = fates.copied(site)
        detail.mutations.append(
            Mutation(
                site.op.name,
                site.op.original,
                fates.name(site),
                copied,
                node.location if node else None,
                site.kind,
                fates.became(site),
                site.size if copied else "",
                site.op.functional,
                site.node,
            )
        )


def _by_name(stage: Stage | None) -> dict[str, Node]:
    return {node.name: node for node in stage.nodes} if stage else {}


def _by_origin(stage: Stage | None) -> dict[str, list[Node]]:
    products: dict[str, list[Node]] = {}
    for node in stage.nodes if stage else ():
        for _, origin in node.origins:
            products.setdefault(origin, []).append(node)
    return products


def _is_functional_form(op: OpSchema, node: Node) -> bool:
    wraps_it = node.arguments.partition(",")[0] == f"torch.ops.{op.name}"
    return node.op == op.twin or ("auto_functionalized" in node.op and wraps_it)


class _Fates:
    """Reads the printed stages, since on a hit of the disk cache there are no live graphs."""

    def __init__(self, source: str, stages: dict[str, Stage]) -> None:
        self.written = _by_name(stages.get(source))
        self.aten = _by_name(stages.get("aten"))
        self.aten_from = _by_origin(stages.get("aten"))
        self.inductor = _by_name(stages.get("inductor"))
        self.inductor_from = _by_origin(stages.get("inductor"))
        self.lines = stages["inductor"].text.split("\n") if self.inductor else []
        self.closing = {
            node.inputs[0]: node
            for node in self.aten.values()
            if op_name(node.op) == "copy_" and node.inputs
        }
        # By a custom op's call in the first stage: its functional form, and its call in place.
        self.forms: dict[str, Node] = {}
        self.calls: dict[str, Node] = {}
        self.clones: dict[str, str] = {}

    def name(self, site: _Site) -> str:
        owner, node = self.written.get(site.owner), self.written.get(site.node)
        if owner is not None and owner.label:
            return owner.label
        # Dynamo names a node after the user's variable, with a number if that name is taken.
        words = re.findall(r"\w+", node.location.code) if node and node.location else []
        names = [
            each
            for name in (site.owner, site.target)
            for each in (name, re.sub(r"_\d+$", "", name))
        ]
        return next((name for name in names if name in words), site.owner)

    def _input(self, site: _Site) -> Node | None:
        """The input of the `aten` stage that was written."""
        made = self.aten_from.get(site.owner, [])
        return next((node for node in made if node.kind == NodeKind.INPUT), None)

    def _steps(self, site: _Site) -> list[Node]:
        """The operations of the `aten` stage that compute the new value."""
        if not site.op.name.startswith("aten."):
            form = self._claim(site, self.aten, self.forms, partial(_is_functional_form, site.op))
            if form is not None:
                return [form]
        made = list(self.aten_from.get(site.node, []))
        # Links that were matched from text may credit the view that was taken for the write.
        write, view = self.written.get(site.node), self.written.get(site.target)
        if site.kind == "view" and write and view and view.location == write.location:
            made = [*self.aten_from.get(view.name, []), *made]
        return [node for node in made if node.kind == NodeKind.OP and op_name(node.op) != "copy_"]

    def _claim(
        self,
        site: _Site,
        stage: dict[str, Node],
        claimed: dict[str, Node],
        fits: Callable[[Node], bool],
    ) -> Node | None:
        """The node that stands for a call of a custom op: the first free one, best on its line."""
        if site.node not in claimed:
            taken = {node.name for node in claimed.values()}
            free = [node for node in stage.values() if fits(node) and node.name not in taken]
            if not free:
                return None
            line = getattr(self.written.get(site.node), "location", None)
            claimed[site.node] = next((node for node in free if node.location == line), free[0])
        return claimed[site.node]

    def became(self, site: _Site) -> tuple[str, ...]:
        ops = [op_name(node.op) for node in self._steps(site)]
        ops = [op for op in ops if not _VIEW.fullmatch(op)] or ops
        written = self._input(site)
        if written is not None and written.name in self.closing:
            ops.append("copy_")
        return tuple(dict.fromkeys(ops))

    def copied(self, site: _Site) -> bool | None:
        if not self.inductor:
            return None
        if site.reshapes:
            return False
        written = self._input(site)
        if written is not None and written.name not in self.closing:
            return True  # AOTAutograd copies the new value into the input after the graph has run.
        if not site.op.name.startswith("aten."):
            return self._custom_op_copied(site)
        if not site.owner_is_input:
            return False
        if not self.aten:
            return None
        return any(
            op_name(node.op) in _LIBRARY_CALLS or _PARTIAL.fullmatch(op_name(node.op))
            for step in self._steps(site)
            for node in self.inductor_from.get(step.name, ())
        )

    def _custom_op_copied(self, site: _Site) -> bool:
        call = self._claim(site, self.inductor, self.calls, lambda node: node.op == site.op.name)
        if call is None:
            # An op with a Functionalize kernel of its own stays functional, and so clones.
            return any(node.op == site.op.twin for node in self.inductor.values())
        for node in self._bases(self._operand(call, site)):
            if op_name(node.op) == "clone":
                return self.clones.setdefault(node.name, site.node) == site.node
        return False

    def _operand(self, call: Node, site: _Site) -> Node | None:
        try:
            statement = ast.parse(self.lines[call.spans[0][0] - 1].strip()).body[0]
        except SyntaxError:
            return self.inductor.get(call.inputs[0]) if call.inputs else None
        printed = next(each for each in ast.walk(statement) if isinstance(each, ast.Call))
        operands = [each.value for each in printed.keywords if each.arg == site.argument]
        if site.position is not None:
            operands += printed.args[site.position : site.position + 1]
        if not operands:
            return None
        elements = getattr(operands[0], "elts", operands)[site.index : site.index + 1]
        return self.inductor.get(getattr(elements[0], "id", "")) if elements else None

    def _bases(self, node: Node | None) -> Iterator[Node]:
        """A node, then what it is a view of, and so on."""
        while node is not None:
            yield node
            is_view = _VIEW.fullmatch(op_name(node.op)) and node.inputs
            node = self.inductor.get(node.inputs[0]) if is_view else None
