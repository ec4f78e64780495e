"""The stages that `check` tries for a function on the PyTorch linker."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from inspector.devices import random_state_restored
from inspector.errors import InspectorError
from inspector.pytensor import failures, functions, generated, reference
from inspector.pytensor.check import Culprit, StageRunner
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Graph
from inspector.pytensor.torch import stepping, stock
from inspector.pytensor.torch.code import sizes_from_data, with_own_code
from inspector.pytensor.torch.linker import Options, Program
from inspector.pytensor.torch.tensors import to_array
from inspector.rerun.isolation import apart
from inspector.tracing import backends


def stage_runners(fn: Function) -> list[StageRunner]:
    copies = _Copies(fn)
    backend = copies.options.backend
    name = backend if backend in ("eager", "aot_eager", "inductor") else "backend"
    runners = [StageRunner("funcified", partial(copies.run, None), copies.blame_conversion)]
    for stage, each in backends.by_stage(name, backend).items():
        run, blame = partial(copies.run, each), partial(copies.blame_compiler, each)
        runners.append(StageRunner(stage, run, blame, copies.built_a_graph))
    return runners


class _Copies:
    """Runs copies of a function's code, on our linker or on the stock one."""

    def __init__(self, fn: Function) -> None:
        self.fn = fn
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
            compiled = backend(module, examples)
            self._graphs += 1
            return compiled

        self._graphs = 0
        return counted

    def run(self, backend: Any, inputs: list[Any]) -> Any:
        backend = backend and self._counting(backend)
        with random_state_restored(), apart():
            if self.ours:
                return self._program(self.ours, backend)(inputs)
            function = with_own_code(functions.source_function(self.fn))
            return stock.run(self.fn, function, inputs, backend)

    def _eager(self, inputs: Sequence[Any]) -> tuple[Any, list[Any], dict[int, str]]:
        """Uncompiled code, the tensors to call it with, and its nodes that fall back."""
        if self.ours is None:
            return functions.source_function(self.fn), stock.tensors(inputs), {}
        program = self._program(self.ours, None)
        return program.fn, program.tensors(inputs), program.fallbacks

    def blame_conversion(self, inputs: list[Any]) -> Culprit | None:
        try:
            function, tensors, skip = self._eager(inputs)
            device = self.options.device
            found = stepping.disagreements(function, self.graph, tensors, device, skip)
        except Exception:
            return None
        return next((((index,), note) for index, note in found.items()), None)

    def blame_compiler(self, backend: Any, inputs: list[Any]) -> Culprit | None:
        """Compiles code that returns every node's results, and compares them with eager's."""
        function, tensors, _ = self._eager(inputs)
        exposing = _exposing(function)
        runner = None if self.ours else self.fn.vm.jit_fn
        with random_state_restored(), apart(), stock.functors_in_place(runner):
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
        rounding = reference.Rounding(self.graph, inputs)
        for index, node in enumerate(self.graph.nodes):
            for output, got, eager in zip(
                node.outputs, actual[index], expected[index], strict=True
            ):
                values, wanted = not reference.has_arbitrary_values(node), to_array(eager)
                noises = rounding.noises(output, wanted)
                problem = reference.difference(
                    to_array(got), wanted, values=values, via=node.inputs, noises=noises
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
