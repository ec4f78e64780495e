"""Rewrites of source. Each may be wrong for a program: only running it can tell."""
