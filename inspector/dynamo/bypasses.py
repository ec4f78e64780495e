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

FEATURE = "Detecting uncompiled calls of a compiled module"
# Libraries ask for some methods on every step, and watching all layers each time would be slow.
_LOOKS_AT_A_METHOD = 8


class _Thread(threading.local):
    timing = False


class Bypasses:
    """Watches the modules inside compiled wrappers, in the gaps between compiled calls."""

    def __init__(self) -> None:
        self._watcher = modules.Watcher(self._run)
        #: The one thread that makes compiled calls, and so knows when none is under way.
        self._caller: int | None = None
        self._thread = _Thread()
        #: The modules inside compiled wrappers.
        self._originals: set[weakref.ref[Any]] = set()
        #: The methods that each has handed out through its wrapper, with how often.
        self._methods: weakref.WeakKeyDictionary[Any, Counter[Any]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.callback(self.stop)
        modules.on_attribute(patches, self._handed_on)
        self._caller = threading.get_ident()

    def watch(self, module: Any) -> None:
        """It is watched from the next `resume` on."""
        if self._caller is not None:
            self._originals.add(weakref.ref(module, self._originals.discard))

    def resume(self) -> None:
        """For the end of a compiled call. The start of the next must `detach_watchers`."""
        if self._originals or Bypasses in hub.slow_path:
            self._attach(list(self._originals))

    def stop(self) -> None:
        with modules.lock:
            self._caller = None
            self._originals.clear()
            modules.detach_watchers()
            hub.ask_for_slow_path(Bypasses, False)

    def _attach(self, references: list["weakref.ref[Any]"]) -> None:
        with modules.lock:
            if self._caller == threading.get_ident():
                hub.ask_for_slow_path(Bypasses, bool(references))
                self._watcher.attach(references)

    def _handed_on(self, wrapper: Any, module: Any, value: Any) -> None:
        with hub.contained(FEATURE):
            if module is None or self._caller is None or not callables.is_compiled(wrapper):
                return
            self.watch(module)
            self.resume()
            if type(value) is MethodType and value.__self__ is module:
                self._watch_layers(module, value)

    def _watch_layers(self, module: Any, method: MethodType) -> None:
        looks = self._methods.setdefault(module, Counter())
        code = getattr(inspect.unwrap(method.__func__), "__code__", None)
        looks[code] += 1
        if looks[code] <= _LOOKS_AT_A_METHOD:
            self._attach(list(map(weakref.ref, module.modules())))

    def _run(self, module: Any, call: Callable[[], Any]) -> Any:
        skip = None
        if not (
            self._thread.timing or torch.compiler.is_compiling() or callables.is_compiled(module)
        ):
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
        if weakref.ref(module) in self._originals:
            return Skip(SkipKind.ORIGINAL, callables.display_name(module), "", caller_at(here), 1)
        return None
