"""The small records that hang off a compilation or a recording."""

from dataclasses import dataclass, field
from enum import StrEnum

from inspector.model.causes import Cause
from inspector.model.fixes import Advice, Attempt, Proof
from inspector.model.source import Location


@dataclass(frozen=True, slots=True)
class Guard:
    """One condition that a cache entry puts on later calls."""

    #: The variable in the user's names, or `settings` for the state around the call.
    name: str
    #: The condition in plain words.
    text: str
    raw: str = ""
    location: Location | None = None
    #: True for checks on library internals, which a reader rarely needs.
    boilerplate: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.text}"


class BreakKind(StrEnum):
    DATA_BRANCH = "data_branch"
    ITEM = "item"
    DYNAMIC_SHAPE = "dynamic_shape"
    SIDE_EFFECT = "side_effect"
    UNTRACEABLE_CALL = "untraceable_call"
    EXPLICIT = "explicit"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Break:
    """A graph break: a place in the code where dynamo had to end a graph."""

    kind: BreakKind
    """The sort of break.

    One of `data_branch`, `item`, `dynamic_shape`, `side_effect`, `untraceable_call`, `explicit` and
    `other`.
    """
    reason: str
    """Torch's explanation."""
    location: Location | None = None
    """The line of your code that leads to the break."""
    function: str = ""
    """The compiled function whose call ran into the break."""
    skipped: str = ""
    """The function that runs uncompiled because of this break, if any."""
    culprit: str = ""
    """What breaks, where the line does not say: a PyTensor Op, a tensor subclass or a mode."""
    #: True if torch's own code breaks here by design, as its optimizers do.
    internal: bool = False
    #: True if `skipped` is compiled up to the break, and only its rest is not.
    skips_rest: bool = False
    title: str = ""
    """Torch's short name for this kind of graph break."""
    id: str = ""
    """Its id in torch's graph break registry, such as `GB0170`."""
    #: The expression that could not be traced, and the type of the value at fault in it.
    expression: str = ""
    operand: str = ""
    library: str = ""
    """If the line that breaks is in a library, the name of that package."""
    inner: Location | None = None
    """That line of the library."""
    layer: str = ""
    """The library code around that line."""
    #: A flag of `torch._dynamo.config` under which dynamo traces this code.
    option: str = ""
    #: The function that prints or logs, as it is spelt from outside: `logging.Logger.info`.
    logger: str = ""
    #: The type of an exception that the code itself raised while it was traced.
    raised: str = ""
    #: True if `culprit` is an Op that PyTensor's rewrites made, and the user never wrote.
    is_derived: bool = False
    #: True if it is inside a function that is passed to `torch.utils.checkpoint`.
    in_checkpoint: bool = False
    #: The user's line that made the compiled call.
    called_at: Location | None = None

    @property
    def origin(self) -> Location | None:
        """The line that breaks, whoever wrote it."""
        return self.inner or self.location

    @property
    def subject(self) -> str:
        """By the text of its line, since an edit above it changes the number."""
        return f"{self.function}: {self.kind} in {self.origin.code if self.origin else self.title}"

    def __str__(self) -> str:
        where = f" at {self.location}" if self.location else ""
        return f"{self.kind}{where}: {self.reason}"


@dataclass(frozen=True, slots=True)
class Caller:
    """The code that called a compiled callable, which decides what the user can change."""

    #: The user's innermost line.
    location: Location | None = None
    #: If a library stands between that line and the call: its package, and the function of it
    #: that the user called.
    library: str = ""
    entry: str = ""
    #: True if the user's code has a `DataLoader`.
    has_loader: bool = False
    #: For a module that the user did not write: by parameter, what their line passes for it.
    passes: tuple[tuple[str, str], ...] = ()
    #: The library that calls `torch.compile` for the user, if that is known.
    compiled_by: str = ""


class LimitKind(StrEnum):
    #: `torch._dynamo.config.recompile_limit`.
    CONFIG = "config"
    #: The limit on all compiles of one piece of code, whatever their backend or module.
    ACCUMULATED = "accumulated"
    #: The option `recompile_limit` of `torch.compile`.
    OWN = "own"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Limit:
    """A function reached the recompile limit, so calls that miss now run eagerly."""

    function: str
    limit: int
    causes: tuple[Cause, ...] = ()
    kind: LimitKind = LimitKind.CONFIG
    #: The limit that a later call had, if it was higher and the call still ran eagerly.
    raised_to: int = 0
    #: The limit of the thread that began recording, if the compile ran on one with another.
    on_other_thread: int = 0


@dataclass(frozen=True, slots=True)
class Finding:
    """A problem worth acting on, with advice. Code in `message` and `fix` is in backticks."""

    kind: str
    """The kind of problem, such as `graph_break`. The manual has an entry for each."""
    message: str
    """What happened, and why."""
    fix: str = ""
    """What to do about it."""
    seconds: float = 0.0
    """The time that the problem cost, or 0 if it is not known."""
    location: Location | None = None
    """The line to look at."""
    compilation: str = ""
    """The id of the compilation that shows it best."""
    patch: str | None = None
    """A unified diff that fixes it, or `None`. All findings that one patch fixes share it."""
    proof: Proof | None = None
    """The measurements that verified the patch, or `None`."""
    rejected: tuple[Attempt, ...] = ()
    """The edits that were left out of the patch, each with its `edit` and the `objection`."""
    #: Names for the values and the breaks that it is about, which are the same in another run.
    subjects: tuple[str, ...] = field(default=(), compare=False, repr=False)
    #: True if `fix` only says that nothing is to be done, or that no fix is known.
    accepts: bool = field(default=False, compare=False, repr=False)
    remedy: Advice | None = field(default=None, compare=False)
    """The advice as data: a `kind`, such as `mark_dynamic`, and its `fields`.

    If `fix` has several parts, this is the first. With a patch, it is the edit that was kept.
    """
    code: str = field(default="", compare=False, repr=False)
    """The code that `fix` recommends, ready to paste. Empty if the advice has no single snippet."""

    @property
    def is_untried(self) -> bool:
        """Whether `fix` is a suggestion that has not been run and verified."""
        is_run = self.remedy is not None and self.remedy.kind == "use_workaround"
        return not is_run and bool(self.fix) and not self.accepts and self.proof is None

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()


@dataclass(frozen=True, slots=True)
class Mutation:
    """An in-place write in a compiled graph, and what the compiler made of it."""

    op: str
    """The operation that writes."""
    schema: str
    """Its schema."""
    target: str
    """Your name for the tensor that it writes."""
    copied: bool | None
    """Whether inductor left a copy. None if inductor's graph was not seen."""
    location: Location | None = None
    """The source line."""
    target_kind: str = ""
    """`input`, `buffer`, `view` or `intermediate`."""
    became: tuple[str, ...] = ()
    """The functional operations that replaced it."""
    size: str = ""
    """The size of the copy that was left."""
    functional_schema: str = ""
    """The schema of its functional form."""
    node: str = ""
    """Its node in the `dynamo` stage."""


@dataclass(frozen=True, slots=True)
class Dispatch:
    """An operation that was offered to a `__torch_function__` handler during tracing."""

    op: str
    """The operation."""
    handler: str
    """The class of the handler."""
    declined: bool
    """Whether the handler returned `NotImplemented`."""
    location: Location | None = None
    """The line that called the operation."""
    handler_kind: str = ""
    """`mode`, `subclass` or `object`."""
    depth: int = 0
    """How many other handlers were running at the time."""
    nodes: tuple[str, ...] = ()
    """The nodes of the `dynamo` stage that resulted."""
    became: tuple[str, ...] = ()
    """The operations that the handler ran instead, if it changed the operation."""
