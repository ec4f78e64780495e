"""PyTensor's PyTorch and JAX linkers: observing the stock ones, and our own subclasses."""
