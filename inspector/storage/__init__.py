"""Saved recordings and `TORCH_TRACE` logs. Nothing here imports a compiler or runs its input."""
