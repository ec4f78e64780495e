"""Our JAX linker: the stock one on a chosen device, with NumPy results and explained failures."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.linker import JAXLinker

from inspector.analysis.remedies.base import Remedy
from inspector.analysis.remedies.others import FallBackOnTorch, IndexWithFixedLength, LeaveJax
from inspector.errors import InspectorError
from inspector.model import Node
from inspector.pytensor import failures, generated
from inspector.pytensor.graphs import Apply, Graph
from inspector.pytensor.jax.signatures import Signature, signature
from inspector.pytensor.own_linker import OwnLinker
from inspector.pytensor.source_map import Mark, Path, map_source
from inspector.settings import settings


def convert_alone(node: Apply) -> object:
    """The stock conversion of one node."""
    return jax_funcify(node.op, node=node, storage_map={})


def way_round(node: Node, error: BaseException) -> Remedy | None:
    """Advice for a node that raised, unless its inputs may be at fault."""
    # JAX raises this for a bound that is traced. It clips an index that is out of range.
    if "Subtensor" in node.op and isinstance(error, IndexError):
        return IndexWithFixedLength(None)
    crashes = AttributeError, ImportError, NameError, NotImplementedError, jax.errors.JAXTypeError
    return LeaveJax(None) if isinstance(error, crashes) else None


def _devices() -> dict[str, Any]:
    found = {"cpu": jax.devices("cpu")[0]}
    for index, device in enumerate(jax.devices()):
        if device.platform != "cpu":
            found[f"{'cuda' if device.platform == 'gpu' else device.platform}:{index}"] = device
    return found


def _device_named(name: str | None) -> Any:
    if name is None:
        return None
    present = _devices()
    device = present.get(name) or present.get(f"{name}:0")
    if device is None:
        raise InspectorError(
            f"The device {name!r} is not present in JAX. "
            f"The devices present are: {', '.join(present)}."
        )
    return device


class Program:
    """A graph ready to run. `fn` is what the stock linker would have made."""

    def __init__(self, fgraph: Any, fn: Any, static: Sequence[int], device: Any) -> None:
        self.fn = fn
        self.device = device
        #: What it was called with, since JAX does not list a function's executables.
        self.seen: dict[Signature, None] = {}
        self.failure: dict[Path, Mark] = {}
        self._fgraph = fgraph
        self._static = static

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            if self.device is None:
                outputs = self.fn(*inputs)
            else:
                with jax.default_device(self.device):
                    outputs = self.fn(*inputs)
        except Exception as error:
            source_map = map_source(self._fgraph, next(generated.inside(self.fn)))
            path = failures.raised_in(source_map, error)
            if path is None:
                raise
            note = failures.raises(error)
            self.failure = {path: Mark("failed", note)}
            advice = way_round(source_map.applies[path], error)
            raise failures.call_error(source_map, path, note, error, advice) from error
        self.seen[signature(inputs, self._static)] = None
        # A random generator's state is a dict, and stays in JAX.
        return [np.array(each) if isinstance(each, jax.Array) else each for each in outputs or ()]


class InspectedJAXLinker(OwnLinker, JAXLinker):  # type: ignore[misc]
    """Holds the device's name, because a device cannot be pickled."""

    def __init__(self, device: object = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        wanted = settings.device if device is None else device
        self.device = None if wanted is None else str(wanted)
        _device_named(self.device)

    def program(self, input_storage: Any, storage_map: Any) -> Program:
        fgraph, device = self.fgraph, _device_named(self.device)
        try:
            with jax.default_device(device):
                function = self.fgraph_convert(
                    fgraph, input_storage=input_storage, storage_map=storage_map
                )
        except Exception as error:
            marks = failures.unconvertible(Graph.of(fgraph), convert_alone)
            if not marks:
                raise
            advice = FallBackOnTorch(None)
            raise failures.conversion_error(map_source(fgraph), marks, "JAX", advice) from error
        return Program(fgraph, self.jit_compile(function), self.scalar_shape_inputs, device)

    def __repr__(self) -> str:
        return f"InspectedJAXLinker(device={self.device!r})"
