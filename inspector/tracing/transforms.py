"""Decomposition and functionalization, as a second trace that remembers where nodes came from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.compat.torch.private import pytree
from inspector.errors import InspectorError
from inspector.observe.values import describe
from inspector.ops import schemas, writes
from inspector.tracing import custom_functions
from inspector.tracing.annotator import Annotator, Mark, mark_of
from inspector.tracing.recorder import Traced, lock, with_graph

Table = dict[Any, Callable[..., Any]]


@contextmanager
def as_traced() -> Iterator[None]:
    """The graph already holds what autocast and the function modes did to the operations."""
    with private.no_autocast(), private.no_torch_function():
        yield


def decomposition_table(decompose: Any) -> Table:
    """The table that the option `decompose` stands for: none, torch's core one, or the user's."""
    if decompose is None or isinstance(decompose, bool):
        return dict(private.core_decompositions()) if decompose else {}
    if not isinstance(decompose, Mapping):
        raise InspectorError(
            f"decompose must be True, False or a dict from operators to functions, "
            f"but is {describe(decompose)}."
        )
    table: Table = {}
    for op, function in decompose.items():
        if not schemas.is_op(op) or not callable(function):
            raise InspectorError(
                "decompose must map operators such as torch.ops.aten.silu to functions, "
                f"but maps {describe(op)} to {describe(function)}."
            )
        table.update(dict.fromkeys(schemas.overloads(op), function))
    return table


def written_inputs(traced: Traced) -> dict[int, list[torch.fx.Node]]:
    """The position of each input whose memory is written, and the nodes that write it."""
    writers: dict[int | None, list[torch.fx.Node]] = {}
    for node in traced.module.graph.nodes:
        for write in writes.writes(node):
            writers.setdefault(writes.storage_of(writes.value_of(write.target)), []).append(node)
    storages = (writes.storage_of(writes.value_of(node)) for node in traced.inputs)
    return {index: writers[each] for index, each in enumerate(storages) if each in writers}


def transform(traced: Traced, table: Table, functionalize: bool) -> Traced:
    table = {op: rule for op, rule in table.items() if op is not torch.ops.aten.detach.default}

    def run(*inputs: torch.Tensor) -> Any:
        annotator = Annotator()
        replay = _Replay(traced.module, annotator)
        try:
            return _functionalized(traced, replay, inputs) if functionalize else replay.run(*inputs)
        finally:
            annotator.close()

    with lock, torch.no_grad(), as_traced():
        inputs = [writes.value_of(node).detach() for node in traced.inputs]
        tracer = private.make_fx(
            lambda *inputs: run(*inputs), table, tracing_mode="fake", _allow_non_fake_inputs=True
        )
        module = tracer(*inputs)
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    return with_graph(traced, module, placeholders)


class _Replay(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: torch.fx.GraphModule, annotator: Annotator) -> None:
        super().__init__(module)
        self.annotator = annotator
        self.extra_traceback = False

    def run_node(self, node: torch.fx.Node) -> Any:
        with self.annotator.marking(_made_from([node])):
            return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if custom_functions.is_whole(target):
            return self.annotator.add_opaque(target, args, kwargs, partial(target, *args, **kwargs))
        return target(*args, **kwargs)


def _made_from(nodes: list[torch.fx.Node]) -> Mark:
    last = mark_of(nodes[-1]) if nodes else Mark()
    return replace(last, origins=tuple(node.name for node in nodes))


def _functionalized(traced: Traced, replay: _Replay, inputs: Any) -> Any:
    """Unlike `torch.func.functionalize`, torch's Python mode also takes mutable custom ops."""
    functional = private.functional_tensor.get()
    writers = written_inputs(traced)
    results = pytree.tree_leaves(traced.module.graph.output_node().args)
    changes = []

    def unwrap(value: Any, nodes: list[torch.fx.Node]) -> Any:
        # A view whose base was written is only now made again.
        with replay.annotator.marking(_made_from(nodes)):
            return value.from_functional() if isinstance(value, functional) else value

    with (
        private.without_cpp_functionalization(),
        private.functional_mode(),
        private.python_dispatcher(),
    ):
        wrapped = [functional.to_functional(each) for each in inputs]
        outputs = [unwrap(v, [n]) for v, n in zip(replay.run(*wrapped), results, strict=True)]
        for index, each in enumerate(wrapped):
            nodes = writers.get(index, [])
            value = unwrap(each, nodes[-1:])
            changes.append(
                (nodes, value, private.layout_changed(each.elem), private.data_changed(each.elem))
            )
    for target, (nodes, value, layout_changed, data_changed) in zip(inputs, changes, strict=True):
        with replay.annotator.marking(_made_from(nodes)):
            if layout_changed:
                target.as_strided_(value.shape, value.stride(), value.storage_offset())
            if data_changed:
                target.copy_(value)
    return outputs
