"""Steps that must read data, as operators, so that they do not break the graph."""

from collections.abc import Callable
from typing import Any

import torch

#: Each takes a number and some tensors, and gives a new tensor like the last of them.
EAGER_STEPS: dict[str, Callable[..., Any]] = {}


@torch.library.custom_op("inspector::eager_step", mutates_args=())  # type: ignore[untyped-decorator]
def eager_step(name: str, option: int, operands: list[torch.Tensor]) -> torch.Tensor:
    return EAGER_STEPS[name](option, *operands).contiguous()


eager_step.register_fake(lambda name, option, operands: operands[-1].new_empty(operands[-1].shape))


def _require(_: int, holds: Any, value: Any) -> Any:
    if not holds:
        raise RuntimeError("a condition on the data does not hold")
    return value.clone()


EAGER_STEPS["require"] = _require


def required(value: Any, holds: Any, error: type[Exception], message: str) -> Any:
    """`value`, if `holds`. After a compiled call fails, an eager one finds the node and its error.

    Torch's own assertion in a graph would leave a GPU unusable.
    """
    if torch.compiler.is_compiling():
        return eager_step("require", 0, [holds, value])
    if not (holds.is_meta or holds):
        raise error(message)
    return value
