"""Judging a live cache entry's guards against the values of a call."""
