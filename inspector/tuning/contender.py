"""The calls of a workload under one recipe, in caches of their own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.observe.patches import overlaid
from inspector.rerun.capture import CapturedCall
from inspector.rerun.isolation import Caches, apart
from inspector.rerun.runs import Run
from inspector.rerun.timing import Call
from inspector.rerun.variant import EagerRun, Variant, staged
from inspector.tuning.recipe import Recipe


@dataclass
class _Applied:
    """What a recipe's code gave, and what it changed, which is in place only during a call."""

    called: Callable[..., Any]
    entries: list[tuple[dict[Any, Any], dict[Any, Any]]] = field(default_factory=list)
    #: Each tensor that was laid out anew, with its new data.
    data: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    uses_tf32: bool = False

    @classmethod
    def of(cls, recipe: Recipe, call: CapturedCall) -> "_Applied":
        tables = [(each, dict(each)) for each in _tables(call)]
        weights = [each for each in call.state.of_type(torch.Tensor) if each.is_leaf]
        tensors = [t for each in weights for t in (each, each.grad) if t is not None]
        layouts = [(each, each.data) for each in tensors if each.dim() == 4]
        precision = torch.backends.cuda.matmul.fp32_precision
        try:
            applied = cls(recipe.run())
            if recipe.keywords is not None:
                _move_step_counts(call)
            for table, before in tables:
                if new := {k: v for k, v in table.items() if before.get(k, table) is not v}:
                    applied.entries.append((table, new))
            applied.data = [(t, t.data) for t, old in layouts if t.stride() != old.stride()]
            applied.uses_tf32 = torch.backends.cuda.matmul.fp32_precision != precision
            return applied
        finally:
            for table, before in tables:
                for key in table.keys() - before.keys():
                    del table[key]
                table.update(before)
            _set_data(layouts)
            _set_tf32(precision)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for table, new in self.entries:
                stack.enter_context(overlaid(table, new))
            stack.callback(_set_data, [(each, each.data) for each, _ in self.data])
            _set_data(self.data)
            if self.uses_tf32:
                stack.callback(_set_tf32, torch.backends.cuda.matmul.fp32_precision)
                _set_tf32("tf32")
            yield


def _tables(call: CapturedCall) -> Iterator[dict[Any, Any]]:
    """The dicts that a recipe may write into."""
    for module in call.state.of_type(torch.nn.Module):
        yield from (vars(module), *private.registries(module))
    for optimizer in call.state.of_type(torch.optim.Optimizer):
        yield from (vars(optimizer), *optimizer.param_groups, *optimizer.state.values())


def _move_step_counts(call: CapturedCall) -> None:
    """Dynamo does this once and then guards on the new tensors, so it must not be undone."""
    for optimizer in call.state.of_type(torch.optim.Optimizer):
        for parameter, state in optimizer.state.items():
            if torch.is_tensor(state.get("step")):
                state["step"] = state["step"].to(parameter.device)


def _set_data(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, data in pairs:
        if tensor.stride() != data.stride():
            tensor.data = data


def _set_tf32(precision: str) -> None:
    """Torch has an old and a new switch, and raises where they disagree."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != precision:
        matmul.allow_tf32 = precision == "tf32"
        matmul.fp32_precision = precision


class Contender(Variant):
    def __init__(
        self,
        recipe_for: Callable[[CapturedCall], Recipe],
        edits: Variant,
        originals: Mapping[CapturedCall, EagerRun],
        *,
        with_sizes_seen: bool,
    ) -> None:
        """`originals` are the eager runs of the calls as the program made them."""
        self._recipe_for, self._edits, self._originals = recipe_for, edits, originals
        self.caches = Caches(with_sizes_seen=with_sizes_seen)
        self._applied: dict[int, _Applied] = {}
        self._eager: dict[CapturedCall, EagerRun] = {}

    @contextmanager
    def in_force(self, call: CapturedCall) -> Iterator[None]:
        with self._edits.in_force(call):
            if id(call.callee) not in self._applied:
                self._applied[id(call.callee)] = _Applied.of(self._recipe_for(call), call)
            with self._applied[id(call.callee)].in_place():
                yield

    def called(self, call: CapturedCall) -> Callable[..., Any]:
        """What the recipe makes of the call's function."""
        if id(call.callee) not in self._applied:
            with staged(call, self):
                pass
        return self._applied[id(call.callee)].called

    def conversions(self, call: CapturedCall) -> list[tuple[str, str]]:
        return self._edits.conversions(call)

    def converting(self, call: CapturedCall, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self._edits.converting(call, self.called(call))

    def as_before(self, name: str, value: Any) -> Any:
        return self._edits.as_before(name, value)

    def eager(self, call: CapturedCall) -> EagerRun:
        """The call under this recipe, uncompiled. Its sandbox knows what to undo."""
        if call not in self._eager:
            recipe = self._recipe_for(call)
            moves_steps = call.device != "cpu" and call.state.of_type(torch.optim.Optimizer)
            is_own = self._edits.changes_program or recipe.changes_eager or moves_steps
            with apart():
                self._eager[call] = EagerRun(call, self) if is_own else self._originals[call]
        if error := self._eager[call].outcome.error:
            raise error
        return self._eager[call]

    def run(self, call: CapturedCall, caches: Caches | None = None) -> Run:
        sandbox, fn = self.eager(call).sandbox, self.converting(call, call.callee)
        with staged(call, self), (caches or self.caches).in_use():
            run = sandbox.compiled(fn, gradients=call.has_backward)
        if run.backward_error and not self._originals[call].outcome.run.backward_error:  # type: ignore[union-attr]
            raise run.backward_error
        return run

    @contextmanager
    def timed(self, call: CapturedCall) -> Iterator[Call]:
        eager, fn = self.eager(call), self.converting(call, call.callee)
        with staged(call, self), self.caches.in_use(), eager.on_copies(fn) as timed:
            yield timed
