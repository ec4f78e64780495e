"""What `jax.jit` keys its executables on, and how two such keys differ."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from inspector.causes import misses
from inspector.causes.misses import Miss
from inspector.causes.tensors import TensorFacts, compare
from inspector.causes.values import described
from inspector.compat.jax import MISS_LOGGERS
from inspector.model import Cause, CauseKind, Guard, Node, Path, Root
from inspector.model.cache_keys import Key
from inspector.model.values import show
from inspector.observe.patches import Patches
from inspector.pytensor.graphs import short_dtype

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


def arguments(inputs: Sequence[Any], static: Sequence[int]) -> list[Any]:
    """The inputs as the generated function takes them outside `jit`."""
    return [
        int(value) if index in static else jax.tree.map(jax.numpy.asarray, value)
        for index, value in enumerate(inputs)
    ]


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


def described_key(key: Signature, inputs: Sequence[Node], cache: str) -> Key:
    found = Key(cache)
    for argument, node in zip(key, inputs, strict=True):
        if argument.tree is None:
            found.cells[node.label] = str(argument.static)
        for index, array in enumerate(argument.arrays):
            name = node.label if len(argument.arrays) == 1 else f"{node.label}[{index}]"
            # Two inputs of a PyTensor function may have one name.
            while name in found.shapes:
                name += "'"
            found.shapes[name], found.cells[f"{name}.shape"] = array.shape, show(array.shape)
            found.cells[f"{name}.dtype"] = _facts(array).dtype
    return found


def nearest(
    key: Signature, earlier: Sequence[Signature], inputs: Sequence[Node]
) -> Miss[Signature] | None:
    return misses.nearest(
        Miss(
            old, [cause for each in zip(old, key, inputs, strict=True) for cause in _changes(*each)]
        )
        for old in reversed(earlier)
    )


def _changes(old: Argument, new: Argument, node: Node) -> list[Cause]:
    path = Path(Root.ARGUMENT, node.label)
    if old.static != new.static:
        causes = [Cause.of(CauseKind.VALUE, path, old.static, new.static)]
    elif old.tree != new.tree:
        causes = [described(CauseKind.CONTAINER, path, str(old.tree), str(new.tree))]
    else:
        pairs = zip(old.arrays, new.arrays, strict=True)
        causes = [cause for pair in pairs for cause in compare(path, *map(_facts, pair))]
    return [replace(cause, location=node.location) for cause in causes]


def _facts(array: Array) -> TensorFacts:
    return TensorFacts(array.shape, dtype=f"{'weak ' * array.weak}{array.dtype}")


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

    with Patches() as patches, jax.explain_cache_misses(True):
        patches.filter_logs(MISS_LOGGERS, collect)
        yield texts


def explained(texts: Sequence[str], function: str, parameters: dict[str, Node]) -> list[Cause]:
    """The changes that JAX's account of a miss of `function` names."""
    causes: list[Cause] = []
    for text in texts:
        for name, dtype, shape, old_dtype, old_shape in _EXPLAINED.findall(text):
            if function in text and name in parameters:
                before, after = _array(old_dtype, old_shape), _array(dtype, shape)
                causes += _changes(before, after, parameters[name])
    # It lists every earlier entry that is equally near.
    return list({(cause.kind, cause.name): cause for cause in causes}.values())


def _array(dtype: str, shape: str) -> Argument:
    return Argument(arrays=(Array(tuple(int(n) for n in shape.split(",") if n), dtype, False),))
