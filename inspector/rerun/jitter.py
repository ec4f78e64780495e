"""Runs eager code with its sums disturbed about as rounding does, to see how far results move."""

import re
from functools import cache
from typing import Any

import torch

from inspector import devices
from inspector.compat.torch.distributed import is_wrapper_subclass
from inspector.compat.torch.private import TorchDispatchMode, pytree, schema_of
from inspector.ops import writes
from inspector.rerun.tolerance import PRECISIONS, precision_of

# Operations that only move, select or compare values are left alone, so that ties stay ties.
_SUMS = re.compile(
    r"add|sub|sum|mean|mm$|mv$|dot|conv|norm|softmax|attention|^var|^std|lerp|linalg|fft|loss"
    r"|rnn|lstm|gru|avg_pool|upsample|grid_sampler|embedding_(dense|bag)|cdist|trace|entropy"
)
# These subtract inside themselves, so their error follows their first operand and not their result.
_SATURATING = re.compile(r"elu|softplus|silu|mish|^hards|^(tanh|sigmoid)_backward|^(sin|cos|log)$")


@cache
def _kind(op: Any) -> re.Pattern[str] | None:
    name = schema_of(op).name.partition("::")[2].strip("_") if schema_of(op) else ""
    if op.namespace != "aten" or "relu" in name:
        return None
    return next((each for each in (_SUMS, _SATURATING) if each.search(name)), None)


class Jitter(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema_of(op) is not None and any(map(is_wrapper_subclass, types)):
            return NotImplemented  # The subclass then runs its operations on plain tensors.
        kind = _kind(op)
        operands = [each for each in writes.tensors_in((args, kwargs)) if _is_inexact(each)]
        # Sums of whole numbers are exact, and may be on their way to becoming indices.
        if kind is None or all(_is_whole(each) for each in operands):
            return op(*args, **kwargs)
        if kind is _SATURATING:
            size = operands[0].abs()
            result = op(*args, **kwargs)
            if _is_inexact(result) and result.shape == size.shape:
                result.add_(size * self._errors(result))
            return result
        arguments = writes.bind(op, args, kwargs)
        written = writes.tensors_in([arguments.get(n) for n in writes.written_names(op, arguments)])

        # TF32 rounds the operands to the digits of float16.
        precision = "float16" if devices.uses_tf32(op.overloadpacket.__name__, operands) else ""

        def moved(value: Any) -> Any:
            if not _is_inexact(value) or any(value is each for each in written):
                return value
            return self._moved_in_place(value.clone(), precision)

        args, kwargs = pytree.tree_map(moved, (args, kwargs))
        result = op(*args, **kwargs)
        for each in filter(_is_inexact, written or writes.tensors_in(result)):
            self._moved_in_place(each)
        return result

    def _moved_in_place(self, tensor: Any, precision: str = "") -> Any:
        return tensor.mul_(1 + self._errors(tensor, precision))

    def _errors(self, like: Any, precision: str = "") -> Any:
        # On the tensor's device, since the CPU takes minutes to draw for a GPU's batch.
        generator = self._generator(like.device)
        draws = torch.randn(
            like.shape, generator=generator, dtype=torch.float32, device=like.device
        )
        wide = torch.promote_types(like.real.dtype, torch.float32)
        return draws.to(wide) * PRECISIONS[precision or precision_of(like.dtype)][1]


def _is_inexact(value: Any) -> bool:
    is_dense = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_dense and not value.is_meta and precision_of(value.dtype) not in ("", "float8")


def _is_whole(tensor: Any) -> bool:
    return not tensor.is_complex() and bool((tensor == tensor.round()).all())
