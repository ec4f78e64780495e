"""A built PyTensor function: which linker it has, what it is called, and what it is given."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, Literal
from weakref import WeakKeyDictionary

from pytensor.link.jax.linker import JAXLinker
from pytensor.link.pytorch.linker import PytorchLinker

from inspector.errors import InspectorError
from inspector.linkers import generated
from inspector.linkers.own_linker import OwnLinker
from inspector.linkers.portrait import Mark, Path, Portrait, paint
from inspector.linkers.sketch import input_labels
from inspector.observe import sources
from inspector.observe.values import error_text

Function = Any
Target = Literal["torch", "jax"]

# A Function cannot be referred to weakly, but its `vm` and its generated function can.
_names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
_portraits: WeakKeyDictionary[Any, Portrait] = WeakKeyDictionary()


def target_of(linker: object) -> Target | None:
    if isinstance(linker, PytorchLinker):
        return "torch"
    return "jax" if isinstance(linker, JAXLinker) else None


def is_ours(fn: Function) -> bool:
    return isinstance(fn.maker.linker, OwnLinker)


def labels(fn: Function) -> list[str]:
    """The names of the inputs. JAX's copies of random generators have lost theirs in the graph."""
    unnamed = input_labels([spec.variable for spec in fn.maker.inputs])
    return [str(spec.name or label) for spec, label in zip(fn.maker.inputs, unnamed, strict=True)]


def name(fn: Function) -> str:
    """Its `name=`; else the global variable that holds it; else a name made of its inputs."""
    if fn.name:
        return str(fn.name)
    if fn.vm not in _names:
        explicit = [spec.variable for spec in fn.maker.inputs if not spec.implicit]
        _names[fn.vm] = _variable_holding(fn) or nameless(explicit)
    return _names[fn.vm]


def nameless(inputs: Sequence[Any]) -> str:
    shown = input_labels(inputs)
    return f"function({', '.join(shown[:4] + ['…'] * (len(shown) > 4))})"


def _variable_holding(fn: Function) -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and sources.in_package(frame.f_code.co_filename, "inspector", "pytensor"):
        frame = frame.f_back
    for namespace in (frame.f_globals if frame else {}, vars(sys.modules["__main__"])):
        for key, value in list(namespace.items()):
            if value is fn and not key.startswith("_"):
                return key
    return None


def source_function(fn: Function) -> Any:
    """The generated Python function that the linker handed to its compiler."""
    runner = fn.vm.jit_fn
    found = next(generated.inside(getattr(runner, "fn", runner)), None)
    if found is None:
        raise InspectorError(f"The generated code of `{name(fn)}` could not be found.")
    return found


def portrait(fn: Function) -> Portrait:
    function = source_function(fn)
    if function not in _portraits:
        _portraits[function] = paint(fn.maker.fgraph, function, labels(fn))
    return _portraits[function]


def fallbacks(fn: Function) -> dict[Path, Mark]:
    """The nodes that run through their `perform`."""
    reasons = getattr(fn.vm.jit_fn, "fallbacks", {})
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
