"""Dynamo's conditions on sizes as typed expressions. Their text is parsed, and never run."""

import ast
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise

from inspector.model import Sizes
from inspector.model.cache_table import Condition, Expression

_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.And: "and",
    ast.Or: "or",
}
# Each function, by its name in a guard: our name for it, and whether it takes one operand.
_FUNCTIONS = {
    **{name: (name[-3:], False) for name in ("max", "min", "torch.sym_max", "torch.sym_min")},
    **{f"math.{name}": (name, True) for name in ("floor", "ceil", "trunc")},
    "abs": ("abs", True),
    "int": ("trunc", True),
    "float": ("float", True),
    "torch.sym_float": ("float", True),
}
_LEAVES = ("size", "stride", "offset", "number")
_LONGEST, _DEEPEST = 4000, 40


class _NotUnderstood(Exception):
    pass


def parse(code: str, name_of: Callable[[str], str]) -> Expression | None:
    """`name_of` gives the user's name for one of dynamo's sources."""
    try:
        if len(code) <= _LONGEST:
            return _expression(ast.parse(code, mode="eval").body, name_of, _DEEPEST)
    except (_NotUnderstood, SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    return None


def _expression(node: ast.expr, name_of: Callable[[str], str], depth: int) -> Expression:
    def of(*operands: ast.expr) -> tuple[Expression, ...]:
        if not depth:
            raise _NotUnderstood
        return tuple(_expression(each, name_of, depth - 1) for each in operands)

    match node:
        case ast.Constant(int() | float() as value) if abs(value) < 1e30:
            return int(value) if isinstance(value, bool) else value
        case ast.Subscript(
            ast.Call(ast.Attribute(tensor, "size" | "stride" as kind), []), ast.Constant(int(dim))
        ):
            return kind, name_of(ast.unparse(tensor)), dim
        case ast.Call(ast.Attribute(tensor, "storage_offset"), []):
            return "offset", name_of(ast.unparse(tensor))
        case ast.Call(function, operands, []) if ast.unparse(function) in _FUNCTIONS:
            name, is_unary = _FUNCTIONS[ast.unparse(function)]
            if operands and is_unary == (len(operands) == 1):
                return name, *of(*operands)
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return _OPERATORS[type(operator)], *of(left, right)
        case ast.BoolOp(operator, operands):
            return _OPERATORS[type(operator)], *of(*operands)
        case ast.UnaryOp(ast.USub(), operand):
            return "-", 0, *of(operand)
        case ast.UnaryOp(ast.Not(), operand):
            return "not", *of(operand)
        case ast.IfExp(test, then, otherwise):
            return "if", *of(test, then, otherwise)
        case ast.Compare(left, operators, others) if all(type(o) in _OPERATORS for o in operators):
            pairs = zip(operators, pairwise(of(left, *others)), strict=True)
            links = [(_OPERATORS[type(operator)], *pair) for operator, pair in pairs]
            return links[0] if len(links) == 1 else ("and", *links)
        case ast.Subscript() | ast.Attribute() if ast.unparse(node).startswith(("L[", "G[")):
            return "number", name_of(ast.unparse(node))
    raise _NotUnderstood


def leaves(expression: Expression | None) -> Iterator[tuple[str, str]]:
    """The kind and the name of each value that an expression reads."""
    if isinstance(expression, tuple) and expression[0] in _LEAVES:
        yield expression[:2]
    elif isinstance(expression, tuple):
        for operand in expression[1:]:
            yield from leaves(operand)


def bounds(expression: Expression | None) -> tuple[Expression, float, float] | None:
    """The size or number, and its least and greatest value, if that is all that is said."""
    match expression:
        case ("<=", int(low), ("size" | "number", *_) as subject):
            return subject, low, math.inf
        case ("<=", ("size" | "number", *_) as subject, int(high)):
            return subject, -math.inf, high
        case ("and", first, second) if (a := bounds(first)) and (b := bounds(second)):
            return (a[0], max(a[1], b[1]), min(a[2], b[2])) if a[0] == b[0] else None
    return None


def fixed_strides(name: str, strides: Sizes) -> Iterator[Condition]:
    for dim, stride in enumerate(strides):
        if stride is not None:
            text = f"{name}.stride()[{dim}] == {stride}"
            yield Condition(text, ("==", ("stride", name, dim), stride), is_layout=True)


class Products:
    """Sizes and strides as products of a number and of sizes, given what is known to be equal."""

    def __init__(self, shapes: Mapping[str, Sizes], conditions: Iterable[Condition]) -> None:
        self._equal: dict[Expression, Expression] = {}
        for name, sizes in shapes.items():
            self._equal |= {("size", name, d): n for d, n in enumerate(sizes) if n is not None}
        for condition in conditions:
            match condition.expression:
                case ("==", ("size" | "stride", *_) as subject, value):
                    self._equal.setdefault(subject, value)
        self._shapes = shapes

    def is_contiguous(self, name: str) -> bool:
        """True only if the conditions prove it."""
        expected: Expression = 1
        for dim in reversed(range(len(self._shapes[name]))):
            if self._factors(("stride", name, dim)) != self._factors(expected):
                return False
            expected = "*", expected, 1 if self._shapes[name][dim] == 0 else ("size", name, dim)
        return True

    def _factors(self, expression: Expression) -> tuple[float, list[str]]:
        number, others, pending = 1.0, [], [expression]
        # The bound ends a circle of equalities, which only a damaged file has.
        for _ in range(200):
            if not pending:
                break
            factor = pending.pop()
            if not isinstance(factor, tuple):
                number *= factor
            elif factor in self._equal:
                pending.append(self._equal[factor])
            elif factor[0] == "*":
                pending += factor[1:]
            else:
                others.append(repr(factor))
        return number, sorted(others)
