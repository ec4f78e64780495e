"""Seeing the calls of a module that go round the compiled wrapper that `torch.compile` made."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private

_get_attribute = Private("torch._dynamo.eval_frame", "OptimizedModule.__getattr__")
# `Module.__call__` calls this in place of `_call_impl`. Pickling leaves it out, and dynamo does
# not read it. A hook would not do, because dynamo traces hooks and guards on them.
_SLOT = "_compiled_call_impl"

#: Is handed a module, and the function that runs it with these arguments.
Listener = Callable[[Any, Callable[[], Any]], Any]


class Watcher:
    """Stands in the slot of a module, and tells of the calls outside any compiled one."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The caller says which module is meant, because DataParallel copies the slot to replicas.
        module = sys._getframe(1).f_locals["self"]
        if hub.local.state.wrapper is not None or not hub.listening():
            return module._call_impl(*args, **kwargs)
        return self.listener(module, partial(module._call_impl, *args, **kwargs))

    def __bool__(self) -> bool:
        """Libraries such as peft ask whether the slot is true, to see if a module is compiled."""
        return False

    def attach(self, module: Any) -> bool:
        return vars(module).setdefault(_SLOT, self) is self

    def detach(self, module: Any) -> None:
        if vars(module).get(_SLOT) is self:
            del vars(module)[_SLOT]


def is_called_plainly(module: Any) -> bool:
    """Whether dynamo goes straight to its `forward`, and so never sees the slot."""
    return type(module).__call__ is torch.nn.Module.__call__


def on_attribute(patches: Patches, listener: Callable[[Any, Any, Any], None]) -> None:
    """Calls `listener(wrapper, module, value)` when a wrapper reads from its module."""

    def watch(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def __getattr__(wrapper: Any, name: str) -> Any:
            value = original(wrapper, name)
            if hub.local.state.wrapper is None and hub.listening():
                listener(wrapper, vars(wrapper).get("_modules", {}).get("_orig_mod"), value)
            return value

        private.skip_code(__getattr__.__code__)
        return __getattr__

    private.skip_code(Watcher.__call__.__code__)
    patches.replace(_get_attribute, watch)
