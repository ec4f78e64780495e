"""Why a call of a compiled callable ran no graph."""

import weakref
from types import CodeType, FrameType

from inspector.compat.torch import callables, private
from inspector.dynamo.callers import caller_at
from inspector.model import Skip, SkipKind
from inspector.observe import sources

# Torch may go on skipping such code after the mode has ended, and so after the recording has.
_met_under: weakref.WeakKeyDictionary[CodeType, str] = weakref.WeakKeyDictionary()


def of_eager_call(function: str, callee: object) -> Skip | None:
    first = callables.first_frame(callee)
    code = first[0].__code__ if first else None
    if private.stance.get() == "force_eager":
        return Skip(SkipKind.SWITCHED_OFF, function, 'torch.compiler.set_stance("force_eager")')
    if private.disabled.get():
        return Skip(SkipKind.SWITCHED_OFF, function, "torch._dynamo.config.disable")
    if mode := private.dispatch_mode():
        if code is not None:
            _met_under[code] = mode
        return Skip(SkipKind.DISPATCH_MODE, function, mode)
    if code is not None and code in _met_under:
        return Skip(SkipKind.AFTER_DISPATCH_MODE, function, _met_under[code])
    return None


def of_operator(wrapper: FrameType) -> Skip | None:
    """For a call that an operator of torch's makes itself, only to trace its arguments."""
    operator = callables.tracing_operator(sources.frames(wrapper.f_back))
    return Skip(SkipKind.OPERATOR, operator, caller=caller_at(wrapper)) if operator else None
