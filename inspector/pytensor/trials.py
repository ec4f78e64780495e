"""A PyTensor function with and without its compiler, for `profile`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from inspector.errors import InspectorError
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.pytensor import functions
from inspector.pytensor.functions import Function
from inspector.rerun import random_state
from inspector.rerun.profile.trials import Call, Trials


def of_function(fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trials:
    """Eager is the same generated code, run by torch or by JAX one operation at a time."""
    on_torch, name = functions.target(fn) == "torch", functions.name(fn)
    functions.bind(fn, args, kwargs)
    if on_torch:
        import torch

        uncompiled: Any = partial(torch.compiler.set_stance, "force_eager")
    else:
        import jax

        uncompiled = jax.disable_jit

    @contextmanager
    def trial(mode: Callable[[], AbstractContextManager[Any]]) -> Iterator[Call]:
        pairs = zip(fn.maker.inputs, fn.input_storage, strict=True)
        updated = [cell.storage for spec, cell in pairs if spec.update is not None]
        before = [cell[0] for cell in updated]
        own_args, own_kwargs = deepcopy((args, kwargs))
        try:
            for cell in updated:
                cell[0] = deepcopy(cell[0])
            with random_state.restored(), mode():
                yield lambda: _finished(fn(*own_args, **own_kwargs))
        finally:
            for cell, value in zip(updated, before, strict=True):
                cell[0] = value

    try:
        with hub.muted(), trial(uncompiled) as call:
            call()
    except Exception as error:
        reason = error_text(error, lines=3)
        raise InspectorError(
            f"{name} raises uncompiled, so it cannot be timed: {reason}"
        ) from error
    lines = {at: node.location for at, node in functions.source_map(fn).lines.items()}
    return Trials(
        name,
        partial(trial, nullcontext),
        partial(trial, uncompiled),
        repeats=True,
        lines=lines,
        uses_torch=on_torch,
    )


def _finished(results: Any) -> Any:
    """JAX returns before it has computed."""
    return [np.asarray(each) for each in (results if isinstance(results, list) else [results])]
