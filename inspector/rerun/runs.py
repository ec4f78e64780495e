"""What one run of a call gave."""

import gc
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from inspector.compat.torch import private

#: How often an error was found to be a lack of memory. Many are caught far below `freeing`.
_shortages = 0


@dataclass
class Undeclared:
    """An operator did something to an argument that its schema does not allow."""

    op: Any
    argument: str
    #: `writes`, or `returns an alias of`.
    deed: str


@dataclass
class Run:
    #: Each result, and each tensor's state after the call, by its description.
    values: dict[str, Any] = field(default_factory=dict)
    #: The descriptions of the results, among `values`.
    results: list[str] = field(default_factory=list)
    #: The gradient of each input and parameter, by its description, or what backward raised.
    gradients: dict[str, Any] = field(default_factory=dict)
    backward_error: Exception | None = None
    undeclared: list[Undeclared] = field(default_factory=list)
    #: The `fingerprint` of each tensor that an eager operation took or gave, if asked for.
    seen: set[object] = field(default_factory=set)
    #: Whether the call drew from one of torch's generators.
    is_random: bool = False
    #: The floating-point types that eager operations gave.
    precisions: set[str] = field(default_factory=set)
    #: The names of the eager operations, and whether one of them used TF32.
    operations: set[str] = field(default_factory=set)
    uses_tf32: bool = False
    #: The call and its backward pass.
    seconds: float = 0.0
    #: The descriptions of the gradients that were None. `gradients` has zeros for them.
    unreached: set[str] = field(default_factory=set)
    #: What it printed and logged.
    printed: str = ""
    #: The operations that a run in float64 had to leave in their own precision.
    narrow: list[str] = field(default_factory=list)
    #: With `side_effects`: the state before the call.
    before: dict[str, Any] = field(default_factory=dict)
    #: Whether the call wrote to a tensor from outside, or with `side_effects` to any state.
    has_mutations: bool = False
    #: For each result, what it shares memory with: a tensor from outside, or an earlier result.
    sharing: dict[str, str] = field(default_factory=dict)

    ABSENT: ClassVar[object] = object()

    def value(self, name: str) -> Any:
        """One of `values`, or else what was there before the call and is unchanged."""
        return self.values.get(name, self.before.get(name, Run.ABSENT))


def is_out_of_memory(error: BaseException | None) -> bool:
    """Torch has a class for this only on accelerators, and a compiler may wrap it."""
    global _shortages
    told = re.search(r"out of memory|OutOfMemory|MemoryError|can't allocate memory", str(error))
    is_short = isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(told)
    _shortages += is_short
    return is_short


def released(error: Exception) -> Exception:
    """The error without the variables of its frames, which hold the tensors of a failed run."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        traceback.clear_frames(link.__traceback__)
        seen.append(link)
        # The context may be an error that the user's program is still handling.
        link = link.__cause__ or (link.__context__ if is_out_of_memory(link.__context__) else None)
    return error


@contextmanager
def freeing() -> Iterator[None]:
    """If the block runs out of memory, frees its tensors that are in cycles or a traceback."""
    before = _shortages
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            released(error)
        raise
    finally:
        if _shortages != before:
            gc.collect()


def fingerprint(tensor: torch.Tensor) -> object:
    """Equal for tensors that hold the same bits. None where they cannot be read."""
    with suppress(RuntimeError, TypeError), private.no_torch_function():
        dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        dense.view(tensor.shape).copy_(tensor.detach())
        return tensor.dtype, tuple(tensor.shape), hash(dense.view(torch.uint8).numpy().tobytes())
    return None
