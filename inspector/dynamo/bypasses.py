"""Work of a compiled module that runs uncompiled, because the call goes round its wrapper."""

import inspect
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from types import MethodType
from typing import Any

import torch

from inspector.compat.torch import callables, modules
from inspector.dynamo.callers import caller_at
from inspector.model import Skip, SkipKind
from inspector.observe import hub, sources
from inspector.observe.patches import Patches

FEATURE = "Noticing uncompiled calls of a compiled module"
# Libraries ask for some methods on every step, and watching all layers each time would be slow.
_LOOKS_AT_A_METHOD = 8


class _Thread(threading.local):
    timing = False


class Bypasses:
    def __init__(self) -> None:
        self._watcher = modules.Watcher(self._run)
        self._is_open = False
        self._thread = _Thread()
        #: The modules inside compiled wrappers.
        self._originals: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The methods that each has handed out through its wrapper, with how often.
        self._methods: weakref.WeakKeyDictionary[Any, Counter[Any]] = weakref.WeakKeyDictionary()
        #: Modules that dynamo must not see watched. They are watched until the next compiled call.
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self, patches: Patches) -> None:
        patches.callback(self._close)
        modules.on_attribute(patches, self._handed_on)
        self._is_open = True

    def watch(self, module: Any) -> None:
        if self._is_open and module not in self._originals:
            self._originals.add(module)
            if modules.is_called_plainly(module):
                self._watcher.attach(module)

    def release_layers(self) -> None:
        if Bypasses not in hub.slow_path:
            return
        hub.ask_for_slow_path(Bypasses, False)
        for layer in list(self._layers):
            if not (layer in self._originals and modules.is_called_plainly(layer)):
                self._watcher.detach(layer)
        self._layers.clear()

    def _close(self) -> None:
        self._is_open = False
        for module in [*self._originals, *self._layers]:
            self._watcher.detach(module)

    def _handed_on(self, wrapper: Any, module: Any, value: Any) -> None:
        with hub.contained(FEATURE):
            if module is None or not self._is_open or not callables.is_compiled(wrapper):
                return
            self.watch(module)
            if type(value) is MethodType and value.__self__ is module:
                self._watch_layers(module, value)

    def _watch_layers(self, module: Any, method: MethodType) -> None:
        looks = self._methods.setdefault(module, Counter())
        code = getattr(inspect.unwrap(method.__func__), "__code__", None)
        looks[code] += 1
        if looks[code] <= _LOOKS_AT_A_METHOD:
            self._layers.update(each for each in module.modules() if self._watcher.attach(each))
            hub.ask_for_slow_path(Bypasses, True)

    def _run(self, module: Any, call: Callable[[], Any]) -> Any:
        skip = None
        if not self._thread.timing and not torch.compiler.is_compiling():
            with hub.contained(FEATURE):
                skip = self._skip_of(module)
        if skip is None:
            return call()
        began = perf_counter()
        try:
            self._thread.timing = True
            return call()
        finally:
            self._thread.timing = False
            skip.seconds = perf_counter() - began
            hub.add_skip(skip)

    def _skip_of(self, module: Any) -> Skip | None:
        here = sys._getframe()
        methods = {code: owner for owner, codes in self._methods.items() for code in codes}
        running = [each for each in sources.frames(here) if each.f_code in methods]
        if running:
            method = running[-1]
            name = callables.display_name(methods[method.f_code])
            return Skip(SkipKind.METHOD, name, method.f_code.co_name, caller_at(method.f_back), 1)
        if module in self._originals:
            return Skip(SkipKind.ORIGINAL, callables.display_name(module), "", caller_at(here), 1)
        return None
