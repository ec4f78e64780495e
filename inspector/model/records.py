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
    """One place where dynamo had to end a graph."""

    kind: BreakKind
    reason: str
    location: Location | None = None
    #: The compiled callable whose call met the break.
    function: str = ""
    #: The function that runs uncompiled because of this break, if any.
    skipped: str = ""
    #: What breaks, where the line does not say: a PyTensor Op, a tensor subclass or a mode.
    culprit: str = ""
    #: True if torch's own code breaks here by design, as its optimizers do.
    internal: bool = False
    #: True if `skipped` is compiled up to the break, and only its rest is not.
    skips_rest: bool = False
    #: Torch's short name for this kind of break, and its id in torch's list, such as `GB0170`.
    title: str = ""
    id: str = ""
    #: The expression that could not be traced, and the type of the value at fault in it.
    expression: str = ""
    operand: str = ""
    #: Where the breaking line is not the user's: its package, that line, and the code around it.
    library: str = ""
    inner: Location | None = None
    layer: str = ""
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
    """Something worth acting on. Code in `message` and `fix` stands in backticks."""

    kind: str
    message: str
    fix: str = ""
    seconds: float = 0.0
    location: Location | None = None
    #: The id of the compilation that shows it best.
    compilation: str = ""
    #: A unified diff that removes it, and what running that showed. None if nothing was proven.
    patch: str | None = None
    proof: Proof | None = None
    #: The edits that were run and not kept.
    rejected: tuple[Attempt, ...] = ()
    #: Names for the values and the breaks that it is about, which are the same in another run.
    subjects: tuple[str, ...] = field(default=(), compare=False, repr=False)
    #: True if `fix` only says that nothing is to be done, or that no fix is known.
    accepts: bool = field(default=False, compare=False, repr=False)
    #: The advice in `fix`, as data. Where `fix` has several parts, it is the first.
    remedy: Advice | None = field(default=None, compare=False)

    @property
    def is_untried(self) -> bool:
        """Whether `fix` is advice that nothing has run."""
        is_run = self.remedy is not None and self.remedy.kind == "use_workaround"
        return not is_run and bool(self.fix) and not self.accepts and self.proof is None

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()


@dataclass(frozen=True, slots=True)
class Mutation:
    """An operation that writes into a tensor, and what the compiler made of it."""

    op: str
    schema: str
    #: What was written, in the user's names.
    target: str
    #: Whether inductor left a copy. None if inductor's graph was not seen.
    copied: bool | None
    location: Location | None = None
    #: `input`, `buffer`, `view` or `intermediate`.
    target_kind: str = ""
    #: The functional operations that replaced it.
    became: tuple[str, ...] = ()
    #: The size of the copy that was left.
    size: str = ""
    functional_schema: str = ""
    #: Its node in the `dynamo` stage.
    node: str = ""


@dataclass(frozen=True, slots=True)
class Dispatch:
    """One offer of an operation to a `__torch_function__` handler."""

    op: str
    handler: str
    declined: bool
    location: Location | None = None
    #: `mode`, `subclass` or `object`.
    handler_kind: str = ""
    #: How many other handlers were running at the time.
    depth: int = 0
    #: The nodes of the `dynamo` stage that came of it.
    nodes: tuple[str, ...] = ()
    #: What the handler ran in its place, if that was not just the same operation.
    became: tuple[str, ...] = ()
