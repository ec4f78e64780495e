"""What an edit changes in a running program, besides the code of its functions.

A replay cannot run the edited statements around a call, so each edit says what they come to.
"""

from dataclasses import dataclass
from typing import Any

import torch

from inspector.rerun import reachable
from inspector.rerun.capture import Position


@dataclass(frozen=True)
class Statement:
    """A new statement at the top level of a file: an import, a function or a setting."""

    file: str
    code: str
    #: True for a setting that holds for all compiled code.
    is_flag: bool = False


@dataclass(frozen=True)
class Dynamic:
    """`dynamic=True` for some uses of `torch.compile`, by the `id` of their backends."""

    backends: frozenset[int]


@dataclass(frozen=True)
class Conversion:
    """A statement that runs on an argument, `_0`, before the call at one position."""

    position: Position
    name: str
    code: str


@dataclass(frozen=True)
class InTensor:
    """A number that is now kept in a tensor: an attribute of a class, or a global of a file."""

    file: str
    #: The name of the class. Empty for a global.
    owner: str
    key: str
    #: Such as `float64`. Empty for the type that torch gives the number.
    dtype: str
    is_buffer: bool = False

    def is_owner(self, value: object) -> bool:
        kinds = type(value).__mro__
        return any(kind.__name__ == self.owner and reachable.is_own(kind) for kind in kinds)


@dataclass(frozen=True)
class TensorRate:
    """The optimizer's learning rate is now a tensor."""

    dtype: str


Change = Statement | Dynamic | Conversion | InTensor | TensorRate


def in_tensor(number: Any, dtype: str) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=getattr(torch, dtype, None))


def dtype_argument(dtype: str) -> str:
    return f", dtype=torch.{dtype}" if dtype else ""
