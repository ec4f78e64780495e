"""Generating a graph's Python function with PyTensor's conversions, sharing nothing with others."""

import builtins
import itertools
import keyword
import unicodedata
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import pytensor
import torch
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.link.utils import fgraph_to_python

from inspector.compat.torch import entries, private
from inspector.observe.functions import copy_function
from inspector.pytensor import failures, generated, graphs
from inspector.pytensor.graphs import Apply, Graph, Variable
from inspector.pytensor.reference import Perform
from inspector.pytensor.torch import placement
from inspector.pytensor.torch.conversions import convert
from inspector.pytensor.torch.tensors import to_array, to_tensor

_HELPERS = ("indices_from_subtensor", "unflatten_index_variables", "check_negative_steps")
_serial = itertools.count(1)


def sizes_from_data() -> Any:
    """A context in which dynamo traces through operations whose sizes depend on data."""
    return private.patch_dynamo(capture_dynamic_output_shape_ops=True)


def convert_alone(node: Apply) -> object:
    """The conversion of one node, apart from its graph."""
    return convert(node.op, node, storage_map={})


class Performed:
    """A node that runs outside torch, through its `perform`."""

    def __init__(self, node: Apply, devices: list[Any]) -> None:
        self.perform = Perform(node)
        self.devices = devices
        #: On `meta` there is nothing to compute with, so these results are given beforehand.
        self.prepared: list[Any] | None = None

    def run(self, *operands: Any) -> Any:
        results = self.prepared or self.perform([to_array(each) for each in operands])
        tensors = tuple(map(to_tensor, results, self.devices))
        return tensors[0] if len(tensors) == 1 else tensors


class Code:
    """The generated function of a graph on a device.

    `fallbacks` says which nodes run through `perform`, by index, and why. It gains the nodes
    whose conversion fails.
    """

    def __init__(self, fgraph: Any, device: Any, fallbacks: Mapping[int, str]) -> None:
        self.graph = Graph.of(fgraph)
        self.fallbacks = dict(fallbacks)
        self.performed: dict[int, Performed] = {}
        self._device = None if device.type == "cpu" else device
        self._index = {node: index for index, node in enumerate(self.graph.nodes)}
        self._names = _Identifiers()
        self._constants: dict[str, Any] = {}
        self._host = placement.on_host(self.graph) if self._device else set()
        self._converting: list[Apply] = []
        self._inner_hosts: dict[Apply, set[Variable]] = {}
        #: Where each input goes; None for the CPU.
        self.input_devices = [self._home(each, self._host) for each in self.graph.inputs]
        for variable in self.graph.inputs:
            self._names(variable)
        self._note_constants(self.graph.outputs, self._host)
        self.function = fgraph_to_python(
            fgraph,
            self._convert,
            order=self.graph.nodes,
            fgraph_name="pytorch_funcified_fgraph",
            unique_name=self._names,
            conversion_func=self._convert,
        )
        for function in generated.family(self.function):
            self._isolate(function)

    def _home(self, variable: Variable, host: set[Variable]) -> Any:
        return None if variable in host else self._device

    def _note_constants(self, variables: list[Variable], host: set[Variable]) -> None:
        for each in variables:
            # Scalars stay NumPy numbers, as the conversions expect.
            if isinstance(each, Constant) and isinstance(each.data, np.ndarray):
                self._constants[self._names(each)] = to_tensor(each.data, self._home(each, host))

    def _convert(self, op: Any, node: Apply, **kwargs: Any) -> Any:
        """PyTensor calls this for every node, also for those of inner graphs."""
        outermost = not self._converting
        host = self._host if outermost else self._inner_host(self._converting[-1])
        self._note_constants(node.inputs, host)
        index = self._index[node] if outermost else None
        functor = None
        if index not in self.fallbacks:
            self._converting.append(node)
            try:
                functor = placement.with_numbers(convert(op, node, **kwargs), node)
            except Exception as error:
                if index is None:
                    raise
                self.fallbacks[index] = failures.refusal(error)
            finally:
                self._converting.pop()
        if functor is not None:
            placed = placement.place(functor, node, host, self._device) if self._device else functor
            functor = _own_copy(placed, {})
        elif index is not None:
            homes = [self._home(each, host) for each in node.outputs]
            self.performed[index] = Performed(node, homes)
            functor = torch.compiler.disable(self.performed[index].run)
        self._names.suggest(functor, graphs.op_name(node))
        return functor

    def _inner_host(self, outer: Apply) -> set[Variable]:
        if self._device is None or not isinstance(outer.op, OpFromGraph):
            return set()
        if outer not in self._inner_hosts:
            self._inner_hosts[outer] = placement.on_host(Graph.of(outer.op.fgraph))
        return self._inner_hosts[outer]

    def _isolate(self, function: Any) -> None:
        namespace, code = function.__globals__, function.__code__
        # Given a module's name, dynamo looks for the function's globals in that module.
        namespace.pop("__name__", None)
        namespace.update({n: self._constants[n] for n in code.co_names if n in self._constants})
        function.__code__ = code.replace(co_name=code.co_name + _suffix())
        if not getattr(pytensor.config, "generated_src_dir", None):
            weakref.finalize(function, Path(code.co_filename).unlink, missing_ok=True)


def _suffix() -> str:
    """Dynamo remembers which sizes changed by a function's file, line and name."""
    return f"_{next(_serial)}"


def with_own_code(function: Any) -> Any:
    """A copy of a generated function that shares neither cache entries nor shape history."""
    namespace = {
        name: value
        for name, value in function.__globals__.items()
        if not name.startswith((entries.RESUME, entries.GRAPH))
    }
    return copy_function(function, suffix=_suffix(), namespace=namespace)


def _own_copy(functor: Any, copies: dict[int, Any]) -> Any:
    """Copies a functor and those that it closes over, each with code of its own.

    After a graph break dynamo compiles a functor as a frame, and keeps the entries with its
    code. Shared code would have every function in the process draw on one recompile limit.
    """
    if not isinstance(functor, FunctionType) or "__source__" in vars(functor):
        return functor
    if str(functor.__globals__.get("__name__")).partition(".")[0] == "torch":
        return functor
    if id(functor) not in copies:
        copies[id(functor)] = functor
        namespace, enclosed = _own_globals(functor, copies), partial(_own_copy, copies=copies)
        copy = copy_function(functor, suffix=_suffix(), namespace=namespace, enclosed=enclosed)
        copies[id(functor)] = copy
    return copies[id(functor)]


def _own_globals(functor: FunctionType, copies: dict[int, Any]) -> dict[str, Any]:
    """The conversions of indexing break the graph in helpers, which then become frames too."""
    namespace = functor.__globals__
    helpers = {
        name: _own_copy(namespace[name], copies)
        for name in functor.__code__.co_names
        if name in _HELPERS and name in namespace
    }
    if not helpers:
        return namespace
    return {name: value for name, value in (namespace | helpers).items() if name != "__name__"}


class _Identifiers:
    """Names for generated code: the user's where Python allows them, and never one twice."""

    def __init__(self) -> None:
        self._taken = graphs.Names()
        self._given: dict[Any, str] = {}

    def suggest(self, thing: Callable[..., Any] | None, wanted: str) -> None:
        if thing not in self._given:
            self._given[thing] = self._taken.take(_identifier(wanted))

    def __call__(self, thing: Any, force_unique: bool = False) -> str:
        if thing not in self._given or force_unique:
            self._given[thing] = self._taken.take(_identifier(_wanted(thing)))
        return self._given[thing]


def _wanted(variable: Variable) -> str:
    if name := getattr(variable, "name", None):
        return str(name)
    if owner := getattr(variable, "owner", None):
        return graphs.snake_case(graphs.op_name(owner))
    return "constant" if isinstance(variable, Constant) else "operand"


def _identifier(wanted: str) -> str:
    # Python normalizes identifiers, and dynamo keeps names of its own under leading underscores.
    letters = unicodedata.normalize("NFKC", wanted)
    name = "".join(each if f"a{each}".isidentifier() else "_" for each in letters).strip("_")
    if not name.isidentifier():
        name = f"v_{name}"
    return f"{name}_" if keyword.iskeyword(name) or hasattr(builtins, name) else name
