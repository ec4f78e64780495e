"""Functions on PyTensor's own backends: Numba, C and Python."""
