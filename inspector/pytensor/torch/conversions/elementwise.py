"""Scalar Ops, alone or over tensors, in PyTensor's dtypes and not in torch's."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from pytensor.graph.basic import Constant

from inspector.compat.pytensor import check_broadcast
from inspector.compat.torch.private import check_size
from inspector.pytensor.graphs import Apply
from inspector.pytensor.torch.conversions import special
from inspector.pytensor.torch.conversions.base import (
    Functor,
    Linking,
    NoConversion,
    converts,
    dtype_of,
    equal_sizes,
    is_pytensors,
    results,
)
from inspector.pytensor.torch.conversions.operators import required

#: A loop of more steps than this runs outside the graph.
MOST_UNROLLED = 64


def _by_integer(divide: Functor) -> Functor:
    """NumPy gives 0 for an integer divided by 0, where generated C++ would end the process."""

    def safely(x: Any, y: Any) -> Any:
        if y.is_floating_point():
            return divide(x, y)
        return torch.where(y == 0, 0, divide(x, torch.where(y == 0, 1, y)))

    return safely


def _power(x: Any, y: Any) -> Any:
    if not (y.is_floating_point() or y.is_complex()):
        message = "Integers to negative integer powers are not allowed."
        y = required(y, (y >= 0).all(), ValueError, message)
    return torch.pow(x, y)


def _angle(x: Any) -> Any:
    return x.angle() if x.is_complex() else torch.atan2(torch.zeros_like(x).double(), x.double())


def _chained(function: Functor) -> Functor:
    return lambda *given: reduce(function, given) if len(given) > 1 else given[0].clone()


_SAME_NAME = ("Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh", "Exp", "Exp2", "Expm1", "Log", "Log2")
_SAME_NAME += ("Log10", "Log1p", "Sqrt", "Neg", "Sub", "Ceil", "Floor", "Trunc")  # type: ignore[assignment]
_INVERSES = ("ArcCos", "ArcCosh", "ArcSin", "ArcSinh", "ArcTan", "ArcTan2", "ArcTanh")
#: These work in the dtype of their result.
FUNCTIONS: dict[str, Functor] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME + _INVERSES},
    **special.FUNCTIONS,
    **dict.fromkeys(("Cast", "Identity"), torch.clone),
    **dict.fromkeys(("Maximum", "ScalarMaximum"), _chained(torch.maximum)),
    **dict.fromkeys(("Minimum", "ScalarMinimum"), _chained(torch.minimum)),
    "Add": _chained(torch.add),
    "Mul": _chained(torch.mul),
    "AND": _chained(torch.bitwise_and),
    "OR": _chained(torch.bitwise_or),
    "XOR": _chained(torch.bitwise_xor),
    "Invert": torch.bitwise_not,
    "Pow": _power,
    "TrueDiv": torch.div,
    "IntDiv": _by_integer(torch.floor_divide),
    "Mod": _by_integer(torch.remainder),
    "Reciprocal": torch.reciprocal,
    "Sqr": lambda x: x * x,
    "Sign": lambda x: torch.where(x.isnan(), x, x.sgn()),
    "RoundHalfToEven": torch.round,
    "RoundHalfAwayFromZero": lambda x: torch.copysign((x.abs() + 0.5).floor(), x),
    "Clip": lambda x, low, high: torch.where(x < low, low, torch.where(x > high, high, x)),
    "Second": lambda x, y: torch.broadcast_tensors(x, y)[1].clone(),
    "Switch": torch.where,
    "Deg2Rad": lambda x: x * (math.pi / 180),
    "Rad2Deg": lambda x: x * (180 / math.pi),
    "Conj": torch.conj_physical,
}
#: These work in the dtype that NumPy would give their operands together.
ON_OPERANDS: dict[str, Functor] = {
    **{name: getattr(torch, name.lower()) for name in ("EQ", "LT", "LE", "GT", "GE")},
    **{name: getattr(torch, name.lower()) for name in ("IsNan", "IsInf", "Complex")},
    "Angle": _angle,
    "NEQ": torch.ne,
    "Abs": lambda x: x.clone() if x.dtype == torch.bool else x.abs(),
    "Real": lambda x: x.real.clone(),
    "Imag": lambda x: x.imag.clone() if x.is_complex() else torch.zeros_like(x),
}
_ORDERING = {"LT", "LE", "GT", "GE", "Abs", "Sign", "Clip", "IntDiv", "Mod"}
_ORDERING |= {"Maximum", "ScalarMaximum", "Minimum", "ScalarMinimum"}


def working_dtype(name: str) -> Any:
    """Torch can hold the wide unsigned types, but has almost no arithmetic for them."""
    return torch.int64 if name in ("uint16", "uint32", "uint64") else getattr(torch, name)


def for_ordering(x: Any, dtype: Any) -> Any:
    """In a working dtype, where the upper half of uint64 would count as negative."""
    cast = x.to(dtype)
    if (x.dtype, dtype) != (torch.uint64, torch.int64):
        return cast
    return required(cast, (cast >= 0).all(), OverflowError, "torch orders uint64 only below 2**63")


@converts("ScalarOp")
def scalar(op: Any, node: Apply, linking: Linking) -> Functor:
    name, result = type(op).__name__, dtype_of(node.outputs[0])
    if name == "Composite":
        return _broadcasting(linking.inner(op.fgraph, rewrite=False))
    if name in ("ScalarLoop", "Grad2F1Loop"):
        return _broadcasting(_loop(op, node, linking))
    if not is_pytensors(type(op)) or name not in FUNCTIONS | ON_OPERANDS:
        raise NoConversion
    together = np.result_type(*(each.type.dtype for each in node.inputs))
    # A running total is wider than it declares, and must not wrap before it is compared.
    compared = "int64" if together.kind in "biu" and len(node.inputs) == 2 else together.name
    dtype = working_dtype(compared if name in ON_OPERANDS else node.outputs[0].type.dtype)
    dtypes = [torch.bool if name == "Switch" else dtype] + [dtype] * (len(node.inputs) - 1)
    function = (FUNCTIONS | ON_OPERANDS)[name]
    cast: Functor = for_ordering if name in _ORDERING else lambda x, dtype: x.to(dtype)

    def compute(*operands: Any) -> Any:
        return function(*[cast(each, dtypes[n]) for n, each in enumerate(operands)]).to(result)

    return compute


@converts("Elemwise")
def elemwise(op: Any, node: Apply, linking: Linking) -> Functor:
    compute, explain = scalar(op.scalar_op, node, linking), check_broadcast.get()
    pairs = equal_sizes(node, node.outputs[0].type.ndim)

    def over_tensors(*operands: Any) -> Any:
        if not torch.compiler.is_compiling():
            explain(node, operands)
        else:
            for axis, one, other in pairs:
                check_size(operands[one].shape[axis] == operands[other].shape[axis])
        return compute(*operands)

    return over_tensors


def _broadcasting(function: Functor) -> Functor:
    """A result of an inner graph need not depend on every operand."""

    def whole(*operands: Any) -> Any:
        shape = torch.broadcast_shapes(*[each.shape for each in operands])
        return results([each.expand(shape).clone() for each in function(*operands)])

    return whole


def _loop(op: Any, node: Apply, linking: Linking) -> Functor:
    update, count = linking.inner(op.fgraph, rewrite=False), len(node.outputs) - op.is_while
    steps = node.inputs[0].data if isinstance(node.inputs[0], Constant) else None
    fixed = int(steps.item()) if steps is not None and steps.size == 1 else -1

    def unrolled(_: Any, *operands: Any) -> Any:
        state = operands[:count]
        for _ in range(fixed):
            state = update(*state, *operands[count:])
        return state

    def until_all_end(steps: Any, *operands: Any) -> Any:
        state, done = list(operands[:count]), torch.zeros_like(steps, dtype=torch.bool)
        for step in range(int(steps.max()) if steps.numel() else 0):
            if not (runs := (steps > step) & ~done).any():
                break
            new = update(*state, *operands[count:])
            state = [torch.where(runs, a, b) for a, b in zip(new, state, strict=False)]
            done = done | (runs & new[-1].bool()) if op.is_while else done
        return [*state, done] if op.is_while else state

    is_short = 0 <= fixed <= MOST_UNROLLED and not op.is_while
    return unrolled if is_short else torch.compiler.disable(until_all_end)
