"""Observing torch.compile."""
