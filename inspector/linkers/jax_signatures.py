"""What `jax.jit` keys its executables on, and how two such keys differ."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from inspector.linkers.graphs import short_dtype
from inspector.model import Cause, CauseKind, Guard, Node

# JAX has moved the code that explains a miss, and its logger with it.
_EXPLAINERS = ("jax._src.pjit", "jax._src.interpreters.partial_eval")
_EXPLAINED = re.compile(r"\bat (\w+), now (\w+)\[([\d,]*)\]\S* and before (\w+)\[([\d,]*)\]")


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak: bool


class Argument(NamedTuple):
    """Either a size that is compiled in, or a tree of arrays."""

    static: int | None = None
    tree: Any = None
    arrays: tuple[Array, ...] = ()


Signature = tuple[Argument, ...]


def signature(inputs: Sequence[Any], static: Sequence[int]) -> Signature:
    return tuple(
        Argument(int(value)) if index in static else _argument(value)
        for index, value in enumerate(inputs)
    )


def _argument(value: Any) -> Argument:
    leaves, tree = jax.tree.flatten(value)
    types = map(jax.typeof, leaves)
    return Argument(None, tree, tuple(Array(t.shape, t.dtype, t.weak_type) for t in types))


def stand_ins(key: Signature) -> list[Any]:
    """Arguments without data that JAX traces as it would the real ones."""
    return [
        each.static
        if each.tree is None
        else each.tree.unflatten(
            jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak)
            for array in each.arrays
        )
        for each in key
    ]


def guards(key: Signature, inputs: Sequence[Node]) -> list[Guard]:
    def condition(argument: Argument) -> str:
        if argument.tree is None:
            return f"is {argument.static}"
        types = (f"{short_dtype(each.dtype)}{list(each.shape)}" for each in argument.arrays)
        return f"is {', '.join(types)}"

    return [
        Guard(node.label, condition(argument), location=node.location)
        for argument, node in zip(key, inputs, strict=True)
    ]


def nearest(
    key: Signature, earlier: Iterable[Signature], inputs: Sequence[Node]
) -> tuple[Signature | None, list[Cause]]:
    """The earlier key with the fewest changes, the newest among equals, and those changes."""
    candidates = [
        (old, [cause for each in zip(old, key, inputs, strict=True) for cause in _changes(*each)])
        for old in reversed(list(earlier))
    ]
    return min(candidates, key=lambda each: len(each[1]), default=(None, []))


def _changes(old: Argument, new: Argument, node: Node) -> Iterator[Cause]:
    if old.static != new.static:
        yield Cause(CauseKind.VALUE, node.label, str(old.static), str(new.static), node.location)
    elif old.tree != new.tree:
        yield Cause(CauseKind.CONTAINER, node.label, str(old.tree), str(new.tree), node.location)
    else:
        for before, after in zip(old.arrays, new.arrays, strict=True):
            yield from _array_changes(before, after, node)


def _array_changes(old: Array, new: Array, node: Node) -> Iterator[Cause]:
    def cause(kind: CauseKind, aspect: str, before: object, after: object, **more: Any) -> Cause:
        return Cause(
            kind, node.label, str(before), str(after), node.location, aspect=aspect, **more
        )

    if len(old.shape) != len(new.shape):
        yield cause(CauseKind.RANK, "rank", len(old.shape), len(new.shape))
    elif dims := tuple(i for i, size in enumerate(old.shape) if size != new.shape[i]):
        if len(dims) == 1:
            aspect, before, after = f"dimension {dims[0]}", old.shape[dims[0]], new.shape[dims[0]]
            yield cause(CauseKind.SHAPE, aspect, before, after, dims=dims)
        else:
            shapes = list(old.shape), list(new.shape)
            yield cause(CauseKind.SHAPE, "shape", *shapes, dims=dims)
    if (old.dtype, old.weak) != (new.dtype, new.weak):
        types = (f"{'weak ' * each.weak}{each.dtype}" for each in (old, new))
        yield cause(CauseKind.DTYPE, "dtype", *types)


@contextmanager
def explanations() -> Iterator[list[str]]:
    """Collects JAX's own account of each miss, for entries that were compiled out of our sight."""
    texts: list[str] = []
    wanted = bool(jax.config.jax_explain_cache_misses)

    def collect(record: logging.LogRecord) -> bool:
        if "CACHE MISS" not in (text := record.getMessage()):
            return True
        texts.append(text)
        return wanted

    loggers = [logging.getLogger(name) for name in _EXPLAINERS]
    try:
        for logger in loggers:
            logger.addFilter(collect)
        with jax.explain_cache_misses(True):
            yield texts
    finally:
        for logger in loggers:
            logger.removeFilter(collect)


def explained(texts: Sequence[str], function: str, parameters: dict[str, Node]) -> list[Cause]:
    """The changes that JAX's account of a miss of `function` names."""
    causes: list[Cause] = []
    for text in texts:
        for name, dtype, shape, old_dtype, old_shape in _EXPLAINED.findall(text):
            if function in text and name in parameters:
                before, after = _array(old_dtype, old_shape), _array(dtype, shape)
                causes += _array_changes(before, after, parameters[name])
    # It lists every earlier entry that is equally near.
    return list({(cause.kind, cause.name): cause for cause in causes}.values())


def _array(dtype: str, shape: str) -> Array:
    return Array(tuple(int(size) for size in shape.split(",") if size), dtype, False)
