"""`trace` and `jit`: tracing with `make_fx`, and the specialization cache."""
