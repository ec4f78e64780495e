"""Whether one guard on one value still holds, and if not, what changed."""

import ast
import enum
import inspect
import re
import types
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from inspector.causes.tensors import TensorFacts, device_name
from inspector.causes.values import Facts, compare, described, membership
from inspector.compat.torch import private
from inspector.compat.torch.entries import Check
from inspector.dynamo.captured import Captured
from inspector.dynamo.guards import forms
from inspector.dynamo.guards.evaluate import Missing, Scope, Unreadable, attribute, length
from inspector.model import Cause, CauseKind, Part, Path, Role
from inspector.model.paths import Attribute
from inspector.model.values import from_repr
from inspector.observe.values import describe, dtype_name
from inspector.torch_trace.parsers import guards
from inspector.torch_trace.parsers.guard_forms import form_of
from inspector.torch_trace.parsers.names import FROM_NUMPY

_CALLABLES = (types.CodeType, types.FunctionType, type)
_ABSENT = object()
_SINGLETONS = (True, False, None)


def _tensor_facts(tensor: Any) -> TensorFacts:
    with private.no_torch_function():
        active = (private.dispatch_keys(tensor) | private.included_keys()) - private.excluded_keys()
        keys, base = frozenset(re.findall(r"\w+", str(active))[1:]), torch.Tensor
        strides = base.stride(tensor) if base.layout.__get__(tensor) == torch.strided else ()
        return TensorFacts(
            tuple(size if type(size) is int else None for size in base.size(tensor)),
            tuple(stride if type(stride) is int else None for stride in strides),
            dtype_name(base.dtype.__get__(tensor)),
            device_name(keys, base.device.__get__(tensor).index),
            base.requires_grad.__get__(tensor),
            type(tensor).__name__,
            keys,
        )


def explain(check: Check, path: Path, scope: Scope, known: Captured) -> list[Cause]:
    """Empty if the guard holds."""
    guard = check.guard
    value = scope.read(guard.source)
    old_type, new_type = _short_type(guard.value_type), _short_type(type(value).__name__)
    if tensor := guards.parse_tensor(guard.code):
        if issubclass(type(value), torch.Tensor):
            return compare(path, Facts(tensor), Facts(_tensor_facts(value)))
        is_array = guard.source.startswith(FROM_NUMPY)
        return _type_change(path, "ndarray" if is_array else tensor.type, value)
    if identity := re.match(r"___check_(type|obj)_id\(.*, (\d+)\)", guard.code):
        wanted = int(identity[2])
        if wanted == id(type(value) if identity[1] == "type" else value):
            return []
        if identity[1] == "type" or ("None" in (old_type, new_type) and old_type != new_type):
            return _type_change(path, old_type, value)
        return [_identity_change(path, value, wanted, old_type, known.objects)]
    if guard.kind == "NOT_NONE":
        return _type_change(path, old_type, value) if value is None else []
    if old_type != new_type and guard.value_type:
        return _type_change(path, old_type, value)
    if form := form_of(guard.code):
        holds = _holds(check, value, None)
        return [] if holds else forms.explain(form, guard, path, scope, known.states)
    if (size := guards.expected_length(guard)) is not None:
        return compare(path, Facts(length=size), Facts(length=length(value)))
    is_membership = guard.kind in ("DICT_CONTAINS", "SET_CONTAINS", "NO_HASATTR")
    if is_membership and (member := guards.expected_member(guard)):
        key, was_there = member
        is_there = _contains(value, scope.read(key), guard.kind)
        if guard.kind == "SET_CONTAINS" and check.test is not None:
            # Torch 2.11 prints the guard for an absent member like that for a present one.
            was_there = is_there == _holds(check, value, None)
        if is_there == was_there:
            return []
        if guard.source.endswith(".__dict__") and not was_there:
            return [_shadowing(path, scope.read(guard.source[:-9]), scope.read(key), value)]
        part = Part.ATTRIBUTE if guard.kind == "NO_HASATTR" else Part.MEMBER
        return [membership(path, key, was_there, part)]
    expected = guards.expected_value(guard)
    if _holds(check, value, expected):
        return []
    if guard.kind == "DIMENSION_DYNAMIC_MARKING_GUARD":
        return [described(CauseKind.SHAPE, path, "as compiled", _marks(value), part=Part.MARKS)]
    if guard.kind in ("FLOAT_IS_NAN", "COMPLEX_IS_NAN"):
        expected = "nan"
    if expected is not None:
        now = repr(value) if type(value) in (str, bytes) else describe(value)
        now = now if now != expected else "a different value"
        kind = CauseKind.CONTAINER if type(value) in (set, frozenset) else CauseKind.VALUE
        return [
            replace(c, kind=kind) for c in compare(path, Facts(value=expected), Facts(value=now))
        ]
    return [Cause.other(str(path))]


def _type_change(path: Path, old_type: str, value: object) -> list[Cause]:
    new_type = _short_type(type(value).__name__)
    if old_type == new_type and type(value).__module__ == "torch.nn.utils.parametrize":
        told = f"one {old_type} class", "another"
        return [described(CauseKind.TYPE, path, *told, part=Part.OWN_CLASS)]
    if old_type == new_type:
        told = f"an earlier definition of {old_type}", "a new one"
        return [described(CauseKind.TYPE, path, *told, part=Part.DEFINITION)]
    path = replace(path, role=Role.MODULE) if issubclass(type(value), torch.nn.Module) else path
    return compare(path, Facts(type=old_type or "another type"), Facts(type=new_type))


def _shadowing(path: Path, owner: object, key: str, own: Mapping[str, object]) -> Cause:
    """An object now has its own attribute, where the graph read its class's, or found none."""
    inherited = inspect.getattr_static(type(owner), key, _ABSENT)
    before, after = "unset" if inherited is _ABSENT else describe(inherited), describe(own[key])
    if before == after:
        before, after = f"{before} on the class", f"{after} on the object"
    kind = CauseKind.IDENTITY if callable(own[key]) else CauseKind.VALUE
    path = replace(path, steps=(*path.steps, Attribute(key)))
    return Cause.of(kind, path, from_repr(before), from_repr(after))


def _short_type(qualified: str) -> str:
    name = qualified.rpartition(".")[2]
    return "None" if name == "NoneType" else name


def _holds(check: Check, value: object, expected: str | None) -> bool:
    if check.test is not None:
        with private.no_torch_function():
            return bool(check.test(value))
    try:
        return bool(ast.literal_eval(expected or "") == value)
    except (ValueError, SyntaxError) as error:
        raise Unreadable(check.guard.code) from error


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
    path: Path, value: object, old_id: int, old_type: str, objects: Mapping[int, str]
) -> Cause:
    kind, changed = type(value), partial(described, CauseKind.IDENTITY, path)
    before, after = objects.get(old_id), describe(value)
    if issubclass(kind, enum.Enum | bool | torch.dtype):
        peers = [*kind] if issubclass(kind, enum.Enum) else [*_SINGLETONS]
        before = next((describe(peer) for peer in peers if id(peer) == old_id), before)
        return Cause.of(
            CauseKind.VALUE, path, from_repr(before or f"another {old_type}"), from_repr(after)
        )
    if issubclass(kind, _CALLABLES):
        if after == "<lambda>" and before in (after, None):
            return changed("one function", "another lambda")
        if before == after or (before is None and path.leaf == after):
            return changed(f"an earlier definition of {after}", "a new one", part=Part.DEFINITION)
        return changed(before or "another function", after)
    if before and before != after and not after.startswith("<"):
        return changed(before, after)
    article = "another" if old_type == kind.__name__ else "a"
    return changed(f"one {old_type}", f"{article} {kind.__name__}")
