"""One cache entry: its guards, its graph at every stage, and the links between them."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from inspector.errors import InspectorError
from inspector.model import repro, steps
from inspector.model.cache_keys import Key
from inspector.model.causes import Cause
from inspector.model.graph import Node, Stage
from inspector.model.links import Links
from inspector.model.problems import CudagraphSkip, Failure, KeyChange, Specialization
from inspector.model.records import Caller, Dispatch, Guard, LimitKind, Mutation
from inspector.model.rewrites import Rewrite
from inspector.model.source import Location
from inspector.model.statements import Graph, statements

# Any other stage stays behind the one that it was added after.
_USUAL_ORDER = (
    *("pytensor", "rewritten", "funcified", "c", "jaxpr", "stablehlo", "traced", "exported"),
    *("dynamo", "bytecode", "aten", "backward"),
    *("inductor", "kernels", "backward_inductor", "backward_kernels"),
)

#: The backends of compiles that are made ahead of any call.
EXPORT, AOT_INDUCTOR = "export", "aot_inductor"
#: A key of `Compilation.settings`.
MATMUL_PRECISION = "the float32 matmul precision"
#: The repr of each of torch's settings, under a name such as `inductor.pattern_matcher`.
Config = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Span:
    """A phase of a compile, under the compiler's own name for it. Phases nest by their times."""

    name: str
    #: In seconds since the epoch, as are all start times.
    started: float
    seconds: float


@dataclass(slots=True)
class Detail:
    """The bulky part of a compilation, which is worked out only when someone looks."""

    stages: dict[str, Stage] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    mutations: list[Mutation] = field(default_factory=list)
    #: With the passes that changed nothing.
    rewrites: list[Rewrite] = field(default_factory=list)
    #: For `jit` and JAX, what `guards` says in words.
    key: Key | None = None
    #: What could not be worked out, and why.
    notes: list[str] = field(default_factory=list)


#: Fills in or amends a fresh `Detail`. It may run again, and must hold only plain data.
Step = Callable[[Detail], None]

_building = threading.RLock()


@dataclass(eq=False, repr=False)
class Compilation:
    """A graph that a compiler built or failed to build, with its guards and stages."""

    id: str
    """Torch's compile id, such as `0/1`. An id that repeats after a reset gets a suffix."""
    function: str
    """The name of the compiled function or module."""
    seconds: float = 0.0
    """How long the compile took."""
    backend: str = ""
    """The backend, such as `inductor`."""
    device: str = ""
    """The devices that the graph uses."""
    location: Location | None = None
    """Where the compiled code begins."""
    previous: str | None = None
    """For a recompile, the id of the closest cache entry that the call missed."""
    causes: tuple[Cause, ...] = ()
    """For a recompile, why the call missed that entry."""
    symbols: dict[str, str] = field(default_factory=dict)
    """What each symbolic or unbacked size stands for."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds by phase. The phases do not overlap."""
    disk_cache: str = ""
    """`hit`, `miss` or `bypass`. Empty if no disk cache lookup was seen."""
    modes: tuple[str, ...] = ()
    """The class names on the `__torch_function__` mode stack, outermost first."""
    dispatches: list[Dispatch] = field(default_factory=list)
    """The operations that were offered to `__torch_function__` handlers during tracing."""
    #: True if the graph writes into a tensor, so that `mutations` is worth working out.
    mutates: bool = False
    error: str = ""
    """The exception, if the compile failed."""
    #: True if PyTensor wrote the code, so that advice about torch code does not apply.
    generated: bool = False
    rank: int | None = None
    """The rank of the process, in a distributed job."""
    #: The lines of each file that the locations point into.
    sources: dict[str, list[str]] = field(default_factory=dict)
    #: True once the graphs and guards were let go to bound memory.
    dropped: bool = False
    #: The cache entries that counted towards dynamo's recompile limit once this one was added,
    #: and that limit. Both are 0 where there is no limit, or the compile was not seen.
    entries: int = 0
    limit: int = 0
    limit_kind: LimitKind = LimitKind.CONFIG
    #: For the code after a graph break, the function that it is a part of.
    continues: str = ""
    #: True if Ctrl-C ended the compile, so that `error` is no fault of the code.
    interrupted: bool = False
    started: float = 0.0
    """The start time in seconds since the epoch, or 0 if the compile was not seen."""
    spans: list[Span] = field(default_factory=list)
    failure: Failure | None = None
    caller: Caller | None = None
    #: `torch.compile`'s option of that name.
    dynamic: bool | None = None
    #: If this code is compiled apart because of a graph break, the line that breaks.
    split_at: Location | None = None
    #: True if the nearest entry was built for another instance of the same class.
    other_instance: bool = False
    #: Another compiled callable that has entries in the same cache.
    shares_with: str = ""
    #: True if `dispatches` is empty only because nothing watched the compile.
    dispatches_unseen: bool = False
    #: The line of the graph break that ends this graph.
    ends_at: Location | None = None
    cudagraph_skips: list[CudagraphSkip] = field(default_factory=list)
    #: Why the disk cache did not serve it. Empty for a first compile.
    cache_changes: tuple[KeyChange, ...] = ()
    #: Torch's reason, if AOTAutograd's cache refuses the graph, so that every run traces it again.
    aot_bypass: str = ""
    #: Compiles under the same settings share one object.
    config: Config = field(default_factory=dict)
    #: Those of inductor's settings that are not at their defaults.
    options: dict[str, str] = field(default_factory=dict)
    #: The value that each symbolic size had.
    hints: dict[str, str] = field(default_factory=dict)
    #: The number of operations that dynamo captured.
    operations: int = 0
    #: The collectives in the order that they are launched, forward and then backward.
    collectives: tuple[str, ...] = ()
    specializations: list[Specialization] = field(default_factory=list)
    #: By name, the settings of its first call in the recording that no guard holds.
    settings: dict[str, str] = field(default_factory=dict)
    #: True if the compile imported modules, so that its time holds some of torch's start-up.
    starts_up: bool = False

    def __post_init__(self) -> None:
        #: From a log: the printed guards, to compare ranks without building the detail.
        self._guard_tree = ""
        self._steps: list[Step] = []
        self._built: tuple[Detail, Links] | None = None
        #: Grows whenever the detail may have changed.
        self._revision = 0

    @property
    def stages(self) -> dict[str, Stage]:
        """The graph at each stage of compilation, by name and in order. See `Stage`."""
        return self._build()[0].stages

    @property
    def guards(self) -> list[Guard]:
        """The conditions that a call must meet to reuse this graph.

        Each has a `name`, a `text` in plain words, the `raw` guard, and a `boilerplate` flag for
        checks on library internals.
        """
        return self._build()[0].guards

    @property
    def mutations(self) -> list[Mutation]:
        """The in-place writes in the graph, and what the compiler made of them."""
        return self._build()[0].mutations

    @property
    def rewrites(self) -> list[Rewrite]:
        """PyTensor's rewrites and inductor's passes that were seen to change the graph."""
        seen = (each for each in self._build()[0].rewrites if each.changes)
        # Left out is what reads the same before and after, such as a merge of equal nodes.
        return [each for each in seen if each.before != each.after or not each.has_difference]

    def statements(self, stage: str) -> Graph:
        """Returns a stage as statements, the form that the results of `steps` apply to.

        Args:
            stage: The name of the stage.

        Raises:
            InspectorError: If there is no such stage.
        """
        if stage not in self.stages:
            raise InspectorError(f"no stage {stage!r}; there are: {', '.join(self.stages)}")
        return statements(self.stages[stage])

    def steps(self, stage: str) -> list[Rewrite]:
        """Returns the steps from the previous stage to this one, including any without effect.

        Args:
            stage: The name of the stage that the steps lead to.

        Raises:
            InspectorError: If no steps lead to that stage.
        """
        detail = self._build()[0]
        if stage not in (routes := steps.routes(detail.stages)):
            known = ", ".join(routes) or "none"
            raise InspectorError(f"no steps lead to a stage {stage!r}; they lead to: {known}")
        return steps.steps_to(
            detail.stages[stage], detail.stages, detail.rewrites, detail.mutations
        )

    @property
    def is_native(self) -> bool:
        """Whether it is on one of PyTensor's own backends, which build before the first call."""
        return self.generated and self.backend in ("numba", "c", "python")

    def related(self, stage: str, node_name: str) -> dict[str, list[Node]]:
        """Finds the counterparts of a node in the other stages.

        Args:
            stage: The name of the node's stage, such as `"dynamo"`.
            node_name: The name of the node.

        Returns:
            The node itself and its counterparts, by stage name.
        """
        return self._build()[1].related(stage, node_name)

    def repro(self) -> str:
        """Returns a script that compiles the graph on random inputs and compares with eager."""
        return repro.script(self)

    def _add_cudagraph_skip(self, skip: CudagraphSkip) -> None:
        if all(known.reason != skip.reason for known in self.cudagraph_skips):
            self.cudagraph_skips.append(skip)

    def _add_step(self, step: Step) -> None:
        with _building:
            if not self.dropped:
                self._steps.append(step)
                self._refresh()

    def _refresh(self) -> None:
        """Has the steps run again, after the data that one of them reads has grown."""
        with _building:
            self._built = None
            self._revision += 1

    def _without_detail(self) -> None:
        with _building:
            self._steps = []
            self._refresh()
            self.sources, self.dispatches, self.spans, self.dropped = {}, [], [], True

    def _build(self) -> tuple[Detail, Links]:
        with _building:
            if self._built is None:
                detail = Detail()
                for step in self._steps:
                    step(detail)
                detail.stages = {name: detail.stages[name] for name in _ordered(detail.stages)}
                self._built = detail, Links(detail.stages)
            return self._built

    def __repr__(self) -> str:
        return f"<Compilation {self.id} of {self.function}>"


def _ordered(names: Iterable[str]) -> list[str]:
    places, place = {}, -1
    for name in names:
        place = places[name] = _USUAL_ORDER.index(name) if name in _USUAL_ORDER else place
    return sorted(places, key=places.__getitem__)
