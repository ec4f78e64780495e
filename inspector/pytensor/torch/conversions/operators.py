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


@torch.library.custom_op("inspector::require", mutates_args=())  # type: ignore[untyped-decorator]
def _require(holds: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if not holds:
        raise RuntimeError("a condition on the data does not hold")
    return value.clone(memory_format=torch.contiguous_format)


_require.register_fake(lambda holds, value: value.new_empty(value.shape))
# Under `Blockwise`, it must hold for the whole batch.
_require.register_vmap(lambda _, axes, holds, value: (_require(holds.all(), value), axes[1]))


def required(value: Any, holds: Any, error: type[Exception], message: str) -> Any:
    """`value`, if `holds`. After a compiled call fails, an eager one finds the node and its error.

    Torch's own assertion in a graph would leave a GPU unusable.
    """
    if torch.compiler.is_compiling():
        return _require(holds, value)
    # Under `vmap`, Python can read only the whole batch.
    if not (holds.is_meta or torch.func.debug_unwrap(holds).all()):
        raise error(message)
    return value
