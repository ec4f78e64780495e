"""Generating a graph's Python function with its conversions, sharing nothing with others."""

import builtins
import itertools
import keyword
import unicodedata
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import pytensor
import torch
from pytensor.compile.mode import PYTORCH
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.link.pytorch.dispatch import pytorch_funcify
from pytensor.link.utils import fgraph_to_python
from pytensor.tensor.random.type import RandomType

from inspector.compat.torch import entries, private
from inspector.observe.functions import copy_function
from inspector.pytensor import failures, generated, graphs
from inspector.pytensor.graphs import Apply, Graph, Variable
from inspector.pytensor.reference import Perform
from inspector.pytensor.torch import numbers
from inspector.pytensor.torch.conversions.base import Functor, conversion_of, dtype_of, positions
from inspector.pytensor.torch.numbers import adapted
from inspector.pytensor.torch.tensors import from_number, to_array, to_seed, to_tensor

_CONVERSIONS = "inspector.pytensor.torch.conversions"
_serial = itertools.count(1)


def sizes_from_data() -> Any:
    """A context in which dynamo traces through operations whose sizes depend on data."""
    return private.patch_dynamo(capture_dynamic_output_shape_ops=True)


def stock_conversion(node: Apply) -> object:
    """PyTensor's conversion of one node, apart from its graph."""
    return pytorch_funcify(node.op, node=node, storage_map={})


class Performed:
    """A node that runs outside torch, through its `perform`."""

    def __init__(self, node: Apply, device: Any) -> None:
        self.perform = Perform(node)
        self.device = device
        #: On `meta` there is nothing to compute with, so these results are given beforehand.
        self.prepared: list[Any] | None = None

    def run(self, *operands: Any) -> Any:
        results = self.prepared or self.perform([to_array(each) for each in operands])
        tensors = tuple(to_tensor(each, self.device) for each in results)
        return tensors[0] if len(tensors) == 1 else tensors


class Code:
    """The generated function of a graph on a device.

    `fallbacks` says which nodes run through `perform`, by index, and why. It gains the nodes
    whose conversion fails. With `draws`, random variables draw in torch.
    """

    def __init__(self, fgraph: Any, device: Any, fallbacks: Mapping[int, str], draws: bool) -> None:
        self.graph = graph = Graph.of(fgraph)
        self.device, self.fallbacks = device, dict(fallbacks)
        self.draws = draws and any(
            "RandomVariable" in graphs.op_classes(each) and conversion_of(each.op)
            for each in graphs.every_node(graph)
        )
        self.performed: dict[int, Performed] = {}
        self._index = {node: index for index, node in enumerate(graph.nodes)}
        self._names = _Identifiers()
        self._constants: dict[str, Any] = {}
        #: For the graph being converted and those around it, the values that are Python numbers.
        self._numbers: list[set[Variable]] = []
        given = numbers.inputs_read_as_numbers(graph)
        #: What makes each input into the value that the function takes.
        self.readers = [self._reader(each, each in given) for each in graph.inputs]
        #: True if they are all plain tensors on the CPU.
        self.takes_tensors = not (given or self.draws) and device.type == "cpu"
        for variable in graph.inputs:
            self._names(variable)
        self.function = self._generate(fgraph, given, {graph.nodes[n] for n in fallbacks})
        for function in generated.family(self.function):
            self._isolate(function)

    def _reader(self, variable: Variable, is_number: bool) -> Callable[[Any], Any]:
        if self.draws and isinstance(variable.type, RandomType):
            return to_seed
        return (
            (lambda v: np.asarray(v).item())
            if is_number
            else partial(to_tensor, device=self.device)
        )

    def _generate(self, fgraph: Any, given: list[Variable], apart: Container[Apply] = ()) -> Any:
        graph = Graph.of(fgraph)
        for each in (*graph.outputs, *(v for node in graph.nodes for v in node.inputs)):
            if isinstance(each, Constant):
                self._constants[self._names(each)] = self._reader(each, False)(each.data)
        self._numbers.append(numbers.held_as_numbers(graph, given, apart))
        try:
            return fgraph_to_python(
                fgraph,
                self._convert,
                order=graph.nodes,
                fgraph_name="pytorch_funcified_fgraph",
                unique_name=self._names,
            )
        finally:
            self._numbers.pop()

    def is_number(self, variable: Variable) -> bool:
        if isinstance(variable, Constant):
            return numbers.can_be_number(variable)
        return variable in self._numbers[-1]

    def inner(self, fgraph: Any, numbers: Sequence[bool] = (), rewrite: bool = True) -> Functor:
        # Before PyTensor 3.4, inner graphs can change, and each linker rewrites them.
        if rewrite and isinstance(fgraph, FunctionGraph):
            PYTORCH.optimizer(fgraph)
        given = [each for each, flag in zip(fgraph.inputs, numbers, strict=False) if flag]
        returned = [each for each in given if each in fgraph.outputs]
        function = self._generate(fgraph, [each for each in given if each not in returned])
        changes = {list(fgraph.inputs).index(each): self._to_tensor(each) for each in returned}
        return adapted(function, changes)

    def _to_tensor(self, variable: Variable) -> Callable[[Any], Any]:
        dtype, device = dtype_of(variable), self.device
        return lambda value: from_number(value, dtype, device)

    def _functor(self, node: Apply) -> Functor:
        """It takes each operand in the form in which the generated code has it."""
        conversion, taken = conversion_of(node.op), set[int]()
        if self._numbers and node.outputs[0] in self._numbers[-1]:
            functor = numbers.on_numbers(node)
            taken = set() if numbers.measures(node) else set(range(len(node.inputs)))
        elif conversion:
            functor = conversion.make(node.op, node, self)
            taken = positions(conversion.reads, node) | positions(conversion.accepts, node)
        else:
            functor = self._stock(node)
        read = positions(conversion.reads, node) if conversion else set()
        changes: dict[int, Callable[[Any], Any]] = {}
        for index, each in enumerate(node.inputs):
            if not isinstance(each, Constant):
                if index not in taken and self.is_number(each):
                    changes[index] = self._to_tensor(each)
            elif index in read or (index in taken and self.is_number(each)):
                changes[index] = _always(numbers.value_of(each))
        assert functor is not None
        return adapted(functor, changes)

    def _stock(self, node: Apply) -> Functor:
        options = {"unique_name": self._names, "conversion_func": self._convert}
        functor, name = (
            pytorch_funcify(node.op, node=node, storage_map={}, **options),
            str(self.device),
        )

        # A conversion that is not ours may create tensors.
        def on_device(*operands: Any) -> Any:
            with torch.device(name):
                return functor(*operands)

        return functor if name == "cpu" else on_device

    def _convert(self, op: Any, node: Apply, **_: Any) -> Any:
        """PyTensor calls this for every node, also for those of inner graphs."""
        index = self._index.get(node) if len(self._numbers) == 1 else None
        functor = None
        if index not in self.fallbacks:
            try:
                # A wrapper of its own, since each statement needs a name for its functor.
                functor = _own_copy(_calling(self._functor(node)), {})
                functor.gives_numbers = node.outputs[0] in self._numbers[-1]
            except Exception as error:
                if index is None:
                    raise
                self.fallbacks[index] = failures.refusal(error)
        if functor is None and index is not None:
            self.performed[index] = Performed(node, self.device)
            functor = torch.compiler.disable(self.performed[index].run)
        self._names.suggest(functor, graphs.op_name(node))
        return functor

    def convert_alone(self, node: Apply) -> object:
        """The conversion of one node, apart from its graph."""
        self._numbers += [set(), set()]
        try:
            return self._functor(node)
        finally:
            del self._numbers[-2:]

    def _isolate(self, function: Any) -> None:
        namespace, code = function.__globals__, function.__code__
        # Given a module's name, dynamo looks for the function's globals in that module.
        namespace.pop("__name__", None)
        namespace.update({n: self._constants[n] for n in code.co_names if n in self._constants})
        function.__code__ = code.replace(co_name=code.co_name + _suffix())
        if not getattr(pytensor.config, "generated_src_dir", None):
            weakref.finalize(function, Path(code.co_filename).unlink, missing_ok=True)


def _always(value: Any) -> Callable[[Any], Any]:
    return lambda _: value


def _calling(functor: Functor) -> Any:
    is_own = isinstance(functor, FunctionType) and functor.__closure__ and not vars(functor)
    return functor if is_own else lambda *operands: functor(*operands)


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
    """A conversion may break the graph in a helper, which then becomes a frame too."""
    namespace = functor.__globals__
    helpers = {
        name: _own_copy(namespace[name], copies)
        for name in functor.__code__.co_names
        if type(namespace.get(name)) is FunctionType
        and namespace[name].__module__.startswith(_CONVERSIONS)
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
