"""The one way to compile apart from the user's caches, which stay as they are."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch

from inspector.compat.torch import caches, callables, cudagraphs, private
from inspector.observe.patches import overlaid
from inspector.tracing import specialize


class Caches:
    """Dynamo's entries, and its history of the sizes that varied, apart from any others."""

    def __init__(self, *, with_sizes_seen: bool = False, is_users: bool = False) -> None:
        """`with_sizes_seen` starts from the present history, as the user's next compile would.

        `is_users` says that the user's program runs in them, and not an experiment of ours.
        """
        self._entries, self._trees = caches.Entries(), cudagraphs.Trees(is_users=is_users)
        self._sizes = copy.deepcopy(private.size_history.get()) if with_sizes_seen else None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, on every thread, these stand in the place of the caches that were in use."""
        holder, name = private.size_history.locate()
        with (
            self._entries.in_use(),
            self._trees.in_use(),
            overlaid(vars(holder), {name: self._sizes}),
            caches.with_quiet_clean_up(),
        ):
            try:
                yield
            finally:
                self._sizes = getattr(holder, name)

    def close(self) -> None:
        self._entries.clear()
        self._trees.close()


@contextmanager
def apart(*, with_sizes_seen: bool = False) -> Iterator[None]:
    """What the block compiles is dropped at its end."""
    with closing(Caches(with_sizes_seen=with_sizes_seen)) as own, own.in_use():
        yield


@contextmanager
def cold_caches() -> Iterator[None]:
    """The block runs as if nothing had been compiled, in this process or an earlier one."""
    with (
        closing(Caches(is_users=True)) as own,
        own.in_use(),
        caches.without_graphs_from_disk(),
        specialize.caches_set_aside(),
    ):
        yield


@contextmanager
def cached_only(*, must_hit: bool = False) -> Iterator[None]:
    """Lets compiled functions run the entries that they have, without adding or reordering any.

    A miss runs eagerly, or with `must_hit` raises an error that names `fail_on_recompile`.
    """
    before = private.reorder_on_hit(False)
    try:
        with torch.compiler.set_stance("fail_on_recompile" if must_hit else "eager_on_recompile"):
            yield
    finally:
        private.reorder_on_hit(before is not False)  # torch 2.13 does not say what it was.


@dataclass
class Target:
    """A callable without its `torch.compile`, and the options that it was compiled with."""

    fn: Any
    dynamic: bool | None = None
    backend_name: str = "inductor"
    #: The user's backend, with its mode and options.
    backend: Callable[..., Any] | None = None
    fullgraph: bool = False

    @classmethod
    def of(cls, compiled: Any) -> "Target":
        if not callables.is_compiled(compiled):
            return cls(compiled)
        is_module = isinstance(compiled, torch.nn.Module)
        fn = private.uncompiled_module(compiled) if is_module else callables.original(compiled)
        backend, fullgraph, _ = callables.options_of(compiled)
        name = callables.backend_name(backend) if backend else "inductor"
        return cls(fn, getattr(backend, "dynamic", None), name, backend, fullgraph)

    def compile(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        """The callable under another backend, to call in `uncompiled` and in caches of its own."""
        fn = self.fn
        entry = fn if isinstance(fn, FunctionType | MethodType) else _calling(fn)
        options = {"backend": backend, "dynamic": self.dynamic, "fullgraph": self.fullgraph}
        return torch.compile(entry, **options)  # type: ignore[no-any-return]

    def uncompiled(self) -> AbstractContextManager[None]:
        return _uncompiled(self.fn)


def _calling(self: Any) -> Callable[..., Any]:
    """Dynamo names a module's tensors after this variable."""

    def checked_call(*args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    return checked_call


@contextmanager
def _uncompiled(module: Any) -> Iterator[None]:
    """Undoes `module.compile()` and a compiled `forward`, which have the user's backend."""
    if not isinstance(module, torch.nn.Module):
        yield
        return
    stand_ins: dict[str, Any] = dict(callables.UNCOMPILED)
    if callables.is_compiled(module.forward):
        stand_ins["forward"] = callables.original(module.forward)
    with overlaid(vars(module), stand_ins):
        yield
