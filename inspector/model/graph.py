"""One graph at one stage of compilation."""

from dataclasses import dataclass, field
from enum import StrEnum

from inspector.display import Displayable
from inspector.model.builds import Build
from inspector.model.fusion import Loop, Unfused
from inspector.model.source import Location


class NodeKind(StrEnum):
    INPUT = "input"
    CONSTANT = "constant"
    OP = "op"
    OUTPUT = "output"


class KernelKind(StrEnum):
    POINTWISE = "pointwise"
    REDUCTION = "reduction"
    TEMPLATE = "template"
    FOREACH = "foreach"
    #: Unrelated kernels that share one launch.
    COMBO = "combo"
    #: A Triton kernel that the user wrote.
    USER = "user"
    LIBRARY = "library"
    COPY = "copy"
    COLLECTIVE = "collective"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Kernel:
    """What is known about a launch, besides what it computes."""

    kind: KernelKind
    #: The rounded sizes that Triton's launch settings are chosen for, by axis.
    size_hints: dict[str, int] = field(default_factory=dict)
    #: For a multi-kernel, the versions of which the fastest is picked at run time.
    variants: tuple[str, ...] = ()
    #: The partition, branch or loop body that launches it.
    within: str = ""
    #: What the autotuner chose, how long one run of that took, and how long it took to choose.
    choice: str = ""
    seconds: float = 0.0
    tuning_seconds: float = 0.0
    #: With `passes`: its loops, and why each is apart from its neighbours. There is at least one
    #: loop if the scheduler was seen, also for a library call.
    loops: tuple[Loop, ...] = ()
    unfused: tuple[Unfused, ...] = ()
    #: For a Triton kernel, the binaries that torch was seen to hold, the autotuner's losers too.
    builds: tuple[Build, ...] = ()

    @property
    def build(self) -> Build | None:
        """The one build that launches use. None before torch has chosen, or if shapes decide."""
        chosen = [each for each in self.builds if each.is_chosen]
        return chosen[0] if len(chosen) == 1 else None


@dataclass(slots=True)
class Node:
    """One input, constant, operation, kernel launch or output in a stage's graph."""

    name: str
    """The node's name, which is unique in its stage."""
    kind: NodeKind
    """`input`, `constant`, `op` or `output`."""
    op: str = ""
    """The operation, such as `aten.sin.default`."""
    inputs: tuple[str, ...] = ()
    """The names of the nodes that it reads."""
    type: str = ""
    """The dtype and shape of its result, as text."""
    module: str = ""
    """The dotted path of the module, or of the inner graph, that holds the node."""
    location: Location | None = None
    """The source line that it came from."""
    label: str = ""
    """Your name for an input or a constant."""
    #: The first and last line, counted from 1, of each part of the stage's text that is this node.
    spans: tuple[tuple[int, int], ...] = ()
    origins: tuple[tuple[str, str], ...] = ()
    """The (stage, node name) pairs of earlier stages that this node was made from."""
    #: The arguments that are not nodes, as text.
    arguments: str = ""
    schema: str = ""
    """The operator's schema."""
    fused: tuple[str, ...] = ()
    """For a kernel, the operations that it computes."""
    #: `parameter`, `failed` or `fallback`; `note` says more about the last two.
    mark: str = ""
    note: str = ""
    #: The (file, line) of each frame that made the node, outermost first.
    stack: tuple[tuple[str, int], ...] = field(default=(), repr=False, compare=False)
    kernel: Kernel | None = None
    """For a kernel launch, its kind, loops, fusion boundaries and Triton builds."""
    #: In the `dynamo` stage, the classes of the modules around it, outermost first.
    classes: tuple[str, ...] = field(default=(), repr=False, compare=False)
    #: What to call it in place of `location`, if that is a line that torch's layers share.
    layer: str = ""
    statements: dict[str, tuple[int, ...]] = field(default_factory=dict, repr=False)
    """For a fused kernel, the lines of the stage's text that each of its origins computes, by the
    origin's name. Empty if they are not known exactly.
    """


def layer_name(module: str, kind: str) -> str:
    """`kind` is the module's class."""
    return f"layer {module} ({kind})"


@dataclass(slots=True, repr=False)
class Stage(Displayable):
    """A graph at one stage of compilation, as text and as nodes.

    A compilation has the stages that apply to it, in this order:

    | Stage | Contents |
    |---|---|
    | `pytensor`, `rewritten` | PyTensor's graph as written, and after its rewrites |
    | `funcified`, `c` | The Python or C code that PyTensor generated |
    | `jaxpr`, `stablehlo` | JAX's trace and its lowering |
    | `traced` | The graph that `jit` traced |
    | `exported` | The program from `torch.export` |
    | `dynamo` | The calls that dynamo captured |
    | `bytecode` | The code around a graph that ends at a graph break. It has no nodes. |
    | `aten` | The functionalized forward graph |
    | `backward` | The backward graph, when training |
    | `inductor` | The forward graph after inductor's passes |
    | `kernels` | The generated code. Each node is a kernel launch. |
    | `backward_inductor`, `backward_kernels` | The same two for the compiled backward graph |
    """

    name: str
    """The name of the stage."""
    text: str
    """The graph as its compiler prints it."""
    nodes: list[Node]
    """The nodes, in an order in which they can run."""
    #: `python`, `inductor` (Python that embeds C++ or Triton), `mlir` or `text`.
    language: str = "python"
    before: "Stage | None" = None
    """From `trace`: the graph before decomposition and functionalization."""
    note: str = ""
    """What a reader should know about how the stage was obtained."""
    #: From `trace`: the lines of each file that the nodes point into.
    sources: dict[str, list[str]] = field(default_factory=dict)

    def node(self, name: str) -> Node:
        """Returns the node with this name.

        Raises:
            KeyError: If the stage has no such node.
        """
        for node in self.nodes:
            if node.name == name:
                return node
        raise KeyError(f"stage {self.name!r} has no node {name!r}")

    def __repr__(self) -> str:
        return f"<Stage {self.name}: {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        return self.text
