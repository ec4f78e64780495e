"""Torch's trace events, live or from a log, assembled into records. Nothing here imports torch."""
