"""A PyTensor function with and without its compiler, for `profile`."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from inspector.analysis.profiles.backends import with_wins
from inspector.errors import InspectorError
from inspector.model import Journal, Profile
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.profiling.trials import Trials
from inspector.pytensor import backends, functions, history, node_times
from inspector.pytensor.functions import Function
from inspector.pytensor.native import fused_ops, timing
from inspector.pytensor.native_stages import backend_of
from inspector.rerun import random_state
from inspector.rerun.timing import Call, Timer

_NOT_AS_WRITTEN = (
    "It was built outside a recording, so a gradient's time may be on the line that asked for "
    "it, and the other backends were given the graph as rewritten for this one."
)
_BY_NODE = "Eager is the Python backend."


def of_function(
    fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any], wanted: Iterable[str] | None
) -> Trials:
    subject = Subject(fn, args, kwargs, backends.chosen(wanted))
    name = functions.name(fn)
    try:
        with hub.muted(), subject.eager() as call:
            call()
    except Exception as error:
        reason = error_text(error, lines=3)
        raise InspectorError(
            f"{name} raises uncompiled, so it cannot be timed: {reason}"
        ) from error
    lines = {at: node.location for at, node in functions.source_map(fn).lines.items()}
    is_placed = subject.backend == "torch" and functions.is_ours(fn)
    return Trials(
        name,
        subject.compiled,
        subject.eager,
        Timer(str(fn.maker.linker.options.device) if is_placed else "cpu"),
        lines=lines,
        uses_torch=subject.backend == "torch",
        finish=subject.finish,
    )


class Subject:
    def __init__(
        self, fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any], others: list[str]
    ) -> None:
        self.fn, self.arguments, self.others = fn, (args, kwargs), others
        self.inputs = functions.bind(fn, args, kwargs)
        self.backend = functions.target_of(fn.maker.linker) or backend_of(fn)

    @cached_property
    def task(self) -> backends.Task:
        return backends.Task.of(self.fn, self.inputs)

    @cached_property
    def in_python(self) -> Call:
        with warnings.catch_warnings(action="ignore"):
            return self.task.built("python")

    @contextmanager
    def compiled(self) -> Iterator[Call]:
        args, kwargs = deepcopy(self.arguments)
        with functions.updates_undone(self.fn), random_state.restored():
            call = partial(self.fn, *args, **kwargs)
            yield (lambda: _finished(call())) if self.backend == "jax" else call

    @contextmanager
    def eager(self) -> Iterator[Call]:
        """Torch and JAX run the same generated code, one operation at a time."""
        if self.backend not in ("torch", "jax"):
            with random_state.restored():
                yield self.in_python
            return
        with _uncompiled(self.backend), self.compiled() as call:
            yield call

    def finish(self, profile: Profile, journal: Journal) -> None:
        notes = self._add_nodes(profile, journal)
        self._add_backends(profile)
        notes += [_NOT_AS_WRITTEN] * (history.of(self.fn.maker.fgraph) is None)
        profile.note = " ".join(filter(None, notes))

    def _add_nodes(self, profile: Profile, journal: Journal) -> list[str]:
        source_map = functions.source_map(self.fn)
        if self.backend == "torch":
            node_times.add_from_kernels(
                profile, source_map, {c.id: c for c in journal.compilations}
            )
            return [profile.note]
        if self.backend == "jax":
            from inspector.pytensor.jax.timing import by_node

            node_times.add_eager(profile, source_map, by_node(self.fn, self.inputs))
            return [profile.note, "Its lines and Ops are timed uncompiled."]
        with self.compiled() as call, warnings.catch_warnings(action="ignore"):
            timed = timing.by_node(self.fn, call, self.inputs)
            if timed is None:
                return ["Its linker gives no way to time single nodes."]
            inside = fused_ops.measure(self.fn, self.inputs, timed[0])
        node_times.add_measured(profile, source_map, *timed, inside)
        return [_BY_NODE]

    def _add_backends(self, profile: Profile) -> None:
        expected = None
        with suppress(Exception), random_state.restored():
            expected = deepcopy(self.task.built("python")())
        rows = []
        for name in (bar := tqdm(self.others, delay=2, leave=False, disable=None)):
            bar.set_description(f"Building on {name}", refresh=False)
            with self.compiled() as call:
                row = backends.measured(self.task, name, expected, (call, profile.seconds or 0.0))
            if self.is_on(name) and row.compile_seconds is not None:
                # Its own compile has filled the disk cache, so building it again is no fair test.
                compiling = max(row.compile_seconds, profile.compile_seconds)
                row = replace(row, compile_seconds=compiling, seconds=profile.seconds, in_use=True)
            rows.append(row)
        profile.backends = with_wins(rows)

    def is_on(self, backend: str) -> bool:
        if self.backend != "torch":
            return backend == self.backend
        options = getattr(self.fn.maker.linker, "options", None)
        return backend == "torch" and options is not None and options.backend == "inductor"


def _uncompiled(backend: str) -> AbstractContextManager[Any]:
    if backend == "jax":
        import jax

        return jax.disable_jit()  # type: ignore[no-any-return]
    import torch

    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


def _finished(results: Any) -> Any:
    """JAX returns before it has computed."""
    return [np.asarray(each) for each in (results if isinstance(results, list) else [results])]
