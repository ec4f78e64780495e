"""Putting back the settings of torch's compiler."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from operator import attrgetter
from typing import Any

from inspector.compat.torch import private
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private

_HOMES = ("_dynamo.config", "_inductor.config", "_functorch.config", "fx.experimental._config")
_TABLES = [Private(f"torch.{home}", "_config") for home in _HOMES]


@contextmanager
def restored() -> Iterator[None]:
    before = _read()
    try:
        yield
    finally:
        for (module, name), value in _read().items():
            old = before.get((module, name), value)
            if old is not value and old != value:
                setattr(module, name, old)


@contextmanager
def scoped(flags: Mapping[str, object]) -> Iterator[None]:
    """What `torch.compile` makes in the block has these flags whenever it compiles, and only then.

    A flag goes by its whole name, such as `torch._inductor.config.freezing`.
    """

    def scoping(original: Callable[..., Any]) -> Callable[..., Any]:
        def optimize(*args: Any, **kwargs: Any) -> Any:
            context = original(*args, **kwargs)
            if callback := getattr(context, "callback", None):
                inner = callback._torchdynamo_orig_backend
                callback._torchdynamo_orig_backend = _WithFlags(inner, flags)
            return context

        return optimize

    with Patches() as patches:
        if flags:
            patches.replace(private.make_compiler, scoping)
        yield


class _WithFlags:
    """A layer between dynamo's callback and what converts a frame. A cache hit never meets it."""

    def __init__(self, convert: Any, flags: Mapping[str, object]) -> None:
        self._convert, self._flags = convert, flags
        # It takes the place of that layer, since DDP looks for the backend exactly two below.
        self._torchdynamo_orig_backend = convert._torchdynamo_orig_backend
        self._recompile_limit = getattr(convert, "_recompile_limit", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for flag, value in self._flags.items():
                home, _, name = flag.rpartition(".")
                stack.enter_context(import_module(home).patch({name: value}))
            return self._convert(*args, **kwargs)

    def _clone_with_backend(self, backend: Any) -> "_WithFlags":
        """DDP puts its own backend in front."""
        return _WithFlags(self._convert._clone_with_backend(backend), self._flags)


def modes() -> dict[str, dict[str, Any]]:
    """The options that each `mode` of `torch.compile` stands for."""
    return dict(import_module("torch._inductor").list_mode_options())


def without_tuning_reports() -> AbstractContextManager[object]:
    """Inductor's autotuner prints a table for each product, past Python's logging."""
    quiet = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}
    return private.patch_inductor(quiet)  # type: ignore[no-any-return]


def has_flag(name: str) -> bool:
    """Whether this version of dynamo has a setting."""
    return name in _TABLES[0].get()


def _read() -> dict[tuple[Any, str], Any]:
    found = {}
    # Some settings warn that they are deprecated whenever they are read.
    with warnings.catch_warnings(action="ignore"):
        for table in _TABLES:
            module, _ = table.locate()
            for name in table.get():
                value = attrgetter(name)(module)
                is_mutable = isinstance(value, set | list | dict)
                found[module, name] = copy.copy(value) if is_mutable else value
    return found
