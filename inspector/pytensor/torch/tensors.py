"""NumPy values as torch tensors, and back."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch

from inspector.observe.values import dtype_name


def to_tensor(value: Any, device: Any = None) -> Any:
    """Shares the array's memory where torch can. Generators, slices and the like pass through."""
    if isinstance(value, np.ndarray):
        try:
            value = torch.from_numpy(value if value.flags.writeable else value.copy())
        except ValueError:
            # Negative strides, or a foreign byte order.
            value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    elif isinstance(value, np.generic | int | float | complex):
        value = torch.from_numpy(np.asarray(value))
    elif not isinstance(value, torch.Tensor):
        return value
    return value if device is None else value.to(device)


def to_array(value: Any) -> Any:
    """A tensor on `meta` has no values, so it gives NaNs or zeros that take no memory."""
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_meta:
        return value.numpy(force=True)
    dtype = np.dtype(dtype_name(value.dtype))
    return np.broadcast_to(np.array(np.nan if dtype.kind in "fc" else 0, dtype), tuple(value.shape))


def from_number(value: Any, dtype: Any, device: Any) -> Any:
    """A size or a tuple of them, in a way that keeps a symbolic one symbolic."""
    if not isinstance(value, tuple):
        return torch.full((), value, dtype=dtype, device=device)
    elements = [torch.full((), each, dtype=dtype, device=device) for each in value]
    return torch.stack(elements) if elements else torch.zeros(0, dtype=dtype, device=device)


def to_seed(generator: Any) -> Any:
    """It stays on the CPU, where it is read. The generator does not advance."""
    return torch.tensor(deepcopy(generator).integers(2**62))


def to_generator(seed: Any) -> Any:
    return np.random.default_rng(int(seed))
