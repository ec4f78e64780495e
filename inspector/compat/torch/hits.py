"""Which of dynamo's cache entries run."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from inspector.compat.torch import entries, private
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private

_EVAL_FRAME = "torch._C._dynamo.eval_frame"
_get_callback = Private(_EVAL_FRAME, "get_bytecode_debugger_callback", optional=True)
_set_callback = Private(_EVAL_FRAME, "set_bytecode_debugger_callback", optional=True)
_add_global = Private("torch._dynamo.output_graph", "OutputGraph.install_global_unsafe")

Sink = Callable[[CodeType], None]


def report_to(sink: Sink, patches: Patches) -> Callable[[Sink], None]:
    """Calls `sink` with the generated code of each entry that runs a graph. It must run only C.

    Returns a function that puts another sink in its place.
    """
    if not has_free_callback():
        wrappers = _GraphWrappers(sink)
        wrappers.install(patches)
        return partial(setattr, wrappers, "sink")

    def replace(other: Sink) -> None:
        # Otherwise the recording has closed, or the bytecode debugger has taken the callback.
        if _get_callback() is sink:
            _set_callback(other)

    patches.callback(_set_callback.get(), None)
    _set_callback(sink)
    return replace


def has_free_callback() -> bool:
    """Torch 2.11 has none, and dynamo's bytecode debugger may be using it."""
    return _get_callback.exists() and _set_callback.exists() and _get_callback() is None


class _GraphWrappers:
    """Generated code finds its graph in a global, so a function put there sees each run."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        # Weak, so that a graph is still freed when dynamo deletes its global.
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self, patches: Patches) -> None:
        patches.callback(self._unwrap)
        private.skip_code(self._wrapper(print).__code__)
        patches.replace(_add_global, self._wrapping)
        for code in entries.compiled_codes():
            for entry in entries.cache_entries(code):
                for name in entry.code.co_names if entry.code else ():
                    if name.startswith(entries.GRAPH):
                        self._wrap(entry.globals, name)

    def _wrapping(self, original: Callable[..., None]) -> Callable[..., None]:
        def add_global(output: Any, name: str, value: object) -> None:
            original(output, name, value)
            if name.startswith(entries.GRAPH):
                self._wrap(output.global_scope, name)

        return add_global

    def _wrap(self, scope: dict[str, Any], name: str) -> None:
        if callable(graph := scope.get(name)):
            scope[name] = wrapper = self._wrapper(graph)
            wrapper.undo = lambda: scope.update({name: graph} if name in scope else {})
            self._wrappers.add(wrapper)

    def _wrapper(self, graph: Callable[..., Any]) -> Any:
        # Only one code calls each graph. Asking for it every time would run the audit hooks.
        caller: Callable[[], CodeType | None] = type(None)

        def run_graph(*args: Any) -> Any:
            nonlocal caller
            if (code := caller()) is None:
                caller = weakref.ref(code := sys._getframe(1).f_code)
            self.sink(code)
            return graph(*args)

        return run_graph

    def _unwrap(self) -> None:
        for wrapper in list(self._wrappers):
            wrapper.undo()
