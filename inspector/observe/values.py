"""Short, safe text for the user's values and errors."""

import enum
import re
import reprlib
import types
from collections.abc import Sized

from inspector.observe.privacy import WIDTH, conceal, hidden, is_secret, redact, shorten

__all__ = ["WIDTH", "describe", "error_text", "shorten"]

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_LONGEST_SECRET = 100_000
_CONTAINERS = (list, tuple, set, frozenset, dict)
# Immutable values of these libraries have a repr that runs none of the user's code.
_TRUSTED = {"torch": {"dtype", "device", "Size", "layout", "memory_format"}}


class _Describer(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = self.maxdict = WIDTH // 2
        self.maxlevel = 3

    def repr1(self, x: object, level: int) -> str:
        kind = type(x)
        if kind in _CONTAINERS:
            return super().repr1(x, level)
        if isinstance(x, str | bytes) and kind in _PLAIN:
            text = repr(x[:_LONGEST_SECRET])
            return hidden(text) if is_secret(text) else conceal(text)
        if kind in _PLAIN or kind.__name__ in _TRUSTED.get(kind.__module__, ()):
            return repr(x)
        if issubclass(kind, enum.Enum):
            return f"{kind.__name__}.{vars(x).get('_name_')}"
        if kind.__module__ == "numpy" and not isinstance(x, Sized):
            return str(x)
        if kind in (types.FunctionType, types.BuiltinFunctionType, types.ModuleType) or issubclass(
            kind, type
        ):
            return str(getattr(x, "__name__", kind.__name__))
        if isinstance(x, types.CodeType):
            return x.co_name
        return f"<{kind.__name__}>"


def describe(value: object) -> str:
    """A repr of at most `WIDTH` characters that calls no `__repr__` of the user's."""
    try:
        return shorten(_Describer().repr(value))
    except Exception:
        return f"<{type(value).__name__}>"


def error_text(error: BaseException, lines: int = 12) -> str:
    """An exception's type and the start of its message."""
    try:
        message = conceal(str(error)).strip()
    except Exception:
        message = ""
    # PyTensor goes on to list the values of the node's inputs.
    message = message.partition("\nApply node that caused the error")[0].rstrip()
    # A line that ends in a colon, such as torch's "backend='inductor' raised:", says nothing alone.
    if lines == 1:
        message = re.sub(r":\s*\n\s*", ": ", message, count=1)
    message = shorten(redact("\n".join(message.splitlines()[:lines])), 2000)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def dtype_name(dtype: object) -> str:
    """`float32`, for a dtype of torch or of NumPy."""
    return str(dtype).removeprefix("torch.")
