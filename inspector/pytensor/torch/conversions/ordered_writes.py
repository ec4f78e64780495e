"""Writes to places that may repeat. NumPy keeps the last; torch's threads race, on the CPU too."""

from typing import Any

import torch

from inspector.pytensor.torch.conversions import bounds


@torch.library.custom_op("inspector::put_in_order", mutates_args=())  # type: ignore[untyped-decorator]
def put_in_order(flat: torch.Tensor, places: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A copy of a vector, with the values at the places, none of which is negative."""
    if not bounds.is_accelerator(flat.device):
        written = flat.numpy(force=True).copy()
        written[places.numpy()] = values.numpy(force=True)
        return torch.from_numpy(written)
    # The race is harmless once all the writes to one place carry the last value.
    turns = torch.arange(len(places), device=places.device)
    last = turns.new_zeros(len(flat)).scatter_reduce_(0, places, turns, "amax")
    return flat.index_put((places,), values[last[places]]).contiguous()


def _over_batch(info: Any, axes: Any, *operands: Any) -> tuple[Any, int]:
    """Lays the vectors of a `Blockwise` end to end."""
    flat, places, values = (
        each.expand(info.batch_size, -1) if axis is None else each.movedim(axis, 0)
        for each, axis in zip(operands, axes, strict=True)
    )
    starts = torch.arange(info.batch_size, device=flat.device)[:, None] * flat.shape[1]
    written = put_in_order(flat.flatten(), (places + starts).flatten(), values.flatten())
    return written.view(flat.shape), 0


put_in_order.register_fake(lambda flat, places, values: flat.new_empty(flat.shape))
put_in_order.register_vmap(_over_batch)
