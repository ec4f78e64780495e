"""What went wrong besides a recompile or a break: errors, skipped code and changed meaning."""

from dataclasses import dataclass
from enum import StrEnum

from inspector.model.causes import Cause, Dimension
from inspector.model.records import Caller
from inspector.model.source import Location


class FailureKind(StrEnum):
    #: An operation refused its operands.
    OPERATION = "operation"
    #: The code fixes a size that was marked dynamic.
    FIXED_SIZE = "fixed_size"
    #: A graph break where none is allowed.
    BREAK = "break"
    #: The same in a function of an operator such as `torch.cond`, which is the subject.
    INNER_BREAK = "inner_break"
    BACKEND = "backend"
    #: The code breaks a condition that an export puts on its sizes.
    CONSTRAINT = "constraint"
    #: The machine lacks something. The subject is a `Tool`.
    TOOLCHAIN = "toolchain"
    #: Dynamo's own code raised. The subject is the library that it was tracing, if any.
    CRASH = "crash"
    #: Python needs to know a condition on tensor data, or a number from it.
    DATA_CONDITION = "data_condition"
    DATA_NUMBER = "data_number"
    #: The backward pass needs a value that the code has overwritten.
    OVERWRITTEN = "overwritten"
    OTHER = "other"


class Tool(StrEnum):
    CXX = "cxx"
    #: Another header, a library or an option that the C++ compiler lacks.
    CXX_PART = "cxx_part"
    #: Triton builds its launchers with it.
    CC = "cc"
    PYTHON_HEADERS = "python_headers"
    OPENMP = "openmp"
    TRITON = "triton"
    #: A GPU that is recent enough for Triton.
    GPU = "gpu"
    CACHE = "cache"


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a compile raised."""

    kind: FailureKind
    #: The exception's own words, with real sizes for symbols.
    message: str = ""
    location: Location | None = None
    #: The operation or the backend that raised.
    subject: str = ""
    #: The shape of each tensor that the operation was given, as Python source.
    shapes: tuple[str, ...] = ()
    #: The marked dimensions that the code fixes.
    marked: tuple[Dimension, ...] = ()
    #: For an export, the definitions of its `Dim`s that torch suggests.
    suggested: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Specialization:
    """A size that an export was asked to keep dynamic, and that a line fixed."""

    size: str
    value: str
    location: Location | None = None


class KeyPart(StrEnum):
    SETTING = "setting"
    INPUT = "input"
    GRAPH = "graph"
    TORCH = "torch"
    #: The device or its driver.
    SYSTEM = "system"
    #: The key is the same, but the entry is for other sizes.
    GUARDS = "guards"
    #: The key is the same, but the entry could not be loaded.
    DAMAGED = "damaged"
    #: There was no key. The name is torch's reason.
    BYPASS = "bypass"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class KeyChange:
    """One way in which a compile differs from the nearest entry of the disk cache."""

    part: KeyPart
    #: The setting, or the property of the input.
    name: str = ""
    before: str = ""
    after: str = ""
    #: The position of the input in the `aten` stage.
    position: int | None = None


class SkipKind(StrEnum):
    #: A method of a compiled module ran the module that is inside it.
    METHOD = "method"
    #: The module inside a compiled one was called.
    ORIGINAL = "original"
    #: The call was made under a dispatch mode, or its first one was.
    DISPATCH_MODE = "dispatch_mode"
    AFTER_DISPATCH_MODE = "after_dispatch_mode"
    #: An operator such as `flex_attention` traces its arguments and then runs them eagerly.
    OPERATOR = "operator"
    SWITCHED_OFF = "switched_off"
    OTHER = "other"


@dataclass(slots=True)
class Skip:
    """Calls that ran eagerly for one reason, where the user would expect a graph."""

    kind: SkipKind
    function: str
    #: The method, the mode or the switch.
    subject: str = ""
    caller: Caller | None = None
    #: Counted only for calls that are in no lane, because they passed no compiled callable.
    calls: int = 0
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class SparedRecompile:
    """Changes that a first run recompiles for, and that hit because of an earlier run."""

    function: str
    causes: tuple[Cause, ...]
    #: The id of the graph that ran.
    compilation: str = ""
    #: Whether the graphs show enough of how the code uses the values to give advice.
    is_understood: bool = False


class HazardKind(StrEnum):
    CACHE = "cache"
    ENVIRONMENT = "environment"
    #: A function's result is a constant of the graph.
    CONSTANT = "constant"
    #: A function that dynamo does not look into reads Python state.
    UNGUARDED = "unguarded"
    RANDOM = "random"
    NUMPY_RANDOM = "numpy_random"
    HANDLER = "handler"
    PROFILER = "profiler"
    #: An input has a tangent of forward-mode differentiation.
    TANGENT = "tangent"
    #: A `guard_filter_fn` dropped the guards on values that are constants of the graph.
    FILTERED = "filtered"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Hazard:
    """A line that means something else in a graph than in eager mode."""

    kind: HazardKind
    #: The function that is called there, or the variable that is read.
    subject: str
    location: Location | None = None
    function: str = ""
    #: The state that `subject` reads.
    reads: tuple[str, ...] = ()


class CudagraphSkipKind(StrEnum):
    NO_GPU = "no_gpu"
    CPU_TENSOR = "cpu_tensor"
    DEVICES = "devices"
    MUTATION = "mutation"
    OPERATION = "operation"
    SYMBOLIC_SIZES = "symbolic_sizes"
    #: The graph had to be recorded again too often.
    RECORDINGS = "recordings"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class CudagraphSkip:
    """Why a graph runs without the CUDA graphs that were asked for."""

    kind: CudagraphSkipKind
    #: In torch's words.
    reason: str = ""
    location: Location | None = None
