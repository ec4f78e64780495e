"""Our PyTorch linker: our conversions, under `torch.compile` with the user's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from pytensor.link.pytorch.linker import PytorchLinker
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.sharedvar import TensorSharedVariable

from inspector.analysis.remedies.base import Remedy
from inspector.analysis.remedies.others import (
    AllowBreaks,
    AllowFallback,
    BypassConversion,
    UseRealDevice,
)
from inspector.observe import hub
from inspector.pytensor import failures, graphs, reference
from inspector.pytensor.graphs import Apply, Graph
from inspector.pytensor.own_linker import OwnLinker
from inspector.pytensor.source_map import Mark, Path, map_source
from inspector.pytensor.torch import code as torch_code
from inspector.pytensor.torch import stepping
from inspector.pytensor.torch.conversions.base import conversion_of
from inspector.pytensor.torch.shared import DeviceCopy
from inspector.pytensor.torch.tensors import to_array, to_generator, to_tensor

# The sizes of these Ops' results depend on the values of their operands.
_SIZED_BY_DATA = {"Nonzero", "Repeat"}


@dataclass(frozen=True)
class Options:
    device: Any
    #: None runs the generated code as it is, which `check` needs.
    backend: Any = "inductor"
    dynamic: bool | None = None
    fullgraph: bool = False
    fallback: bool = False


class Program:
    """A graph ready to run: NumPy in, NumPy out. `fn` is the compiled function, as on stock."""

    def __init__(
        self, fgraph: Any, options: Options, fallbacks: Mapping[int, str] | None = None
    ) -> None:
        self.options = options
        #: The node that the last failed call failed at.
        self.failure: Mapping[Path, Mark] = {}
        #: True until a call has compared every node with its `perform`.
        self.on_trial = options.fallback
        self._fgraph = fgraph
        self._build(fallbacks or {})
        if self.fallbacks and not options.fallback:
            marks = failures.unconvertible(self._code.graph, self._code.convert_alone) or {
                (index,): Mark("failed", reason) for index, reason in self.fallbacks.items()
            }
            raise failures.conversion_error(
                map_source(fgraph), marks, "PyTorch", AllowFallback(None)
            )
        self._sizes_from_data = _may_size_from_data(self._code.graph)
        self._plain = self._code.takes_tensors and not self._sizes_from_data

    def _build(self, fallbacks: Mapping[int, str]) -> None:
        options = self.options
        self._code = torch_code.Code(self._fgraph, options.device, fallbacks, not options.fallback)
        #: The nodes that run through `perform`, by index, each with the reason.
        self.fallbacks = self._code.fallbacks
        # Our conversions are tested on all kinds of values. Any other may be right only on some.
        foreign = {n for n, node in enumerate(self._code.graph.nodes) if _is_foreign(node)}
        self._unproven = foreign - self.fallbacks.keys()
        self.fn, self.draws = self._code.function, self._code.draws
        # On the CPU a tensor shares the array's memory.
        self._readers = [
            DeviceCopy(read) if _is_shared_array(each) and options.device.type != "cpu" else read
            for read, each in zip(self._code.readers, self._fgraph.inputs, strict=True)
        ]
        if options.backend is not None:
            self.fn = torch.compile(
                self.fn,
                backend=options.backend,
                dynamic=options.dynamic,
                fullgraph=options.fullgraph,
            )

    def tensors(self, inputs: Sequence[Any]) -> list[Any]:
        return [read(each) for read, each in zip(self._readers, inputs, strict=True)]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        if self.options.fallback:
            return self._run_leniently(inputs)
        try:
            return self._run(inputs)
        except Exception as error:
            self._explain(error, self._fault(inputs, error))

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        if self._plain:
            outputs = self.fn(*map(to_tensor, inputs)) or ()
        else:
            outputs = self._run_with_care(inputs)
        if self.draws:
            pairs = zip(self._fgraph.outputs, outputs, strict=True)
            outputs = [to_generator(v) if isinstance(o.type, RandomType) else v for o, v in pairs]
        try:
            return [each.numpy() for each in outputs]
        except (AttributeError, TypeError, RuntimeError):
            return self._arrays(inputs, outputs)

    def _run_with_care(self, inputs: Sequence[Any]) -> Any:
        if self.fallbacks and self.options.device.type == "meta":
            self._prepare_fallbacks(inputs)
        if not self._sizes_from_data:
            return self.fn(*self.tensors(inputs)) or ()
        # The stock linker turns this on for good. It costs a tenth of a small call.
        with torch_code.sizes_from_data():
            return self.fn(*self.tensors(inputs)) or ()

    def _arrays(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        arrays = [to_array(each) for each in outputs]
        for variable, array in zip(self._fgraph.outputs, arrays, strict=True):
            if reference.is_array(variable) and not isinstance(array, np.ndarray | np.generic):
                raise TypeError(f"an output is a Python {type(array).__name__}, not a tensor")
        for output, shared in (self._fgraph.update_mapping or {}).items():
            if self.options.device.type == "meta":
                # Shared variables must not be overwritten with values that were never computed.
                arrays[output] = inputs[shared]
            elif isinstance(copy := self._readers[shared], DeviceCopy):
                copy.updated(arrays[output], outputs[output])
        return arrays

    def _prepare_fallbacks(self, inputs: Sequence[Any]) -> None:
        """On `meta`, only a run on the CPU can tell the shapes that `perform` gives."""
        graph = self._code.graph
        with hub.muted():
            values = reference.Evaluate(graph).values(inputs)
        for index, performed in self._code.performed.items():
            outputs = graph.nodes[index].outputs
            performed.prepared = [values[each] for each in outputs if each in values]

    def _run_leniently(self, inputs: Sequence[Any]) -> list[Any]:
        if (self.on_trial or self._unproven) and self.options.device.type != "meta":
            try:
                found = self.disagreements(inputs, None if self.on_trial else self._unproven)
            except stepping.Unperformable as refusal:
                self._explain(refusal.fault.error, refusal.fault)
            except Exception as error:
                self._explain(error, self._fault(inputs, error))
            if found:
                self._build(self.fallbacks | found)
        while True:
            try:
                outputs = self._run(inputs)
            except Exception as error:
                fault = self._fault(inputs, error)
                fixable = fault and fault.avoidable and not self.options.fullgraph
                if fault is None or not fixable or fault.path[0] in self.fallbacks:
                    self._explain(error, fault)
                self._build(self.fallbacks | {fault.path[0]: fault.note})
            else:
                self.on_trial = False
                return outputs

    def disagreements(self, inputs: Sequence[Any], only: set[int] | None) -> dict[int, str]:
        code, tensors = self._code, self.tensors(inputs)
        device, skip = self.options.device, self.fallbacks
        return stepping.disagreements(code.function, code.graph, tensors, device, skip, only)

    def _fault(self, inputs: Sequence[Any], error: Exception) -> stepping.Fault | None:
        code = self._code
        try:
            tensors = self.tensors(inputs)
        except (TypeError, RuntimeError):
            # The device does not take an input, and the error says so.
            return None
        source_map = map_source(self._fgraph, code.function)
        return stepping.find_fault(code.function, code.graph, tensors, source_map, error)

    def _explain(self, error: BaseException, fault: stepping.Fault | None) -> NoReturn:
        if fault is None:
            raise error
        advice: Remedy | None = None
        if self.options.fullgraph and fault.error is error and fault.avoidable:
            advice = AllowBreaks(None)
        elif fault.avoidable and not self.options.fallback:
            advice = BypassConversion(None)
        elif self.options.device.type == "meta":
            advice = UseRealDevice(None)
        source_map = map_source(self._fgraph, self._code.function)
        explained = failures.call_error(source_map, fault.path, fault.note, fault.error, advice)
        self.failure = explained.marks
        raise explained from fault.error


def _is_shared_array(variable: Any) -> bool:
    """A scalar may be read as a Python number, and costs little to send."""
    return isinstance(variable, TensorSharedVariable) and variable.ndim > 0


def _is_foreign(node: Apply) -> bool:
    """Whether it, or a node inside it, has a conversion that is not ours."""
    if not (conversion_of(node.op) or "DeepCopyOp" in graphs.op_classes(node)):
        return True
    inner = graphs.inner_graph(node)
    return inner is not None and any(map(_is_foreign, inner.nodes))


def _may_size_from_data(graph: Graph) -> bool:
    for node in graphs.every_node(graph):
        classes = graphs.op_classes(node)
        indexes = any(name.startswith("Advanced") for name in classes)
        masks = any(getattr(each.type, "dtype", "") == "bool" for each in node.inputs[1:])
        if (indexes and masks) or classes & _SIZED_BY_DATA or _is_foreign(node):
            return True
    return False


class InspectedPytorchLinker(OwnLinker, PytorchLinker):  # type: ignore[misc]
    """Holds only options. What belongs to one function is in its `Program`."""

    def __init__(self, options: Options, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options = options

    def program(self, input_storage: Any, storage_map: Any) -> Program:
        return Program(self.fgraph, self.options)

    def __repr__(self) -> str:
        return f"InspectedPytorchLinker({self.options})"
