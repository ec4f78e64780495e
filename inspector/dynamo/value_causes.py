"""Whether one guard on one value still holds, and if not, what changed."""

import ast
import enum
import inspect
import re
import types
from collections.abc import Mapping
from typing import Any

import torch

from inspector.dynamo.evaluate import Missing, Scope, Unreadable, attribute, length
from inspector.dynamo.guard_tree import Check
from inspector.model import Cause, CauseKind
from inspector.observe.privacy import short_value
from inspector.observe.upstream import Private
from inspector.observe.values import describe
from inspector.parsing.changes import contrast, tensor_changes
from inspector.parsing.guard_text import (
    TensorFacts,
    expected_length,
    expected_member,
    expected_value,
    parse_tensor,
)

_dispatch_keys = Private("torch._C", "_dispatch_keys")
_included_keys = Private("torch._C", "_dispatch_tls_local_include_set")
_excluded_keys = Private("torch._C", "_dispatch_tls_local_exclude_set")

_CALLABLES = (types.CodeType, types.FunctionType, type)
_ABSENT = object()
_SINGLETONS = (True, False, None)


def tensor_facts(tensor: Any) -> TensorFacts:
    with torch._C.DisableTorchFunction():
        keys = (_dispatch_keys(tensor) | _included_keys()) - _excluded_keys()
        base = torch.Tensor
        strided = base.layout.__get__(tensor) == torch.strided
        sizes = base.size(tensor)
        return TensorFacts(
            type(tensor).__name__,
            frozenset(re.findall(r"\w+", str(keys))[1:]),
            str(base.dtype.__get__(tensor)).removeprefix("torch."),
            base.device.__get__(tensor).index,
            base.requires_grad.__get__(tensor),
            tuple(size if type(size) is int else None for size in sizes),
            tuple(s if type(s) is int else None for s in base.stride(tensor)) if strided else (),
        )


def explain(check: Check, name: str, scope: Scope, objects: Mapping[int, str]) -> list[Cause]:
    """Empty if the guard holds. `objects` describes what guards know only by `id`."""
    guard = check.guard
    value = scope.read(guard.source)
    old_type = _short_type(guard.value_type)
    new_type = _short_type(type(value).__name__)

    def type_change() -> list[Cause]:
        if old_type == new_type:
            before = f"an earlier definition of {old_type}"
            return [
                Cause(CauseKind.TYPE, name, before, "a new one", aspect="type", detail="redefined")
            ]
        detail = "module" if issubclass(type(value), torch.nn.Module) else ""
        return [Cause(CauseKind.TYPE, name, old_type, new_type, aspect="type", detail=detail)]

    if tensor := parse_tensor(guard.code):
        if not issubclass(type(value), torch.Tensor):
            old_type = "ndarray" if guard.source.startswith("___from_numpy") else tensor.type
            return type_change()
        return tensor_changes(name, tensor, tensor_facts(value))
    if identity := re.match(r"___check_(type|obj)_id\(.*, (\d+)\)", guard.code):
        wanted = int(identity[2])
        if wanted == id(type(value) if identity[1] == "type" else value):
            return []
        if identity[1] == "type" or ("None" in (old_type, new_type) and old_type != new_type):
            return type_change()
        return [_identity_change(name, value, wanted, old_type, objects)]
    if guard.kind == "NOT_NONE":
        return type_change() if value is None else []
    if old_type != new_type and guard.value_type:
        return type_change()
    if (size := expected_length(guard)) is not None:
        if length(value) == size:
            return []
        return [Cause(CauseKind.CONTAINER, name, str(size), str(length(value)), aspect="length")]
    if guard.kind in ("DICT_CONTAINS", "SET_CONTAINS", "NO_HASATTR") and (
        member := expected_member(guard)
    ):
        key, was_there = member
        if _contains(value, scope.read(key), guard.kind) == was_there:
            return []
        if guard.source.endswith(".__dict__") and not was_there:
            return [_shadowing(name, scope.read(guard.source[:-9]), scope.read(key), value)]
        told = (f"having {short_value(key)}", f"not having {short_value(key)}")
        before, after = told if was_there else told[::-1]
        detail = "attribute" if guard.kind == "NO_HASATTR" else "member"
        return [Cause(CauseKind.CONTAINER, name, before, after, detail=detail)]
    expected = expected_value(guard)
    if _holds(check, value, expected):
        return []
    if guard.kind == "DIMENSION_DYNAMIC_MARKING_GUARD":
        return [
            Cause(
                CauseKind.SHAPE, name, "as compiled", _marks(value), aspect="marks", detail="marks"
            )
        ]
    if guard.kind in ("FLOAT_IS_NAN", "COMPLEX_IS_NAN"):
        expected = "nan"
    if expected is not None:
        kind = CauseKind.CONTAINER if type(value) in (set, frozenset) else CauseKind.VALUE
        return [Cause(kind, name, *_contrast(guard.source, expected, value))]
    if guard.kind in ("DICT_VERSION", "MAPPING_KEYS_MATCH") and isinstance(value, Mapping):
        return [Cause(CauseKind.CONTAINER, name, "its earlier contents", describe(list(value)))]
    return [Cause(CauseKind.OTHER, name, "true", "false")]


def _shadowing(name: str, owner: object, key: str, own: Mapping[str, object]) -> Cause:
    """An object now has its own attribute, where the graph read its class's, or found none."""
    inherited = inspect.getattr_static(type(owner), key, _ABSENT)
    before, after = "unset" if inherited is _ABSENT else describe(inherited), describe(own[key])
    if before == after:
        before, after = f"{before} on the class", f"{after} on the object"
    kind = CauseKind.IDENTITY if callable(own[key]) else CauseKind.VALUE
    return Cause(kind, f"{name}.{key}", before, after)


def _short_type(qualified: str) -> str:
    name = qualified.rpartition(".")[2]
    return "None" if name == "NoneType" else name


def _holds(check: Check, value: object, expected: str | None) -> bool:
    if check.test is not None:
        with torch._C.DisableTorchFunction():
            return bool(check.test(value))
    try:
        return bool(ast.literal_eval(expected or "") == value)
    except (ValueError, SyntaxError) as error:
        raise Unreadable(check.guard.code) from error


def _contrast(source: str, expected: str, value: object) -> tuple[str, str]:
    whole = repr(value) if type(value) in (str, bytes) else describe(value)
    before, after = contrast(source, expected, whole)
    return (before, after) if before != after else (before, "a different value")


def _contains(container: Any, key: object, kind: str) -> bool:
    if kind == "NO_HASATTR":
        try:
            attribute(container, str(key))
        except (Missing, AttributeError):
            return False
        return True
    for base in (dict, set, frozenset):
        if issubclass(type(container), base):
            return base.__contains__(container, key)
    raise Unreadable(kind)


def _marks(tensor: object) -> str:
    marks = {
        found[1].replace("_", " "): sorted(dims)
        for key, dims in vars(tensor).items()
        if (found := re.fullmatch(r"_dynamo_(\w+)_indices", key)) and dims
    }
    return ", ".join(f"{kind} {dims}" for kind, dims in marks.items()) or "unmarked"


def _identity_change(
    name: str, value: object, old_id: int, old_type: str, objects: Mapping[int, str]
) -> Cause:
    kind = type(value)
    before, after = objects.get(old_id), describe(value)
    if issubclass(kind, enum.Enum | bool | torch.dtype):
        peers = [*kind] if issubclass(kind, enum.Enum) else [*_SINGLETONS]
        before = next((describe(peer) for peer in peers if id(peer) == old_id), before)
        return Cause(CauseKind.VALUE, name, before or f"another {old_type}", after)
    if issubclass(kind, _CALLABLES):
        if after == "<lambda>" and before in (after, None):
            return Cause(CauseKind.IDENTITY, name, "one function", "another lambda")
        if before == after or (before is None and name.rpartition(".")[2] == after):
            old = f"an earlier definition of {after}"
            return Cause(CauseKind.IDENTITY, name, old, "a new one", detail="redefined")
        return Cause(CauseKind.IDENTITY, name, before or "another function", after)
    if before and before != after and not after.startswith("<"):
        return Cause(CauseKind.IDENTITY, name, before, after)
    article = "another" if old_type == kind.__name__ else "a"
    return Cause(CauseKind.IDENTITY, name, f"one {old_type}", f"{article} {kind.__name__}")
