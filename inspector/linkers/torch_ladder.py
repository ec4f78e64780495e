"""The stages that `check` climbs for a function on the PyTorch linker."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from inspector.errors import InspectorError
from inspector.fx import backends
from inspector.linkers import failures, functions, generated, reference, torch_steps, torch_stock
from inspector.linkers.checking import SLACK, Culprit, Rung
from inspector.linkers.functions import Function
from inspector.linkers.graphs import Graph
from inspector.linkers.tensors import to_array
from inspector.linkers.torch_code import sizes_from_data, with_own_code
from inspector.linkers.torch_linker import Options, Program

_BACKENDS = {"eager": "dynamo", "aot_eager": "aten", "inductor": "inductor"}


def rungs(fn: Function, notes: list[str]) -> list[Rung]:
    copies = _Copies(fn, notes)
    backend = copies.options.backend
    if isinstance(backend, str) and backend in _BACKENDS:
        stages = list(_BACKENDS.items())[: list(_BACKENDS).index(backend) + 1]
    else:
        stages = [("eager", "dynamo"), (backend, "backend")]
    return [
        Rung("funcified", partial(copies.run, None), copies.blame_conversion),
        *(
            Rung(
                stage,
                partial(copies.run, each),
                partial(copies.blame_compiler, each),
                copies.built_a_graph,
            )
            for each, stage in stages
        ),
    ]


class _Copies:
    """Runs copies of a function's code, on our linker or on the stock one."""

    def __init__(self, fn: Function, notes: list[str]) -> None:
        self.fn, self.notes = fn, notes
        self._graphs = 0
        self.graph = Graph.of(fn.maker.fgraph)
        self.ours: Program | None = fn.vm.jit_fn if functions.is_ours(fn) else None
        self.options = self.ours.options if self.ours else Options(torch.device("cpu"))
        if self.options.device.type == "meta":
            raise InspectorError(
                f"`{functions.name(fn)}` runs on `meta`, which has no values to check."
            )

    def _program(self, ours: Program, backend: Any) -> Program:
        program = Program(
            self.fn.maker.fgraph, replace(self.options, backend=backend), ours.fallbacks
        )
        program.on_trial = ours.on_trial
        return program

    def built_a_graph(self) -> bool:
        return self._graphs > 0

    def _counting(self, backend: Any) -> Any:
        def counted(module: Any, examples: Any) -> Any:
            compiled = backends.find(backend)(module, examples)
            self._graphs += 1
            return compiled

        self._graphs = 0
        return counted

    def run(self, backend: Any, inputs: list[Any]) -> Any:
        backend = backend and self._counting(backend)
        gpus = [self.options.device] if self.options.device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus):
            if self.ours:
                return self._program(self.ours, backend)(inputs)
            function = with_own_code(functions.source_function(self.fn))
            try:
                return torch_stock.run(self.fn, function, inputs, backend)
            finally:
                if backend is not None and _was_split(function):
                    self._note(
                        "The graph has breaks, after which the stock linker's functors are "
                        "compiled on their own. They may have gained cache entries."
                    )

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _eager(self, inputs: Sequence[Any]) -> tuple[Any, list[Any], dict[int, str]]:
        """Uncompiled code, the tensors to call it with, and its nodes that fall back."""
        if self.ours is None:
            return functions.source_function(self.fn), torch_stock.tensors(inputs), {}
        program = self._program(self.ours, None)
        return program.fn, program.tensors(inputs), program.fallbacks

    def blame_conversion(self, inputs: list[Any]) -> Culprit | None:
        try:
            function, tensors, skip = self._eager(inputs)
            device = self.options.device
            found = torch_steps.disagreements(function, self.graph, tensors, device, skip)
        except Exception:
            return None
        return next((((index,), note) for index, note in found.items()), None)

    def blame_compiler(self, backend: Any, inputs: list[Any]) -> Culprit | None:
        """Compiles code that returns every node's results, and compares them with eager's."""
        function, tensors, _ = self._eager(inputs)
        exposing = _exposing(function)
        stock = None if self.ours else self.fn.vm.jit_fn
        with torch.random.fork_rng(devices=[]), torch_stock.functors_in_place(stock):
            expected = exposing(*tensors)
            try:
                with sizes_from_data():
                    compiled = torch.compile(
                        exposing, backend=backend, dynamic=self.options.dynamic
                    )
                    actual = compiled(*tensors)
            except Exception as error:
                lines = [each.line for each in generated.Listing.of(function).statements]
                file = function.__code__.co_filename
                hits = [n for name, n in failures.frames_of(error) if name == file and n in lines]
                return ((lines.index(hits[-1]),), failures.raises(error)) if hits else None
        for index, node in enumerate(self.graph.nodes):
            for got, wanted in zip(actual[index], expected[index], strict=True):
                values = not reference.has_arbitrary_values(node)
                problem = reference.difference(
                    to_array(got), to_array(wanted), values=values, slack=SLACK, via=node.inputs
                )
                if problem:
                    return (index,), problem
        return None


def _exposing(function: Any) -> Any:
    listing = generated.Listing.of(function)
    results = ", ".join(f"[{', '.join(each.targets)}]" for each in listing.statements)
    source = f"{listing.source.rpartition('return')[0]}return [{results}]"
    namespace = dict(function.__globals__)
    exec(compile(source, listing.file, "exec"), namespace)
    return with_own_code(namespace[function.__name__])


def _was_split(function: Any) -> bool:
    """Dynamo leaves the functions that resume after a break among the code's globals."""
    return any(name.startswith("__resume_at") for name in function.__globals__)
