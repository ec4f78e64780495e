"""The function that is checked, and builds of it that leave the user's caches alone."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch

from inspector.compat.torch import cudagraphs, private
from inspector.model import Compilation
from inspector.observe.values import error_text
from inspector.rerun.isolation import Caches, Target
from inspector.tracing import backends
from inspector.tracing.arguments import function_name
from inspector.tracing.backends import Backend
from inspector.tracing.jit_records import TRACED, observing
from inspector.tracing.specialize import Specialized

Around = Callable[[], AbstractContextManager[object]]


class Subject:
    def __init__(self, fn: Any, target: Target | None = None) -> None:
        """`fn` is what the user calls, compiled or not."""
        self.fn = fn
        self.jitted = fn if isinstance(fn, Specialized) else None
        if self.jitted is not None:
            options = self.jitted._options
            target = Target(self.jitted._fn, None, options.backend_name, options.backend)
        self.target = target or Target.of(fn)
        self.name = function_name(self.target.fn)
        self.first = "dynamo" if self.jitted is None else TRACED
        own = self.target.backend_name
        #: By stage, a backend that ends there.
        self.backends = backends.by_stage(own, self.target.backend or own, self.first)

    @property
    def backend(self) -> Backend:
        return [*self.backends.values()][-1]

    @property
    def options(self) -> dict[str, Any]:
        """Inductor's, with those that a `mode` stands for."""
        return dict(getattr(self.target.backend, "config", {}))

    @property
    def has_cuda_graphs(self) -> bool:
        return cudagraphs.are_used_by(self.target.backend)

    def observed(self, backend: Backend, graphs: list[Compilation]) -> Backend:
        """A backend that adds what it compiles to `graphs`."""

        def observed(module: torch.fx.GraphModule, inputs: Any) -> Any:
            compilation = Compilation(str(len(graphs)), self.name)
            try:
                with observing(compilation, module, self.first):
                    return backend(module, inputs)
            except Exception as error:
                # Dynamo starts over by raising, and this graph then never runs.
                compilation.dropped = "Restart" in type(error).__name__
                compilation.error = error_text(error, lines=4)
                raise
            finally:
                graphs.extend([] if compilation.dropped else [compilation])

        return observed


class Build:
    """The subject under a backend. Its graphs last until it is closed."""

    def __init__(
        self,
        subject: Subject,
        backend: Backend,
        around: Around = nullcontext,
        *,
        as_users: bool = False,
    ) -> None:
        """`around` is in force whenever it runs. `as_users` leaves inductor's settings alone."""
        # Inductor then draws eager's random numbers. Such graphs stay out of the disk cache.
        self._settings = {} if as_users else {"fallback_random": True, "fx_graph_cache": False}
        self._target, self._around = subject.target, around
        self._caches = Caches(with_sizes_seen=True)
        self._fn: Callable[..., Any]
        if (jitted := subject.jitted) is None:
            self._fn = subject.target.compile(backend)
        else:
            self._fn = Specialized(jitted._fn, replace(jitted._options, backend=backend))

    @contextmanager
    def in_use(self) -> Iterator[Callable[..., Any]]:
        with (
            self._caches.in_use(),
            self._target.uncompiled(),
            private.patch_inductor(self._settings),
            self._around(),
        ):
            yield self._fn

    def close(self) -> None:
        self._caches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
