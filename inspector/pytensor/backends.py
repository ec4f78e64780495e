"""One graph built and timed on each installed backend."""

import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import cloudpickle
import numpy as np
import pytensor
from pytensor.compile.mode import get_mode
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from inspector.errors import InspectorError
from inspector.model.profiles import Backend
from inspector.observe.values import error_text
from inspector.pytensor import modes, rebuild, reference
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Graph
from inspector.rerun.timing import Call, Paired, Timer, as_trial

#: Each backend, and the mode that chooses it.
MODES = {
    "python": '"FAST_COMPILE"',
    "c": '"CVM"',
    "numba": '"NUMBA"',
    "jax": '"JAX"',
    "torch": "inspector.mode()",
}
_SECONDS = 0.5
# Each backend has its own special functions, and C's digamma is right to only eight digits.
_AGREEMENT = 1e-6


def chosen(wanted: Iterable[str] | None) -> list[str]:
    """By default, all that are installed."""
    built_in = {"python": True, "c": bool(pytensor.config.cxx)}
    installed = [n for n in MODES if (built_in[n] if n in built_in else find_spec(n))]
    if wanted is None:
        return installed
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    if absent := [each for each in names if each not in installed]:
        raise InspectorError(
            f"{absent[0]!r} is not an installed backend. These are: {', '.join(installed)}."
        )
    return names


@dataclass
class Task:
    """A graph, the values of its inputs, and what the function's mode asks for besides."""

    graph: Graph
    inputs: list[Any]
    rewrites: list[str]
    trust_input: bool

    @classmethod
    def of(cls, fn: Function, inputs: Sequence[Any]) -> "Task":
        query = getattr(get_mode(fn.maker.mode), "provided_optimizer", None)
        # PyMC's rewrites turn a parameter that is out of bounds into a log-density of -inf.
        rewrites = [name for name in getattr(query, "include", ()) if name.startswith("local_")]
        graph = rebuild.for_any_backend(fn)
        plain = [
            np.random.default_rng(0) if isinstance(variable.type, RandomType) else value
            for variable, value in zip(graph.inputs, inputs, strict=True)
        ]
        return cls(graph, [_on_host(each) for each in plain], rewrites, bool(fn.trust_input))

    def mode(self, backend: str) -> Any:
        mode = modes.mode() if backend == "torch" else get_mode(MODES[backend].strip('"'))
        return mode.including(*self.rewrites)

    def built(self, backend: str) -> Callable[[], list[Any]]:
        function = rebuild.build(self.graph, self.mode(backend))
        function.trust_input, inputs = self.trust_input, deepcopy(self.inputs)
        if backend == "jax":
            # JAX returns before it has computed, and keeps a generator in a form of its own.
            return lambda: list(map(_on_host, function(*inputs)))
        return lambda: function(*inputs)

    def difference(self, results: Sequence[Any], expected: Sequence[Any]) -> str:
        rounding = reference.Rounding(self.graph, self.inputs)

        def noises(variable: Any, wanted: Any) -> Iterator[Any]:
            yield _AGREEMENT * np.abs(wanted)
            yield from rounding.noises(variable, wanted)

        for index, variable in enumerate(self.graph.outputs):
            via = list(ancestors([variable]))
            is_random = any(isinstance(each.type, RandomType) for each in via)
            if problem := reference.difference(
                results[index],
                expected[index],
                values=not is_random,
                via=via,
                noises=noises(variable, expected[index]),
                quote=False,
            ):
                return f"output {index} {problem}"
        return ""


def _on_host(value: Any) -> Any:
    return np.asarray(value) if hasattr(value, "block_until_ready") else value


#: A call to take turns with, and its known seconds, so that a change in load cancels out.
Yardstick = tuple[Callable[[], object], float]


def measured(
    task: Task, backend: str, expected: Sequence[Any] | None, beside: Yardstick
) -> Backend:
    """`expected` is what the Python backend gives, if it runs."""
    try:
        if is_kept_apart(backend):
            compiling, times, results = in_child(task, backend, None)
            seconds = times.second
        else:
            compiling, times, results = _measure(task, backend, beside[0])
            seconds = beside[1] / times.ratio
    except Exception as error:
        told = str(error) if isinstance(error, ChildProcessError) else error_text(error, lines=1)
        return Backend(backend, MODES[backend], problem=told.rstrip(".:"))
    problem = "" if expected is None else task.difference(results, expected)
    agrees = None if expected is None else not problem
    return Backend(backend, MODES[backend], compiling, seconds, agrees, problem)


def is_kept_apart(backend: str) -> bool:
    """Loading PyTensor's JAX conversions turns on 64 bits for good, and makes forking unsafe."""
    return backend == "jax" and "pytensor.link.jax.dispatch" not in sys.modules


def first_call(task: Task, backend: str) -> tuple[Call, float, list[Any]]:
    """Builds it and calls it once. Gives the seconds of both together, and the results."""
    with warnings.catch_warnings(action="ignore"):
        began = perf_counter()
        call = task.built(backend)
        results = deepcopy([each if reference.is_comparable(each) else None for each in call()])
        return call, perf_counter() - began, results


def _measure(task: Task, backend: str, beside: Call | None) -> tuple[float, Paired, list[Any]]:
    """The time to compile, that of `beside` and its own, and its results."""
    call, first, results = first_call(task, backend)
    with warnings.catch_warnings(action="ignore"):
        if beside is None:
            alone = Timer().median(as_trial(call), _SECONDS)
            times = Paired(alone, alone, (1.0, 1.0))
        else:
            times = Timer().paired(as_trial(beside), as_trial(call), _SECONDS)
    return max(first - times.second, 0.0), times, results


def moved(fn: Function, backend: str) -> Function:
    """The same function on another backend. The two share their shared variables."""
    task, specs = Task.of(fn, [None] * len(fn.maker.inputs)), fn.maker.inputs
    own = dict(zip(task.graph.inputs, (each.variable for each in specs), strict=True))
    outputs = clone_replace(task.graph.outputs, {k: v for k, v in own.items() if k is not v})
    updated = [each.variable for each in specs if each.update is not None]
    results = outputs[: len(outputs) - len(updated)]
    made = pytensor.function(
        [
            pytensor.In(each.variable, each.name, each.value, strict=each.strict)
            for each in specs
            if not each.implicit
        ],
        None if fn.return_none else results[0] if fn.unpack_single else results,
        task.mode(backend),
        list(zip(updated, outputs[len(results) :], strict=True)),
        no_default_updates=True,
        accept_inplace=True,
        name=fn.name,
        allow_input_downcast=next((each.allow_downcast for each in specs), None),
        on_unused_input="ignore",
    )
    made.trust_input = fn.trust_input
    return made


def in_child(task: Task, backend: str, beside: str | None) -> tuple[float, Paired, list[Any]]:
    """Measures it in a new process, beside the backend of that name."""
    settings = {name: getattr(pytensor.config, name) for name in ("floatX", "cxx")}
    sent = pickle.dumps((sys.path, settings, cloudpickle.dumps((task, backend, beside))))
    child = subprocess.run([sys.executable, "-m", __name__], input=sent, capture_output=True)
    if child.returncode:
        raise ChildProcessError(f"its process ended with status {child.returncode}")
    answer = pickle.loads(child.stdout)
    if isinstance(answer, str):
        raise ChildProcessError(answer)
    return answer  # type: ignore[no-any-return]


def _answer_parent() -> None:
    sys.path[:], settings, sent = pickle.load(sys.stdin.buffer)
    answer: object
    with redirect_stdout(sys.stderr), pytensor.config.change_flags(**settings):
        try:
            # A user pays for this import only once, and not for each function.
            import_module("pytensor.link.jax.dispatch")
            task, backend, beside = pickle.loads(sent)
            answer = _measure(task, backend, beside and first_call(task, beside)[0])
        except Exception as error:
            answer = error_text(error, lines=1)
    pickle.dump(answer, sys.stdout.buffer)


if __name__ == "__main__":
    _answer_parent()
