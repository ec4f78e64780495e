"""Which tensors an operation writes, for calls of the dispatcher and for nodes of FX graphs."""

import inspect
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from inspector.compat.torch import private
from inspector.compat.torch.private import pytree, schema_of
from inspector.ops import schemas

_AUGMENTED = {
    operator.iadd: "add_",
    operator.isub: "sub_",
    operator.imul: "mul_",
    operator.itruediv: "div_",
    operator.ifloordiv: "floor_divide_",
    operator.imod: "remainder_",
    operator.ipow: "pow_",
    operator.iand: "bitwise_and_",
    operator.ior: "bitwise_or_",
    operator.ixor: "bitwise_xor_",
    operator.ilshift: "__ilshift__",
    operator.irshift: "__irshift__",
}
# These change only what autograd knows of a tensor.
_BOOKKEEPING = ("requires_grad_", "detach_", "retain_grad", "record_stream")
# These update running statistics, and their schemas do not say so.
_ALWAYS_UPDATING = (
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",  # SyncBatchNorm's.
    "batch_norm_update_stats",
)
_NORMS = (
    *_ALWAYS_UPDATING,
    "batch_norm",
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "instance_norm",
)
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True, slots=True)
class Write:
    """`node` writes into the value of `target`, as the argument `argument` of `op`."""

    node: Node
    op: Any
    argument: str
    target: Node
    #: The position of `target` in the argument, if that is a list.
    index: int = 0


def value_of(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def storage_of(value: Any) -> int | None:
    """A number that tensors have in common if they share memory."""
    if isinstance(value, torch.Tensor):
        with suppress(RuntimeError, NotImplementedError), private.no_torch_function():
            return private.address_of(value.untyped_storage())
    return None


def span_of(tensor: torch.Tensor) -> int:
    """How many elements of its storage lie from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.numel() and 1 + sum((count - 1) * step for count, step in steps))


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)]


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of an overload, by name."""
    names = (each.name for each in schema_of(op).arguments if not each.kwarg_only)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def written_names(op: Any, arguments: Mapping[str, Any]) -> list[str]:
    """The arguments that this call of an overload writes."""
    name = schema_of(op).name.removeprefix("aten::")
    if name in _NORMS:
        return (
            list(_STATISTICS) if name in _ALWAYS_UPDATING or _updates_statistics(arguments) else []
        )
    if name in _BOOKKEEPING or not schema_of(op).is_mutable:
        return []
    return [each.name for each in schema_of(op).arguments if schemas.is_written(each)]


def _updates_statistics(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("training", arguments.get("use_input_stats")))


def items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def writes(node: Node) -> list[Write]:
    """What a node of dynamo's graph or of an ATen graph writes. Quick if that is nothing."""
    if node.op not in ("call_function", "call_method"):
        return []
    op, arguments = _as_aten(node) or (None, {})
    return [
        Write(node, op, name, target, index)
        for name in (written_names(op, arguments) if op is not None else ())
        for index, target in enumerate(items(arguments.get(name)))
        if isinstance(target, Node) and isinstance(value_of(target), torch.Tensor)
    ]


def _as_aten(node: Node) -> tuple[Any, dict[str, Any]] | None:
    """The overload behind a call that may write, and its arguments by name."""
    target, args, kwargs = node.target, node.args, dict(node.kwargs)
    if schema_of(target) is not None and schemas.is_op(target):
        return (target, bind(target, args, kwargs)) if _may_write(target) else None
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if target is operator.setitem or name == "__setitem__":
        indexed = any(isinstance(each, Node | list) for each in items(args[1]))
        op = torch.ops.aten.index_put_.default if indexed else torch.ops.aten.copy_.default
        return op, {"self": args[0]}
    if inspect.isfunction(target) and target.__module__ == "torch.nn.functional":
        return _from_functional(target, args, kwargs)
    if hasattr(target, "overloads") and schemas.is_op(target):
        packet = target
    elif inspect.isbuiltin(target) and target in _AUGMENTED:
        packet = getattr(torch.ops.aten, _AUGMENTED[target])
    elif name.endswith("_") or name in _NORMS or kwargs.get("out") is not None:
        packet = _aten(name) or _aten(name.removesuffix("_"))
    else:
        return None
    return _resolve(packet, args, kwargs) if packet is not None else None


@cache
def _aten(name: str) -> Any:
    packet = getattr(torch.ops.aten, name, None)
    return packet if schemas.is_op(packet) else None


@cache
def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _from_functional(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    arguments = {**dict(zip(_parameters(function), args, strict=False)), **kwargs}
    if function.__name__ in _NORMS:
        arguments.setdefault("use_input_stats", function.__name__ == "instance_norm")
        return torch.ops.aten.native_batch_norm.default, arguments
    if arguments.get("inplace") is not True or arguments.get("training") is False:
        return None
    name = "feature_dropout" if function.__name__[:-2] == "dropout" else function.__name__
    packet = _aten(f"{name}_")
    op = schemas.overloads(packet)[0] if packet else torch.ops.aten.copy_.default
    return op, {"self": next(iter(arguments.values()))}


def _resolve(
    packet: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    out = kwargs.get("out")
    candidates = [each for each in schemas.overloads(packet) if _can_write(each, out is not None)]
    if not candidates:
        return None
    op = candidates[0]
    if len(candidates) > 1:
        values = torch.fx.node.map_arg((args, kwargs), value_of)
        with suppress(RuntimeError, TypeError):
            op = private.resolve_overload(packet, *values)
    arguments = bind(op, args, kwargs)
    if "input" in kwargs:
        arguments.setdefault("self", kwargs["input"])
    outs = list(_out_names(op))
    if out is not None and "out" not in outs:
        arguments.update(zip(outs, items(out), strict=False))
    return op, arguments


def _out_names(op: Any) -> Iterator[str]:
    return (e.name for e in schema_of(op).arguments if e.kwarg_only and schemas.is_written(e))


def _can_write(op: Any, has_out: bool) -> bool:
    if op.namespace != "aten":
        return bool(schema_of(op).is_mutable)
    return _may_write(op) and any(_out_names(op)) == has_out


def _may_write(op: Any) -> bool:
    return schema_of(op).is_mutable or schema_of(op).name.removeprefix("aten::") in _NORMS
