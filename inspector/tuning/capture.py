"""Keeps a program's compiled calls, and what `tune` must know of the code around them."""

import inspect
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType, MethodType
from typing import Any
from unittest.mock import patch

import torch

from inspector.compat.torch import distributed, private
from inspector.errors import InspectorError
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.rerun.capture import (
    Capture,
    CapturedCall,
    outline_of,
    position_of,
    users_caller,
)
from inspector.tuning.goal import GENERATION

_MOST_SIZES, _MOST_GENERATIONS, _MOST_OPTIMIZERS = 64, 3, 8


@dataclass
class Generation:
    """The calls of one model's `generate`, and the compiled functions that ran inside them."""

    calls: dict[object, CapturedCall] = field(default_factory=dict)
    functions: set[str] = field(default_factory=set)


class WholeCapture(Capture):
    def __init__(self, on_call: Callable[[int], None] = lambda number: None) -> None:
        super().__init__(on_call)
        #: By function, the sizes of its arguments, each with how often it came.
        self.sizes: dict[str, dict[Any, int]] = defaultdict(dict)
        #: Each optimizer, with the file and the line that made it.
        self.optimizers: dict[torch.optim.Optimizer, tuple[str, int]] = {}
        self.generations: dict[int, Generation] = defaultdict(Generation)
        self.backward_passes, self.keeps_gradients = 0, False
        self._generating: Generation | None = None
        self._patches, self._watches_generate = Patches(), False
        self._sums: dict[torch.Tensor, torch.Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Making the first optimizer is often what loads the compiler, and so brings us here.
        for frame in sources.frames(sys._getframe()):
            if frame.f_code is torch.optim.Optimizer.__init__.__code__:
                self._note_optimizer(inspect.getargvalues(frame).locals["self"], frame)
        # A hook on `step` would be traced into a compiled step, and so change its graph.
        made = self._noting_optimizer(torch.optim.Optimizer.__init__)
        with super().watching(), self._patches as patches:
            patches.enter_context(patch.object(torch.optim.Optimizer, "__init__", made))
            patches.when_imported(GENERATION, self.watch_generate)
            yield

    def watch_generate(self) -> None:
        mixin = getattr(sys.modules[GENERATION], "GenerationMixin", None)
        if mixin and not self._watches_generate:
            self._watches_generate, noting = True, self._noting(mixin.generate)
            self._patches.enter_context(patch.object(mixin, "generate", noting))

    def _noting_optimizer(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._note_optimizer(optimizer, sys._getframe(1))

        return __init__

    def _note_optimizer(self, optimizer: Any, inner: FrameType) -> None:
        if (frame := users_caller(inner)) and len(self.optimizers) < _MOST_OPTIMIZERS:
            self.optimizers[optimizer] = frame.f_code.co_filename, frame.f_lineno

    def _noting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
            if self._generating or hub.local.state.wrapper or "streamer" in kwargs:
                return original(model, *args, **kwargs)
            generation = self.generations[id(model)]
            with hub.contained("Keeping a call of `generate`"), suppress(InspectorError):
                self._keep(generation, MethodType(original, model), args, kwargs)
            self._generating = generation
            try:
                return original(model, *args, **kwargs)
            finally:
                self._generating = None

        return generate

    def _keep(self, generation: Generation, generate: Any, args: Any, kwargs: Any) -> None:
        name, key = f"{type(generate.__self__).__name__}.generate", outline_of(args, kwargs)
        self._count(name, key)
        if key in generation.calls or len(generation.calls) == _MOST_GENERATIONS:
            generation.calls.get(key, [*generation.calls.values()][-1]).count += 1
            return
        call = self.copy_call(generate, generate, args, kwargs, position_of(sys._getframe()))
        call.function, generation.calls[key] = name, call
        self._note_weights(call)

    def _before_backward(self) -> None:
        super()._before_backward()
        self.backward_passes += 1
        groups = (group for each in self.optimizers for group in getattr(each, "param_groups", ()))
        weights = (weight for group in groups for weight in group["params"] if weight.is_leaf)
        self.keeps_gradients |= not self.optimizers or any(w.grad is not None for w in weights)

    def ended(self, wrapper: FrameType, call: hub.OpenCall, error: str) -> None:
        begun, known = self._open.get(threading.get_ident()), len(self.calls)
        super().ended(wrapper, call, error)
        if begun:
            self._count(call.function, begun.outline)
        if self._generating:
            self._generating.functions.add(call.function)
        for captured in self.calls[known:]:
            self._note_weights(captured)

    def _count(self, function: str, outline: object) -> None:
        seen = self.sizes[function]
        if outline in seen or len(seen) < _MOST_SIZES:
            seen[outline] = seen.get(outline, 0) + 1

    def _note_weights(self, call: CapturedCall) -> None:
        for weight in _weights_of(call) if not call.settings.has_grad else ():
            if weight not in self._sums:
                self._sums[weight] = _sum_of(weight)

    def changed_weights(self, calls: list[CapturedCall]) -> bool:
        """Whether the weights of these calls have changed since the first call met them."""
        held = {weight for call in calls for weight in _weights_of(call) if weight in self._sums}
        is_trained = (w for each in self.optimizers for g in each.param_groups for w in g["params"])
        return not held.isdisjoint(is_trained) or any(
            not _sum_of(each).equal(self._sums[each]) for each in held
        )

    def step_of(self, optimizer: Any) -> CapturedCall:
        """An optimizer's step, with made-up gradients, since the program has dropped its own."""
        weights = [w for group in optimizer.param_groups for w in group["params"]]
        before, draws = [each.grad for each in weights], torch.Generator().manual_seed(0)
        try:
            for each in weights:
                if each.requires_grad:
                    each.grad = torch.empty_like(each)
                    for part in distributed.inner_tensors(each.grad):
                        part.copy_(torch.randn(part.shape, generator=draws, device="cpu") / 1000)
            # A scheduler has put a wrapper of its own in the place of the method.
            step = MethodType(type(optimizer).step, optimizer)
            call = self.copy_call(step, step, (), {})
        finally:
            for each, gradient in zip(weights, before, strict=True):
                each.grad = gradient
        steps = (int(state["step"]) for state in optimizer.state.values() if "step" in state)
        call.count = min(next(steps, self.backward_passes), self.backward_passes)
        call.function = f"{type(optimizer).__name__}.step"
        return call


def _weights_of(call: CapturedCall) -> Iterator[torch.Tensor]:
    for module in call.state.of_type(torch.nn.Module):
        for registry in private.registries(module)[:2]:
            yield from (each for each in registry.values() if each is not None)


def _sum_of(weight: torch.Tensor) -> torch.Tensor:
    """A write through `.data` leaves no other trace."""
    with private.no_dispatch_modes(), torch.no_grad(), suppress(RuntimeError):
        return distributed.local_part(weight).sum(dtype=torch.float32).nan_to_num().cpu()
    return torch.zeros(())
