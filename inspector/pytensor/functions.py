"""A built PyTensor function: which linker it has, what it is called, and what it is given."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from itertools import takewhile
from typing import Any, Literal
from weakref import WeakKeyDictionary

from pytensor.link.jax.linker import JAXLinker
from pytensor.link.pytorch.linker import PytorchLinker

from inspector.compat.pytensor import function_class, purpose, wrapped_function
from inspector.errors import InspectorError
from inspector.observe import sources
from inspector.observe.values import error_text
from inspector.pytensor import generated, native_stages
from inspector.pytensor.graph_to_stage import input_labels
from inspector.pytensor.graphs import is_users
from inspector.pytensor.own_linker import OwnLinker
from inspector.pytensor.source_map import Mark, Path, SourceMap, map_source

Function = Any
Target = Literal["torch", "jax"]

# A Function cannot be referred to weakly, but its `vm` and its generated function can.
_names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
_purposes: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
_source_maps: WeakKeyDictionary[Any, SourceMap] = WeakKeyDictionary()


def target_of(linker: object) -> Target | None:
    if isinstance(linker, PytorchLinker):
        return "torch"
    return "jax" if isinstance(linker, JAXLinker) else None


def target(fn: Function) -> Target:
    """Refuses a function on any other linker."""
    if found := target_of(fn.maker.linker):
        return found
    raise InspectorError(
        f"`{name(fn)}` was built with {type(fn.maker.linker).__name__}. Build it "
        'with `mode=inspector.mode()`, `mode="PYTORCH"` or `mode="JAX"`.'
    )


def is_function(thing: object) -> bool:
    return isinstance(thing, function_class.get())


def is_ours(fn: Function) -> bool:
    return isinstance(fn.maker.linker, OwnLinker)


def labels(fn: Function) -> list[str]:
    """The names of the inputs. JAX's copies of random generators have lost theirs in the graph."""
    unnamed = input_labels([spec.variable for spec in fn.maker.inputs])
    return [str(spec.name or label) for spec, label in zip(fn.maker.inputs, unnamed, strict=True)]


def name(fn: Function) -> str:
    """Its `name=`; else the global variable that holds it; else its purpose or its inputs."""
    if given := given_name(fn):
        return given
    if fn.vm not in _names:
        _names[fn.vm] = _variable_holding(fn) or name_at_build(fn)
    return _names[fn.vm]


def name_at_build(fn: Function) -> str:
    """No variable holds a function yet when it is built."""
    explicit = [spec.variable for spec in fn.maker.inputs if not spec.implicit]
    return given_name(fn) or _purposes.get(fn.vm) or nameless(explicit)


def note_purpose(fn: Function) -> None:
    """Names a function that PyMC is building after what PyMC wants it for."""
    frames = takewhile(
        lambda f: not is_users(f.f_code.co_filename), sources.frames(sys._getframe())
    )
    _purposes[fn.vm] = next(filter(None, map(purpose, frames)), "")


def given_name(function_or_maker: Any) -> str:
    """PyTensor 2 names a nameless function after the file and the line that built it."""
    name = str(function_or_maker.name or "")
    return "" if re.fullmatch(r".*[/\\>].*:\d+|.*\.py:\d+", name) else name


def nameless(inputs: Sequence[Any]) -> str:
    shown = input_labels(inputs)
    return f"function({', '.join(shown[:4] + ['…'] * (len(shown) > 4))})"


def _variable_holding(fn: Function) -> str | None:
    callers = sources.frames(sys._getframe(1))
    ours = "inspector", "pytensor", "pymc"
    frame = next((f for f in callers if not sources.in_package(f.f_code.co_filename, *ours)), None)
    for namespace in (frame.f_globals if frame else {}, vars(sys.modules["__main__"])):
        for key, value in list(namespace.items()):
            if not key.startswith("_") and (value is fn or wrapped_function(value) is fn):
                return key
    return None


def source_function(fn: Function) -> Any:
    """The generated Python function that the linker handed to its compiler."""
    runner = fn.vm.jit_fn
    found = next(generated.inside(getattr(runner, "fn", runner)), None)
    if found is None:
        raise InspectorError(f"The generated code of `{name(fn)}` could not be found.")
    return found


def source_map(fn: Function) -> SourceMap:
    if target_of(fn.maker.linker) is None:
        if fn.vm not in _source_maps:
            _source_maps[fn.vm] = native_stages.read(fn, labels(fn))
        return _source_maps[fn.vm]
    function = source_function(fn)
    if function not in _source_maps:
        _source_maps[function] = map_source(fn.maker.fgraph, function, labels(fn))
    return _source_maps[function]


def fallbacks(fn: Function) -> dict[Path, Mark]:
    """The nodes that run through their `perform`."""
    reasons = getattr(getattr(fn.vm, "jit_fn", None), "fallbacks", {})
    return {(index,): Mark("fallback", reason) for index, reason in reasons.items()}


def bind(fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The value of each input of the graph in such a call, without touching the function."""
    names, containers = labels(fn), fn.input_storage
    settable = [index for index, each in enumerate(containers) if not each.implicit]
    takes = f"`{name(fn)}` takes: {', '.join(names[index] for index in settable) or 'nothing'}."
    if len(args) > len(settable):
        raise InspectorError(f"Got {len(args)} arguments, but {takes}")
    given = dict(enumerate(args))
    for key, value in kwargs.items():
        matches = [index for index in settable if names[index] == key and index not in given]
        if len(matches) != 1:
            raise InspectorError(f"`{key}` is not the name of one remaining input. {takes}")
        given[matches[0]] = value
    values = []
    for index, container in enumerate(containers):
        if index in given:
            values.append(_filtered(fn, container, names[index], given[index]))
        elif container.required:
            raise InspectorError(f"No value for the input `{names[index]}`. {takes}")
        else:
            values.append(container.storage[0])
    return values


def _filtered(fn: Function, container: Any, label: str, value: Any) -> Any:
    if fn.trust_input:
        with suppress(AttributeError):
            if value.dtype == container.type.dtype:
                return value
    try:
        return container.type.filter(
            value, strict=container.strict, allow_downcast=container.allow_downcast
        )
    except (TypeError, ValueError) as error:
        problem = error_text(error, lines=2)
        raise InspectorError(f"The input `{label}` does not take this value: {problem}") from error


@contextmanager
def updates_undone(fn: Function) -> Iterator[None]:
    """Calls in the block update copies of the function's shared variables."""
    pairs = zip(fn.maker.inputs, fn.input_storage, strict=True)
    updated = [cell.storage for spec, cell in pairs if spec.update is not None]
    before = [cell[0] for cell in updated]
    try:
        for cell in updated:
            cell[0] = deepcopy(cell[0])
        yield
    finally:
        for cell, value in zip(updated, before, strict=True):
            cell[0] = value
