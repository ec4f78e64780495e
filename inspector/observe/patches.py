"""Changes to other libraries that are all undone when the last recording closes."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from inspector.observe.upstream import Private


class Patches(ExitStack):
    """An exit stack that knows how to replace a name, filter a log and wait for an import."""

    def replace(self, name: Private, make: Callable[[Any], Any]) -> None:
        """Puts `make(original)` in the place of `name`."""
        holder, attribute = name.locate()
        original = getattr(holder, attribute)
        stand_in = make(original)

        def restore() -> None:
            # Someone who patched over us still calls the stand-in, which must then do nothing.
            if getattr(holder, attribute, None) is stand_in:
                setattr(holder, attribute, original)

        self.callback(restore)
        setattr(holder, attribute, stand_in)

    def filter_logs(self, names: Iterable[str], keep: Callable[[logging.LogRecord], bool]) -> None:
        """Shows `keep` each record of these loggers, and drops those that it refuses."""
        for logger in map(logging.getLogger, names):
            # A filter, since a handler would change where the message is printed.
            self.callback(logger.removeFilter, keep)
            logger.addFilter(keep)

    def when_imported(self, module: str, action: Callable[[], None]) -> None:
        """Runs `action` once `module` is loaded, so that we never import a compiler first."""
        if module in sys.modules:
            action()
            return
        watcher = ImportWatcher(module, action)
        self.callback(watcher.retire)
        sys.meta_path.insert(0, watcher)


@contextmanager
def overlaid(namespace: dict[Any, Any], values: Mapping[Any, Any]) -> Iterator[None]:
    """Puts `values` into a namespace for the block, and then what was there before."""
    before = {name: namespace[name] for name in values if name in namespace}
    try:
        namespace.update(values)
        yield
    finally:
        for name in values:
            namespace.pop(name, None)
        namespace.update(before)


class ImportWatcher(MetaPathFinder):
    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self.module = module
        self.action = action
        self._is_asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another watcher of the same module asks every finder too, and so comes back to this one.
        if name != self.module or self._is_asking:
            return None
        self._is_asking = True
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self)
        return spec

    def retire(self) -> bool:
        """Leaves the import system, and says whether it was still there."""
        waiting = self in sys.meta_path
        if waiting:
            sys.meta_path.remove(self)
        return waiting


class _NotifyingLoader(Loader):
    def __init__(self, loader: Loader, watcher: ImportWatcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._watcher.retire():
            self._watcher.action()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
