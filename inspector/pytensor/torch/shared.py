"""Keeping shared variables on a device from one call to the next."""

from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_128_intdigest


class DeviceCopy:
    """The tensor for one shared variable, which is sent again only when its array has changed.

    The array stays the variable's value, since other functions and `get_value` read it. They may
    also write into it unannounced, so only its content can tell whether it changed.
    """

    def __init__(self, send: Callable[[Any], Any]) -> None:
        self._send = send
        self._held: tuple[object, Any] = None, None

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return self._send(value)
        if (content := _fingerprint(value)) != self._held[0]:
            self._held = content, self._send(value)
        return self._held[1]

    def updated(self, value: Any, tensor: Any) -> None:
        """Keeps the tensor that an update computed, of which `value` is the copy."""
        if isinstance(value, np.ndarray):
            self._held = _fingerprint(value), tensor


def _fingerprint(array: Any) -> object:
    return array.shape, array.dtype, xxh3_128_intdigest(array.ravel("A").data), array.strides
