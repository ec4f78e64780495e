"""What our two linkers share."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from pytensor.link.basic import JITLinker


class OwnLinker(JITLinker):  # type: ignore[misc]
    """Links a graph to a program that explains its own failures."""

    def program(self, input_storage: Any, storage_map: Any) -> Callable[[Sequence[Any]], Any]:
        """A callable from the values of the graph's inputs to those of its outputs."""
        raise NotImplementedError

    def accept(self, fgraph: Any, no_recycling: Any = None, profile: Any = None) -> Any:
        # For a second graph, the base class makes a new linker without our options.
        linker = self
        if self.fgraph is not None and self.fgraph is not fgraph:
            linker = copy(self)
        linker.fgraph, linker.no_recycling = fgraph, no_recycling or []
        return linker

    fgraph: Any

    def create_jitable_thunk(
        self, compute_map: Any, order: Any, input_storage: Any, outputs: Any, storage_map: Any
    ) -> tuple[list[Any], list[Any], Any]:
        """The base class's thunk blames any error on the node of the first output."""
        program = self.program(input_storage, storage_map)
        input_cells = self.create_thunk_inputs(storage_map)
        output_cells = [storage_map[each] for each in self.fgraph.outputs]

        def thunk() -> None:
            results = program([cell[0] for cell in input_cells])
            for cell, result in zip(output_cells, results):  # noqa: B905 (strict costs time)
                cell[0] = result

        vars(thunk).update(inputs=input_cells, outputs=output_cells, lazy=False)
        return [thunk], [each.owner for each in self.fgraph.outputs if each.owner][:1], program
