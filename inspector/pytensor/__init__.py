"""PyTensor's linkers: observing the stock ones, and our own subclasses."""
