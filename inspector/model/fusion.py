"""Why two neighbouring kernels are not one, and what passes between them through memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class UnfusedKind(StrEnum):
    LIBRARY = "library"
    USER_KERNEL = "user_kernel"
    CONCATENATION = "concatenation"
    REDUCTION = "reduction"
    SIZES = "sizes"
    ORDER = "order"
    INDIRECT = "indirect"
    BETWEEN = "between"
    MUTATION = "mutation"
    NO_SHARED_DATA = "no_shared_data"
    LITTLE_SHARED_DATA = "little_shared_data"
    TOO_LARGE = "too_large"
    PEAK_MEMORY = "peak_memory"
    DEVICES = "devices"
    TEMPLATE = "template"
    FOREACH = "foreach"
    TILING = "tiling"
    REGISTERS = "registers"
    NO_GAIN = "no_gain"
    INNER_LOOPS = "inner_loops"
    OUTER_LOOP = "outer_loop"
    OUTER_LOOP_DROPPED = "outer_loop_dropped"
    NOT_CHOSEN = "not_chosen"
    NOT_TRIED = "not_tried"
    OTHER = "other"


_EXPLANATIONS = {
    UnfusedKind.LIBRARY: "A library call runs code that inductor does not write, so nothing can "
    "be fused into it.",
    UnfusedKind.USER_KERNEL: "One is your own Triton kernel, and inductor left it as it is.",
    UnfusedKind.CONCATENATION: "The first writes one part of a concatenation, and the second "
    "reads it once all parts are there.",
    UnfusedKind.REDUCTION: (
        "The second needs the finished results of a reduction in the first, and loops over them "
        "differently."
    ),
    UnfusedKind.SIZES: "Their loops differ in size or shape, so their iterations do not line up.",
    UnfusedKind.ORDER: (
        "The second reads the elements in a different order than the first writes them."
    ),
    UnfusedKind.INDIRECT: (
        "The second reads at positions that depend on data, so the first must be complete before "
        "it starts."
    ),
    UnfusedKind.BETWEEN: "Another step needs the first and is needed by the second, so it must "
    "run between them.",
    UnfusedKind.MUTATION: "One writes in place into a tensor that the other uses, so the first "
    "must end before the second begins.",
    UnfusedKind.NO_SHARED_DATA: "They read no data in the same order, so fusing them would save "
    "no memory traffic.",
    UnfusedKind.LITTLE_SHARED_DATA: "They share too little data for fusion to be worthwhile.",
    UnfusedKind.TOO_LARGE: "Together they would exceed inductor's limit on the size of a kernel.",
    UnfusedKind.PEAK_MEMORY: "Fusing them would keep tensors alive for longer, which could raise "
    "peak memory.",
    UnfusedKind.DEVICES: "They run on different devices.",
    UnfusedKind.TEMPLATE: (
        "One is made from a template, such as a matmul's, which cannot absorb the other's work."
    ),
    UnfusedKind.FOREACH: "One is a foreach kernel, and the other does not line up with its list "
    "of tensors.",
    UnfusedKind.TILING: "Their loops are tiled differently.",
    UnfusedKind.REGISTERS: "Inductor benchmarked the fusion, and a kernel ran out of registers.",
    UnfusedKind.NO_GAIN: "They could be fused, but inductor found no speedup from it.",
    UnfusedKind.INNER_LOOPS: "Only the outer loop is shared. In each of its steps, one inner loop "
    "ends before the next reads what it wrote.",
    UnfusedKind.OUTER_LOOP: "The scheduler had grouped one of them with others that have the "
    "same outer loop, and the C++ backend cannot add the other to that group.",
    UnfusedKind.OUTER_LOOP_DROPPED: (
        "The C++ backend dropped the plan to share their outer loop, which it does if the loops "
        "of a group are vectorized differently or the outer one is short."
    ),
    UnfusedKind.NOT_CHOSEN: "They could be fused, but the scheduler put other fusions first and "
    "then stopped.",
    UnfusedKind.NOT_TRIED: "The scheduler did not compare these two in their final form.",
}


@dataclass(frozen=True, slots=True)
class Loop:
    """A nest of loops that the scheduler runs as one. A C++ kernel may hold several in a row."""

    #: The nodes of inductor's graph that it computes, without views, and their ops.
    nodes: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    #: The sizes that it steps through, and those that it reduces. None depends on data.
    sizes: tuple[int | None, ...] = ()
    reduced: tuple[int | None, ...] = ()


@dataclass(frozen=True, slots=True)
class Buffer:
    """A tensor that one kernel writes and another reads. Bytes are None if they are not known."""

    #: Inductor's name, as in the generated code.
    name: str
    type: str = ""
    written: int | None = None
    read: int | None = None
    #: True if the graph returns it or it is an input, so that it is written in any case.
    is_result: bool = False

    @property
    def extra_written(self) -> int | None:
        """The bytes that are written only to be read back."""
        return 0 if self.is_result else self.written


@dataclass(frozen=True, slots=True)
class Unfused:
    """A boundary between a kernel and a neighbour. Both kernels have a record of it."""

    #: The neighbour's node. Between two loops of one C++ function, it is the kernel's own.
    other: str
    kind: UnfusedKind
    #: Torch's words, or the name of its check that refused. Empty if no check was made.
    reason: str = ""
    buffers: tuple[Buffer, ...] = ()
    #: True if this kernel runs before the other.
    is_first: bool = False
    #: Indices into the `loops` of this kernel and of the other.
    loop: int = 0
    other_loop: int = 0
    #: For the kind `between`, the kernels that must run between the two.
    between: tuple[str, ...] = ()

    @property
    def bytes(self) -> int | None:
        """What is written and read back because the two are apart."""
        return total(n for each in self.buffers for n in (each.extra_written, each.read))

    @property
    def explanation(self) -> str:
        """The reason in plain words. "The first" is the kernel that runs first."""
        if self.kind in _EXPLANATIONS:
            return _EXPLANATIONS[self.kind]
        return f"Inductor says: {self.reason}" if self.reason else "Inductor gave no reason."


def total(counts: Iterable[int | None]) -> int | None:
    """None if any part is not known."""
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))
