"""Evaluating the expressions in guards without running any of the user's code."""

import ast
import inspect
import math
import operator
import types
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

from inspector.compat.torch import private


class Unreadable(Exception):
    """The value is behind the user's code, or the expression is not understood."""


class Missing(Unreadable):
    """An attribute, a key or an index that the guard reads is no longer there."""


_OPERATORS: dict[type[ast.AST], Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_BUILTINS = {each.__name__: each for each in (type, dict, list, tuple, set, object, int, float)}
_BUILTINS |= {each.__name__: each for each in (abs, min, max, round, getattr)}  # type: ignore[misc]
_C_DESCRIPTORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.FunctionType,
    staticmethod,
    classmethod,
)
_NUMBERS = (int, float, bool, type(None))
_ABSENT = object()


@lru_cache(maxsize=20_000)
def _parse(expression: str) -> ast.expr:
    try:
        return ast.parse(expression, mode="eval").body
    except SyntaxError as error:
        raise Unreadable(expression) from error


class Scope:
    """A frame's locals and globals, as guards name them: `L` and `G`."""

    def __init__(
        self,
        local_values: Mapping[str, Any],
        global_values: Mapping[str, Any],
        helpers: Mapping[str, Any] | None = None,
    ) -> None:
        self.locals = local_values
        self.globals = global_values
        self._names = {**_BUILTINS, "math": math, **(helpers or {})}
        self._names |= {"L": dict(local_values), "G": global_values}
        self._values: dict[str, Any] = {}
        #: Most sources begin alike. The owner is kept, so that its id stays its own.
        self._attributes: dict[tuple[int, str], tuple[object, object]] = {}

    def read(self, expression: str) -> Any:
        if expression not in self._values:
            try:
                with private.no_torch_function():
                    self._values[expression] = self._evaluate(_parse(expression))
            except Unreadable:
                raise
            except (LookupError, AttributeError) as error:
                raise Missing(expression) from error
            except Exception as error:
                raise Unreadable(expression) from error
        return self._values[expression]

    def get(self, expression: str, default: object = None) -> Any:
        try:
            return self.read(expression)
        except Unreadable:
            return default

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Subscript(value=container, slice=key):
                return _item(self._evaluate(container), self._evaluate(key))
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(self._evaluate(owner), name)
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name) if name in self._names:
                return self._names[name]
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return tuple(map(self._evaluate, items))
            case ast.Call(func=callee, args=args, keywords=[]):
                return self._call(callee, [self._evaluate(each) for each in args])
            case ast.BoolOp(op=op, values=values):
                return (all if isinstance(op, ast.And) else any)(map(self._number, values))
            case ast.IfExp(test=test, body=body, orelse=other):
                return self._evaluate(body if self._number(test) else other)
            case ast.UnaryOp(op=unary, operand=operand) if type(unary) in _OPERATORS:
                return _OPERATORS[type(unary)](self._number(operand))
            case ast.BinOp(left=left, op=binary, right=right) if type(binary) in _OPERATORS:
                return _OPERATORS[type(binary)](self._number(left), self._number(right))
            case ast.Compare(left=left, ops=[ast.Is()], comparators=[right]):
                return self._evaluate(left) is self._evaluate(right)
            case ast.Compare(left=left, ops=ops, comparators=rest):
                if all(type(each) in _OPERATORS for each in ops):
                    numbers = [self._number(each) for each in (left, *rest)]
                    pairs = zip(ops, numbers, numbers[1:], strict=False)
                    return all(_OPERATORS[type(each)](a, b) for each, a, b in pairs)
        raise Unreadable(ast.unparse(node))

    def _attribute(self, owner: object, name: str) -> Any:
        if (key := (id(owner), name)) not in self._attributes:
            self._attributes[key] = owner, attribute(owner, name)
        return self._attributes[key][1]

    def _number(self, node: ast.expr) -> Any:
        value = self._evaluate(node)
        if type(value) not in _NUMBERS:
            raise Unreadable(ast.unparse(node))
        return value

    def _call(self, callee: ast.expr, args: list[Any]) -> Any:
        function = self._evaluate(callee)
        if function is getattr or function is object.__getattribute__:
            return attribute(*args)
        if function in (list, dict, tuple, set) and type(args[0]).__module__ != "builtins":
            raise Unreadable(ast.unparse(callee))
        # A bare name is one of torch's own helpers.
        is_python = isinstance(function, types.FunctionType | types.MethodType)
        if is_python and not isinstance(callee, ast.Name) and not _is_library(function.__module__):
            raise Unreadable(ast.unparse(callee))
        return function(*args)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("torch", "collections", "_collections", "builtins")


def attribute(owner: object, name: str) -> Any:
    """`getattr`, refusing where it would run a property or a `__getattr__` of the user's."""
    kind = type(owner)
    has_namespace = issubclass(kind, type | types.ModuleType)
    if kind.__module__ == "builtins" and (name.startswith("__") or not has_namespace):
        return getattr(owner, name)
    if name in ("__dict__", "__class__", "__mro__"):
        base: Any = type if issubclass(kind, type) else object
        return base.__getattribute__(owner, name)
    found = inspect.getattr_static(owner, name, _ABSENT)
    if found is _ABSENT:
        return _dynamic_attribute(owner, name)
    if inspect.getattr_static(kind, name, _ABSENT) is not found:
        unwraps = issubclass(kind, type) and isinstance(found, staticmethod | classmethod)
        return found.__get__(None, owner) if unwraps else found
    if not hasattr(type(found), "__get__"):
        return found
    if isinstance(found, property):
        safe = _is_library(getattr(found.fget, "__module__", None))
    else:
        safe = isinstance(found, _C_DESCRIPTORS) or _is_library(type(found).__module__)
    if not safe:
        raise Unreadable(name)
    return found.__get__(owner, kind)


def _dynamic_attribute(owner: object, name: str) -> Any:
    if issubclass(type(owner), torch.nn.Module):
        for registry in private.registries(owner):
            if name in registry:
                return registry[name]
    fallback = inspect.getattr_static(type(owner), "__getattr__", None)
    if isinstance(owner, types.ModuleType):
        if _is_library(owner.__name__):
            return getattr(owner, name)
        fallback = fallback or vars(owner).get("__getattr__")
    if fallback is None:
        raise Missing(name)
    if not _is_library(getattr(fallback, "__module__", None)):
        raise Unreadable(name)
    return getattr(owner, name)


def _item(container: Any, key: object) -> Any:
    kind = type(container)
    if issubclass(kind, dict):
        if not dict.__contains__(container, key):
            raise Missing("key")
        return dict.__getitem__(container, key)
    for base in (list, tuple):
        if issubclass(kind, base):
            return base.__getitem__(container, key)  # type: ignore[call-overload]
    if not _is_library(getattr(kind.__getitem__, "__module__", kind.__module__)):
        raise Unreadable("item")
    return container[key]


def length(container: Any) -> int:
    for base in (dict, list, tuple, set, frozenset):
        if issubclass(type(container), base):
            return base.__len__(container)
    if not _is_library(type(container).__module__) or not hasattr(type(container), "__len__"):
        raise Unreadable("length")
    return len(container)
