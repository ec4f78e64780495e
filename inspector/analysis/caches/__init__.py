"""A table for each cache in a recording: dynamo's frames, `jit` functions and JAX's."""

from inspector.analysis.caches.tables import cache_tables

__all__ = ["cache_tables"]
