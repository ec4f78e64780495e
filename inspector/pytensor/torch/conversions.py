"""Our conversions of Ops to torch, where PyTensor's own give a wrong result."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pytensor.link.pytorch.dispatch import pytorch_funcify
from pytensor.scalar.basic import EQ
from pytensor.tensor.elemwise import Elemwise

from inspector.compat.pytensor import check_broadcast
from inspector.pytensor.graphs import Apply


def convert(op: Any, node: Apply, **kwargs: Any) -> Any:
    """The function that computes a node. Nothing is registered, so stock modes stay as they are."""
    if isinstance(op.scalar_op if isinstance(op, Elemwise) else op, EQ):
        return _equal(node)
    return pytorch_funcify(op, node=node, **kwargs)


def _equal(node: Apply) -> Callable[..., Any]:
    """PyTensor takes NumPy's name for it, and `torch.equal` gives one bool for whole tensors."""
    # Torch would compare an int64 with a float32 in float32, where NumPy takes float64.
    dtype = getattr(torch, np.result_type(*(each.type.dtype for each in node.inputs)).name)
    check = check_broadcast.get() if isinstance(node.op, Elemwise) else None

    def equal(left: Any, right: Any) -> Any:
        if check is not None:
            check(node, (left, right))
        return torch.as_tensor(left, dtype=dtype) == torch.as_tensor(right, dtype=dtype)

    return equal
