"""Finds the narrowest change with which a function still compiles, and gives the right result."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import torch

from inspector.checking.line_edits import line_edits
from inspector.checking.reference import Reference
from inspector.checking.subject import Around, Build, Subject
from inspector.compat.torch import private
from inspector.compat.torch.private import pytree
from inspector.model import Location
from inspector.ops.writes import tensors_in
from inspector.rerun.timing import Timer
from inspector.tracing import backends

#: Inductor's options that have mended wrong results, those that cost least first.
_OPTIONS = {
    "emulate_precision_casts": True,
    "joint_graph_constant_folding": False,
    "constant_and_index_propagation": False,
    "reorder_for_locality": False,
    "inplace_buffers": False,
    "allow_buffer_reuse": False,
    "split_reductions": False,
    "layout_optimization": False,
    "epilogue_fusion": False,
    "pattern_matcher": False,
    "post_grad_custom_pre_pass": None,
    "post_grad_custom_post_pass": None,
}
#: These slow down the whole function, so an edit of one line comes before them.
_BROAD_OPTIONS = {"max_fusion_size": 1, "cpp.simdlen": 1}
_AOT_SETTINGS = {"backward_pass_autocast": "off", "cse": False, "donated_buffer": False}
_BACKENDS = {"aten": "aot_eager", "dynamo": "eager", "traced": "eager"}
_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class Change:
    code: str
    backend: backends.Backend
    around: Around = nullcontext
    subject: Subject | None = None
    #: What the caller does to the result.
    after: Callable[[Any], Any] = lambda result: result


class Search:
    def __init__(self, reference: Reference, stage: str, deadline: float) -> None:
        """`stage` is the first that departs. After `deadline`, only another backend is tried."""
        self._reference, self._subject, self._stage = reference, reference.subject, stage
        self._deadline = deadline
        is_module = isinstance(self._subject.target.fn, torch.nn.Module)
        name = self._subject.name
        self._name = "model" if is_module else name if name.isidentifier() else "function"

    def narrowest(self, aspect: str, lines: Sequence[Location]) -> tuple[str, float | None]:
        """The code, and its time as a multiple of the present one. Empty if nothing helps."""
        changes = self._changes(aspect, lines)
        for change in (each for each in changes if each is not None):
            with self._built(change) as (build, graphs):
                if self._is_right(change, build) and graphs:
                    return change.code, self._cost(change, build)
        return "", None

    def _changes(self, aspect: str, lines: Sequence[Location]) -> Iterator[Change | None]:
        subject, backend = self._subject, self._subject.backend
        has_options = self._stage == "inductor" and subject.jitted is None

        def narrow() -> Iterator[Change | None]:
            if aspect == "sharing":
                yield Change(self._cloning(), backend, after=_cloned)
            if self._stage == "aten":
                yield self._one_of(_AOT_SETTINGS, self._with_settings)
            if has_options:
                yield self._one_of(_OPTIONS, self._with_options)
            if subject.jitted is None and not subject.target.fullgraph:
                edits = (edit for line in lines for edit in line_edits(line))
                yield from (Change(each.code, backend, each.in_force) for each in edits)
            if subject.target.dynamic is not False and subject.jitted is None:
                static = Subject(subject.fn, replace(subject.target, dynamic=False))
                yield Change(self._compiling("dynamic=False"), backend, subject=static)
            if has_options:
                yield self._one_of(_BROAD_OPTIONS, self._with_options)

        for change in narrow():
            yield change
            if perf_counter() > self._deadline:
                break
        stages = list(subject.backends)
        for earlier in stages[: stages.index(self._stage)][-1:]:
            code = self._compiling(f"backend={_BACKENDS[earlier]!r}")
            yield Change(code, subject.backends[earlier])

    def _one_of(self, options: dict[str, Any], change: Callable[[Any], Change]) -> Change | None:
        """All are tried at once, since most faults yield to none."""
        items = list(options.items())

        def helps(count: int) -> bool:
            with self._built(tried := change(dict(items[:count]))) as (build, _):
                return self._is_right(tried, build)

        if not helps(len(items)):
            return None
        return change(dict([items[bisect_left(range(1, len(items)), True, key=helps)]]))

    def _with_options(self, options: dict[str, Any]) -> Change:
        backend, merged = copy.copy(self._subject.backend), self._subject.options | options
        if hasattr(backend, "config"):
            backend.config = merged
        shown = ", ".join(f"{k!r}: {getattr(v, '__name__', repr(v))}" for k, v in merged.items())
        patched = partial(private.patch_inductor, options)
        return Change(self._compiling(f"options={{{shown}}}"), backend, patched)

    def _with_settings(self, settings: dict[str, Any]) -> Change:
        lines = (f"torch._functorch.config.{name} = {value!r}" for name, value in settings.items())
        code = "\n".join(lines) + "  # Before the first call."
        return Change(code, self._subject.backend, partial(private.patch_aot, settings))

    def _compiling(self, option: str) -> str:
        target, changed = self._subject.target, option.partition("=")[0]
        compiler = "torch.compile" if self._subject.jitted is None else "inspector.jit"
        kept: dict[str, Any] = {"fullgraph": target.fullgraph or None, "dynamic": target.dynamic}
        kept["backend"] = None if target.backend_name == "inductor" else target.backend_name
        kept["options"] = None if changed == "backend" else self._subject.options or None
        others = (f"{k}={v!r}" for k, v in kept.items() if v is not None and k != changed)
        return f"{compiler}({', '.join([self._name, *others, option])})"

    def _cloning(self) -> str:
        call = f"{self._name}(...)"
        if self._reference.eager.results[0].startswith("`result`"):
            return f"result = {call}.clone()  # Outside the compiled code."
        return f"result = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, {call})"

    @contextmanager
    def _built(self, change: Change) -> Iterator[tuple[Build, list[Any]]]:
        graphs: list[Any] = []

        def counting(module: Any, inputs: Any) -> Any:
            graphs.append(compiled := change.backend(module, inputs))
            return compiled

        with Build(change.subject or self._subject, counting, change.around) as build:
            yield build, graphs

    def _is_right(self, change: Change, build: Build) -> bool:
        with build.in_use() as compiled, suppress(Exception):
            return not self._reference.compare(lambda *a, **k: change.after(compiled(*a, **k))).how
        return False

    def _cost(self, change: Change, build: Build) -> float | None:
        sandbox, gradients = self._reference.sandbox, bool(self._reference.eager.gradients)

        @contextmanager
        def trial(change: Change, build: Build) -> Iterator[Callable[[], Any]]:
            with build.in_use() as compiled, sandbox.trial() as (args, kwargs, leaves):

                def call() -> None:
                    results = tensors_in(change.after(compiled(*args, **kwargs)))
                    if gradients and (ends := [each for each in results if each.requires_grad]):
                        sandbox.gradients(ends, leaves, [torch.ones_like(e) for e in ends])

                yield call

        device = next(
            (each.device.type for each in tensors_in(self._reference.eager.values)), "cpu"
        )
        present = Change("", self._subject.backend)
        with suppress(Exception), ExitStack() as stack:  # It is right, whatever it costs.
            timer = Timer(device, repeats=not sandbox.changes_python_state)
            unchanged = stack.enter_context(self._built(present))[0]
            timer.batch(before := partial(trial, present, unchanged))
            return timer.paired(partial(trial, change, build), before, _TIMING_SECONDS).ratio
        return None


def _cloned(result: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, result)
