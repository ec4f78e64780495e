"""Running the code of a stock `mode="PYTORCH"` function aside, as its own linker would."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from copy import copy
from typing import Any

import pytensor.link.utils
import torch
from pytensor.link.pytorch.dispatch import pytorch_typify

from inspector.observe.patches import overlaid
from inspector.pytensor import functions
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Graph
from inspector.pytensor.torch import code as torch_code
from inspector.pytensor.torch import stepping


def tensors(inputs: Sequence[Any]) -> list[Any]:
    return [pytorch_typify(each) for each in inputs]


def find_fault(fn: Function, inputs: Sequence[Any], error: Exception) -> stepping.Fault | None:
    try:
        operands = tensors(inputs)
    except Exception:
        # The stock linker does not take an input, and the error says so.
        return None
    function, graph = functions.source_function(fn), Graph.of(fn.maker.fgraph)
    return stepping.find_fault(function, graph, operands, functions.source_map(fn), error)


def functors_in_place(runner: Any | None) -> AbstractContextManager[None]:
    """Puts a stock runner's functors where its guards look for them, as it does for a call."""
    functors = {name[1:]: functor for name, functor in getattr(runner, "gen_functors", ())}
    return overlaid(vars(pytensor.link.utils), functors)


def run(fn: Function, function: Any, inputs: Sequence[Any], backend: str | None) -> Any:
    """Runs `function` in the place of the generated one, compiled unless `backend` is None."""
    runner = copy(fn.vm.jit_fn)
    runner.fn = function if backend is None else torch.compile(function, backend=backend)
    # The stock linker set this flag when it built the function, but only on that thread.
    with functors_in_place(runner), torch_code.sizes_from_data():
        return runner(*inputs)
