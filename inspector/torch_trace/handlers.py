"""Which line an operation belongs to, when it went through a `__torch_function__` handler."""

import re

from inspector.observe import sources
from inspector.torch_trace.parsers.stacks import frames, function_names, quoted_code

HANDLER = "__torch_function__"
_PASSES_ON = re.compile(rf"\b(func|{HANDLER})\(|\w\(\*")


def passes_on(code: str) -> bool:
    """Whether a handler's line runs the operation that it was given, and not one of its own."""
    return bool(_PASSES_ON.search(code))


def asking_frame(stack_trace: str) -> tuple[str, int] | None:
    """The user's innermost frame, leaving out the handlers that only passed the operation on."""
    stack = frames(stack_trace)
    names = function_names(stack_trace) if HANDLER in stack_trace else []
    for depth, name in reversed(list(enumerate(names))):
        if depth and name == HANDLER and sources.is_users(stack[depth][0]):
            innermost = sources.users_frame(stack)
            if not (innermost and passes_on(quoted_code(stack_trace, *innermost))):
                break
            del stack[depth:]
    return sources.users_frame(stack)
