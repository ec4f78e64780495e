"""Seeing the calls of a module that go round the compiled wrapper that `torch.compile` made."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from inspector.compat.torch import private
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private

_get_attribute = Private("torch._dynamo.eval_frame", "OptimizedModule.__getattr__")
# `Module.__call__` calls this in place of `_call_impl`, and pickling leaves it out. Dynamo traces
# it and guards on it, as it would a hook, so it must be empty whenever dynamo or a guard runs.
_SLOT = "_compiled_call_impl"

#: Is handed a module, and the function that runs it with these arguments.
Listener = Callable[[Any, Callable[[], Any]], Any]

_watched: list["weakref.ref[Any]"] = []
lock = threading.RLock()


class Watcher:
    """Stands in the slot of a module between compiled calls, and reports the module's calls."""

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

    def attach(self, modules: Iterable["weakref.ref[Any]"]) -> None:
        for reference in modules:
            if (module := reference()) is not None and _SLOT not in vars(module):
                _watched.append(reference)
                vars(module)[_SLOT] = self


def detach_watchers() -> None:
    with lock:
        while _watched:
            module = _watched[-1]()
            if module is not None and type(vars(module).get(_SLOT)) is Watcher:
                del vars(module)[_SLOT]
            _watched.pop()


def on_attribute(patches: Patches, listener: Callable[[Any, Any, Any], None]) -> None:
    """Calls `listener(wrapper, module, value)` when a wrapper reads from its module."""

    def watch(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def __getattr__(wrapper: Any, name: str) -> Any:
            value = original(wrapper, name)
            # No function of ours is called inside a compiled call, where dynamo would compile it.
            state = hub.local.state
            if state.wrapper is None and not state.muted and hub.journals:
                listener(wrapper, vars(wrapper).get("_modules", {}).get("_orig_mod"), value)
            return value

        private.skip_code(__getattr__.__code__)
        return __getattr__

    private.skip_code(Watcher.__call__.__code__)
    patches.replace(_get_attribute, watch)
