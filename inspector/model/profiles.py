"""Where the time and the memory of a call go. None always means not measured."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from inspector.model.source import Location


@dataclass(frozen=True, slots=True)
class Timing:
    """The time that one kernel, source line or module takes in a call.

    `None` means not measured.
    """

    name: str
    """The name of the kernel, line or module."""
    location: Location | None = None
    """The source line."""
    seconds: float | None = None
    """The time when compiled."""
    eager_seconds: float | None = None
    """The time in eager mode."""
    bytes: int | None = None
    """The bytes that it reads and writes."""
    flops: int | None = None
    """The number of floating-point operations."""
    #: The id of a compilation that has it. A kernel is the node `name` of `stage` there.
    compilation: str = ""
    stage: str = ""
    of_limit: float | None = None
    """The fraction of this machine's peak speed that a kernel reaches."""
    limit: str = ""
    """What limits the kernel: `memory` or `compute`."""
    estimated: float = 0.0
    """The fraction of `seconds` that is an estimated share of kernels fused with other work."""
    layer: str = ""
    """For one of torch's own layers, its name, such as `layer 2 (Linear)`."""

    @property
    def is_estimate(self) -> bool:
        """Whether more than a tenth of `seconds` is estimated. Such a time is shown with `≈`."""
        return self.estimated > 0.1


class Overhead(StrEnum):
    #: Guards, and the wrappers of dynamo and AOTAutograd.
    GUARDS = "guards"
    #: Allocations and checks between the launches of a graph.
    WRAPPER = "wrapper"
    BETWEEN = "between"
    AUTOGRAD = "autograd"
    #: Calls that ran a graph with no kernels to time, or none at all.
    UNTIMED = "untimed"
    #: PyTensor's checks of the arguments, and its way into the graph and out.
    FUNCTION = "function"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Outside:
    kind: Overhead
    seconds: float


@dataclass(frozen=True, slots=True)
class Allocation:
    """The buffers that one line makes."""

    location: Location | None
    bytes: int
    count: int = 1
    layer: str = ""


@dataclass(frozen=True, slots=True)
class Backend:
    """A PyTensor graph on one backend."""

    name: str
    #: What to pass as `mode`, as code.
    mode: str
    #: Rewriting, linking, and what the first call takes beyond a later one.
    compile_seconds: float | None = None
    seconds: float | None = None
    #: Whether its results are those of the Python backend.
    agrees: bool | None = None
    #: Why it could not run, or how its results differ.
    problem: str = ""
    #: The first and the last number of calls at which it is the quickest, compile included.
    wins: tuple[int, int | None] | None = None
    #: True for the one that the function is on.
    in_use: bool = False


@dataclass(slots=True)
class Profile:
    """The time and memory of one call of a compiled function, compared with eager mode.

    `kernels` and `outside` add up to `seconds`. `None` means not measured.
    """

    function: str
    """The name of the function or module."""
    seconds: float | None = None
    """The median time of a compiled call."""
    eager_seconds: float | None = None
    """The median time of an eager call."""
    outside_seconds: float | None = None
    """The overhead: the time spent outside kernels."""
    peak_bytes: int | None = None
    """The peak memory that the call allocates. Arguments and parameters do not count."""
    eager_peak_bytes: int | None = None
    """The same in eager mode."""
    speedup: float | None = None
    """The eager time divided by the compiled time."""
    break_even: int | None = None
    """The number of calls that recovers the compile time. `None` if no speedup was measured."""
    kernels: list[Timing] = field(default_factory=list)
    """The time of each kernel, slowest first."""
    lines: list[Timing] = field(default_factory=list)
    """The time of each source line, slowest first."""
    modules: list[Timing] = field(default_factory=list)
    """The time of each module's own operations, without its children's."""
    outside: list[Outside] = field(default_factory=list)
    """The parts of the overhead, each with a `kind` and `seconds`."""
    spread: tuple[float, float] | None = None
    """The 95% confidence interval of the speedup."""
    compile_seconds: float = 0.0
    """The compile time."""
    #: The bytes that the call has allocated and not freed, from its start to its end.
    memory: list[int] = field(default_factory=list)
    eager_memory: list[int] = field(default_factory=list)
    at_peak: list[Allocation] = field(default_factory=list)
    """The buffers alive at the peak, by line, each with a `location`, `bytes` and `count`."""
    saved_for_backward: list[Allocation] = field(default_factory=list)
    """The buffers saved for the backward pass, in the same form."""
    eager_saved_bytes: int | None = None
    backward: bool = False
    """True if the backward pass is included."""
    #: The ids of the graphs that ran.
    compilations: list[str] = field(default_factory=list)
    #: How many of the recording's calls were made only to measure.
    trial_calls: int = 0
    rank: int | None = None
    note: str = ""
    """What is missing, and why."""
    ops: list[Timing] = field(default_factory=list)
    """For a PyTensor function, the time of each Op."""
    backends: list[Backend] = field(default_factory=list)
    """For a PyTensor function, the compile time and call time on each backend."""

    @property
    def is_tie(self) -> bool:
        """Whether the speedup's confidence interval includes 1, or the times differ by under 2%."""
        low, high = self.spread or (0.0, 0.0)
        return self.speedup is not None and (low <= 1 <= high or abs(self.speedup - 1) < 0.02)

    @property
    def never_pays(self) -> bool:
        """Whether even the best end of the interval is no faster than eager."""
        return self.spread is not None and self.spread[1] <= 1


@dataclass(frozen=True, slots=True)
class Job:
    """Where the wall time of one process went, and whether compiling paid."""

    seconds: float
    compile_seconds: float
    #: The compiled calls, with their backward passes.
    call_seconds: float
    #: What timing eager mode beside them took.
    measuring_seconds: float = 0.0
    #: What the same calls would have taken in eager mode, and the 95% interval of that.
    eager_seconds: float | None = None
    eager_spread: tuple[float, float] | None = None
    #: Why eager mode was not timed.
    note: str = ""

    @property
    def other_seconds(self) -> float:
        known = self.compile_seconds + self.call_seconds + self.measuring_seconds
        return max(self.seconds - known, 0.0)


@dataclass(eq=False)
class GraphSamples:
    """The raw measurements of one of inductor's wrappers."""

    source: str
    device: str
    runs: int = 0
    #: The calls in which it ran, and the runs that were inside one. A backward run may be neither.
    calls: int = 0
    inside: int = 0
    #: The seconds of recent runs that were not traced.
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=255))
    #: The seconds before each run: since the start of the call, or else since the last graph.
    leads: deque[float] = field(default_factory=lambda: deque(maxlen=255))
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=255))
    #: For recent runs that were traced, the seconds by line.
    traces: deque[dict[int, float]] = field(default_factory=lambda: deque(maxlen=31))
    #: The value of each symbolic size in the last of them.
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class MemorySamples:
    """The allocations of one call, and of the backward pass that follows it."""

    totals: list[int] = field(default_factory=list)
    #: Each buffer that is alive at the peak: its graph, the line that first uses it, its bytes.
    at_peak: list[tuple[GraphSamples, int, int]] = field(default_factory=list)
    graphs: set[GraphSamples] = field(default_factory=set)


@dataclass(frozen=True)
class Limits:
    """What a device was measured to do in a second. Small copies run in a faster cache."""

    flops: float
    bytes_by_size: dict[int, float]


@dataclass(eq=False)
class Samples:
    graphs: list[GraphSamples] = field(default_factory=list)
    memory: list[MemorySamples] = field(default_factory=list)
    #: Measures a device, which takes a moment and disturbs a program that is running.
    limits: Callable[[str], Limits | None] = lambda device: None
    #: What measures more of a function once the recording has ended. Each takes the journal.
    finishers: dict[int, Callable[[Any], None]] = field(default_factory=dict)
