"""What a conversion is, and which one an Op gets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from pytensor.link.pytorch.dispatch import pytorch_funcify

from inspector.pytensor.failures import NoConversion as NoConversion
from inspector.pytensor.graphs import Apply, Variable

Functor = Callable[..., Any]
#: Some of a node's operands.
Positions = slice | Callable[[Apply], Iterable[int]]
ALL, REST = slice(None), slice(1, None)


def _none(node: Apply) -> Iterable[int]:
    return ()


class Linking(Protocol):
    """What a conversion may ask of the function that is being generated."""

    device: Any
    #: False if random variables are left to their own `perform`.
    draws: bool

    def is_number(self, variable: Variable) -> bool:
        """Whether it comes as a Python number or a tuple of them, where that is accepted."""

    def inner(self, fgraph: Any, numbers: Sequence[bool] = (), rewrite: bool = True) -> Functor:
        """It gives a tuple. `numbers` says which inputs come as Python numbers."""


@dataclass(frozen=True)
class Conversion:
    make: Callable[[Any, Apply, Linking], Functor]
    #: The operands that it reads as Python numbers, and the others that it can take as such.
    reads: Positions = _none
    accepts: Positions = _none
    #: True if its functor takes leading batch dimensions as it is.
    is_batched: bool = False


#: By the name of the class, since its module differs between versions of PyTensor.
CONVERSIONS: dict[str, Conversion] = {}


def converts(*names: str, **options: Any) -> Callable[[Any], Any]:
    def register(make: Any) -> Any:
        CONVERSIONS.update(dict.fromkeys(names, Conversion(make, **options)))
        return make

    return register


def is_pytensors(thing: Any) -> bool:
    return bool(thing.__module__.startswith("pytensor."))


def has_users_conversion(op: Any) -> bool:
    return not is_pytensors(pytorch_funcify.dispatch(type(op)))


def conversion_of(op: Any) -> Conversion | None:
    """None leaves the Op to `pytorch_funcify`, where a user's own conversion comes first."""
    if has_users_conversion(getattr(op, "scalar_op", op)) or has_users_conversion(op):
        return None
    for kind in type(op).__mro__:
        if is_pytensors(kind) and kind.__name__ in CONVERSIONS:
            return CONVERSIONS[kind.__name__]
        # A subclass that computes something else needs a conversion of its own.
        if "perform" in vars(kind) and not is_pytensors(kind):
            break
    return None


def positions(given: Positions, node: Apply) -> set[int]:
    return set(given(node) if callable(given) else range(len(node.inputs))[given])


def dtype_of(variable: Variable) -> Any:
    return getattr(torch, variable.type.dtype)


def number(value: Any) -> Any:
    """A size that depends on data is read from its tensor, which breaks the graph."""
    return value.tolist() if isinstance(value, torch.Tensor) else value


def results(values: Sequence[Any]) -> Any:
    """As generated code takes them: one alone, and several in a tuple."""
    return values[0] if len(values) == 1 else tuple(values)


def flattened(x: Any, axes: Sequence[int]) -> Any:
    """With these axes made one, which is the last."""
    ends = list(range(x.ndim - len(axes), x.ndim))
    return x.movedim(list(axes), ends).flatten(ends[0]) if axes else x.unsqueeze(-1)


def axes_of(op: Any, node: Apply) -> tuple[int, ...]:
    rank = node.inputs[0].type.ndim
    given = range(rank) if op.axis is None else [op.axis] if isinstance(op.axis, int) else op.axis
    return tuple(axis % rank for axis in given)


def equal_sizes(node: Apply, rank: int) -> list[tuple[int, int, int]]:
    """Each axis with two operands that must agree on it: only a declared 1 is broadcast."""
    pairs = []
    for axis in range(rank):
        full = [n for n, each in enumerate(node.inputs) if not each.type.broadcastable[axis]]
        pairs += [(axis, full[0], other) for other in full[1:]]
    return pairs
