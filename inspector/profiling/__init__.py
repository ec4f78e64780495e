"""Timing the kernels of real calls, and following their memory."""
