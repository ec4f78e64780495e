"""The value of every node, in eager mode, compiled and in float64, and where they part."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch

from inspector.checking.reference import Reference
from inspector.checking.subject import Build
from inspector.model import Accuracy, Compilation, Spread
from inspector.ops import writes
from inspector.rerun import lockstep
from inspector.rerun.accuracy import deviation
from inspector.rerun.departures import Reruns, as_array
from inspector.rerun.float64 import Float64, is_plain
from inspector.rerun.jitter import Jitter
from inspector.rerun.runs import fingerprint
from inspector.rerun.tolerance import RERUNS

#: The number of a graph in order of compilation, and the name of one of its nodes.
Place = tuple[int, str]
_Values = list[tuple[Place, torch.Tensor]]
_BINS = 24


class Intermediates:
    """Compiles again with every value as an output. That changes fusion, and can hide a fault."""

    def __init__(self, reference: Reference, stage: str, graphs: list[Compilation]) -> None:
        self._reference, self._subject = reference, reference.subject
        self._stage, self._graphs = stage, graphs
        #: The nodes that write in place. An extra output of one can itself go wrong.
        self.writing: set[Place] = set()
        self._plain = self._exposed(self._subject.first)
        self._jittered = cache(
            lambda seed: self._exposed(self._subject.first, partial(Jitter, seed))
        )
        if lockstep.is_joined():
            _ = self._wide, *map(self._jittered, range(RERUNS))

    @cached_property
    def _wide(self) -> _Values:
        try:
            return self._exposed(self._subject.first, Float64)
        except Exception:
            return []  # The reference has a note on why float64 cannot run.

    @cached_property
    def _pairs(self) -> list[tuple[Place, torch.Tensor, torch.Tensor]]:
        pairs = []
        compiled = self._exposed(self._stage)
        for (place, wanted), (other, got) in zip(self._plain, compiled, strict=False):
            if place != other:
                break
            pairs.append((place, wanted, got))
        return pairs

    def first_unknown(self) -> Place | None:
        """The first value that eager mode never has, for a fault of the first stage itself."""
        seen = self._reference.sandbox.eager(self._subject.target.fn, fingerprints=True).seen
        return next((at for at, value in self._plain if fingerprint(value) not in seen), None)

    def first_wrong(self) -> Place | None:
        return next((place for place, found in self._compared() if found.how), None)

    def first_improved(self) -> Place | None:
        """Where eager goes off. If its operand has underflowed, that is the place."""
        place = next((place for place, found in self._compared() if found.improvement), None)
        lost = {
            at
            for (at, eager), (_, true) in zip(self._plain, self._wide, strict=False)
            if is_plain(eager) and eager.shape == true.shape and ((eager == 0) & (true != 0)).any()
        }
        while place:
            operands = self._graphs[place[0]].stages[self._subject.first].node(place[1]).inputs
            if not (earlier := [(place[0], n) for n in operands if (place[0], n) in lost]):
                break
            place = earlier[0]
        return place

    def accuracies(self, marked: Place | None) -> Iterator[Accuracy]:
        for (place, wanted, got), (_, true) in zip(self._pairs, self._wide, strict=False):
            if is_plain(wanted) and wanted.numel() and wanted.shape == got.shape == true.shape:
                node = self._graphs[place[0]].stages[self._subject.first].node(place[1])
                sides = as_array(wanted), as_array(got)
                eager, compiled = (deviation(each, as_array(true)) for each in sides)
                about = node.op, node.location, place == marked
                yield Accuracy(node.name, eager, compiled, *about, spreads=_spreads(sides))

    def _compared(self) -> Iterator[tuple[Place, Any]]:
        runs = Reruns(lambda: map(self._jittered, range(RERUNS)), lambda: [self._wide])
        for index, (place, wanted, got) in enumerate(self._pairs):
            reruns = runs.mapped(partial(_values_at, index))
            yield place, self._reference.comparer.compare_value(wanted, got, reruns)

    def _exposed(
        self, stage: str, mode: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> _Values:
        values: _Values = []
        built: list[Any] = []

        def spying(module: torch.fx.GraphModule, inputs: Any) -> Any:
            number = len(built)
            self.writing.update((number, n.name) for n in module.graph.nodes if writes.writes(n))
            names = _expose(module)
            compiled = self._subject.backends[stage](module, inputs)
            built.append(compiled)

            def run(*inputs: Any) -> Any:
                with mode() as active:
                    outputs = compiled(*inputs)
                count = len(outputs) - len(names)
                for name, value in zip(names, outputs[count:], strict=True):
                    if value is not None:
                        wide = active.of(value) if isinstance(active, Float64) else value
                        values.append(((number, name), wide))
                return outputs[:count]

            return run

        with Build(self._subject, spying) as build, build.in_use() as compiled:
            self._reference.sandbox.compiled(compiled, gradients=False)
        return values


def _values_at(index: int, runs: Any) -> Iterator[torch.Tensor]:
    return (value for run in runs for _, value in run[index : index + 1])


def _spreads(sides: tuple[Any, ...]) -> tuple[Spread, ...]:
    arrays = [(abs(e) if np.iscomplexobj(e) else e).astype(np.float64) for e in sides]
    finite = [each[np.isfinite(each)] for each in arrays]
    ends = [(each.min(), each.max()) if each.size else (np.nan, np.nan) for each in finite]
    known = [end for pair in ends for end in pair if not np.isnan(end)] or [0.0]
    low, width = min(known), max(known) - min(known) or 1.0
    return tuple(
        Spread(
            float(pair[0]),
            float(pair[1]),
            int(np.isnan(whole).sum()),
            int(np.isinf(whole).sum()),
            tuple(np.histogram((part - low) / width, _BINS, (0, 1))[0].tolist()),
        )
        for pair, whole, part in zip(ends, arrays, finite, strict=True)
    )


def _snapshot(value: Any) -> torch.Tensor | None:
    return value.detach().clone() if isinstance(value, torch.Tensor) else None


def _expose(module: torch.fx.GraphModule) -> list[str]:
    """Adds a copy of each node's value to the outputs, and returns the names of those nodes."""
    graph = module.graph
    snapshots = {}
    for node in list(graph.nodes):
        if node.op.startswith("call_") and "empty" not in node.name:
            written = [write.target for write in writes.writes(node)]
            with graph.inserting_after(node):
                snapshots[node.name] = graph.call_function(_snapshot, ((*written, node)[0],))
    output = graph.output_node()
    output.args = ((*output.args[0], *snapshots.values()),)
    module.recompile()
    return list(snapshots)
