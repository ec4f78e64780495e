"""Keeping torch from logging an error of fake tensors that it also raises."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGER = logging.getLogger("torch._subclasses.fake_tensor")


@contextmanager
def errors_unlogged() -> Iterator[None]:
    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    _LOGGER.addFilter(has_no_traceback)
    try:
        yield
    finally:
        _LOGGER.removeFilter(has_no_traceback)
