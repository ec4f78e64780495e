"""What is particular to PyTensor's JAX linker."""
