"""The public functions that take any compiled thing, and pick the part that understands it."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from inspector.errors import InspectorError
from inspector.model import Cause, Check
from inspector.model.display import Displayable
from inspector.recording import Recording

_COMPILED = "a function or module from torch.compile, a PyTensor function, or a function from jit"


def _is_pytensor_function(thing: object) -> bool:
    return "pytensor" in sys.modules and _linkers().is_function(thing)


def _is_specialized(thing: object) -> bool:
    module = sys.modules.get("inspector.fx.specialize")
    return module is not None and isinstance(thing, module.Specialized)


def _is_torch_compiled(thing: object) -> bool:
    if "torch._dynamo" not in sys.modules:
        return False
    from inspector.dynamo.entries import is_compiled

    return is_compiled(thing)


def _linkers() -> Any:
    return import_module("inspector.linkers.probe")


def _refusal(action: str, accepted: str, thing: object) -> InspectorError:
    return InspectorError(f"{action} takes {accepted}; got {type(thing).__name__}")


def peek(compiled: Any, /) -> Recording:
    """What a compiled function, module or PyTensor function holds now. Runs nothing."""
    if _is_pytensor_function(compiled):
        return Recording(_linkers().peek(compiled))
    if _is_specialized(compiled):
        return Recording(compiled._peek())
    if _is_torch_compiled(compiled):
        from inspector.dynamo import probe

        return Recording(probe.peek(compiled))
    raise _refusal("peek", _COMPILED, compiled)


def would_recompile(compiled: Any, /, *args: object, **kwargs: object) -> list[Cause]:
    """Why this call would miss the cache. Empty only if a hit is certain. Compiles nothing."""
    if _is_pytensor_function(compiled):
        return list(_linkers().would_recompile(compiled, args, kwargs))
    if _is_specialized(compiled):
        return list(compiled._would_recompile(args, kwargs))
    if _is_torch_compiled(compiled):
        from inspector.dynamo import probe

        return probe.would_recompile(compiled, args, kwargs)
    raise _refusal("would_recompile", _COMPILED, compiled)


def check(fn: Any, /, *args: object, kwargs: Mapping[str, object] | None = None) -> Check:
    """Finds the first stage, and the node, where a compiled result departs from its reference."""
    if "pymc" in sys.modules and _linkers().is_point_function(fn):
        return _linkers().check_point_function(fn, args, kwargs or {})  # type: ignore[no-any-return]
    checker = _linkers() if _is_pytensor_function(fn) else import_module("inspector.fx.check")
    result: Check = checker.check(fn, args, dict(kwargs or {}))
    return result


def viewable(thing: Any) -> object:
    """What `%inspect` displays for a thing."""
    if isinstance(thing, Recording | Displayable):
        return thing
    if _is_specialized(thing):
        return thing._cache_table()
    if _is_pytensor_function(thing) or _is_torch_compiled(thing):
        return peek(thing)
    if "pytensor" in sys.modules and _linkers().is_variable(thing):
        return _linkers().draw(thing)
    if "torch" in sys.modules:
        from inspector.fx import schemas

        if schemas.is_op(thing):
            return schemas.schema(thing)
    accepted = (
        "a compiled function or module, a PyTensor function or variable, an op or a recording"
    )
    raise _refusal("%inspect", accepted, thing)
