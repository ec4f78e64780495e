"""Keeps an `autograd.Function` whole in a trace. Its operations alone would lose its `backward`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.compat.torch.private import pytree
from inspector.ops.writes import tensors_in
from inspector.tracing.annotator import Annotator

#: Takes the class, its own `forward`, and the arguments of that.
Intercept = Callable[..., Any]


@contextmanager
def intercepting(intercept: Intercept) -> Iterator[None]:
    """Sends every `forward` to `intercept`. `apply` reaches no mode, and may be bound already."""
    base = torch.autograd.Function
    replaced: list[tuple[Any, Any]] = []
    originals: dict[Any, Any] = {}

    def replace(cls: Any, forward: Any = None) -> None:
        original = forward or cls.forward
        original = originals.get(original, original)  # A new class inherits its parent's stand-in.

        @wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return intercept(cls, original, *args, **kwargs)

        originals[intercepted] = original
        replaced.append((cls, vars(cls).get("forward")))
        cls.forward = staticmethod(intercepted)

    try:
        for cls, forward in [(cls, cls.forward) for cls in _descendants(base)]:
            replace(cls, forward)
        base.__init_subclass__ = classmethod(replace)
        yield
    finally:
        if "__init_subclass__" in vars(base):
            del base.__init_subclass__
        for cls, forward in replaced:
            if forward is None:
                del cls.forward
            else:
                cls.forward = forward


def _descendants(cls: type) -> set[Any]:
    children: list[type] = cls.__subclasses__()
    return {each for child in children for each in (child, *_descendants(child))}


def record_whole(
    annotator: Annotator, cls: Any, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Runs `forward`, and records one call of `cls.apply` in the place of its operations."""
    has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
    versions = {id(each): private.version_of(each) for each in tensors_in((args, kwargs))}

    def apart(tensor: torch.Tensor) -> torch.Tensor:
        # An input that is returned untouched must not come to stand for the result elsewhere.
        return (
            tensor.view_as(tensor)
            if versions.get(id(tensor)) == private.version_of(tensor)
            else tensor
        )

    def apply(*args: Any, **kwargs: Any) -> Any:
        return cls.apply(*args, **kwargs)

    apply.__name__ = apply.__qualname__ = f"{cls.__name__}_apply"
    return annotator.add_opaque(
        apply,
        args[has_context:],
        kwargs,
        lambda: pytree.tree_map_only(torch.Tensor, apart, forward(*args, **kwargs)),
    )


def is_whole(target: Any) -> bool:
    """Whether a node's target was made by `record_whole`."""
    return getattr(target, "__module__", "") == __name__
