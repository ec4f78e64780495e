"""Keeping torch from logging an error of fake tensors that it also raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from inspector.observe.patches import Patches


@contextmanager
def errors_unlogged() -> Iterator[None]:
    with Patches() as patches:
        patches.filter_logs(["torch._subclasses.fake_tensor"], lambda record: not record.exc_info)
        yield
