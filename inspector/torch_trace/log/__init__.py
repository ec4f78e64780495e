"""Reading a `TORCH_TRACE` log."""
