"""What is particular to PyTensor's PyTorch linker."""
