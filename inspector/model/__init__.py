"""Plain facts about what a compiler did. Nothing here imports a compiler."""

from inspector.model.builds import Build, Code
from inspector.model.calls import Call, CallLog, Forecast, Outcome
from inspector.model.causes import Cause, CauseKind, Dimension, Part, Use
from inspector.model.checks import Accuracy, Check, Deviation, Spread, Verdict, Watched
from inspector.model.compilation import Compilation, Config, Detail, Span
from inspector.model.fixes import Advice, Attempt, Proof, Repair
from inspector.model.fusion import Buffer, Loop, Unfused, UnfusedKind
from inspector.model.graph import Kernel, KernelKind, Node, NodeKind, Stage
from inspector.model.journal import Journal
from inspector.model.paths import Path, Role, Root
from inspector.model.problems import (
    CudagraphSkip,
    CudagraphSkipKind,
    Failure,
    FailureKind,
    Hazard,
    HazardKind,
    KeyChange,
    KeyPart,
    Skip,
    SkipKind,
    Specialization,
    Tool,
)
from inspector.model.profiles import Allocation, Job, Outside, Overhead, Profile, Timing
from inspector.model.records import (
    Break,
    BreakKind,
    Caller,
    Dispatch,
    Finding,
    Guard,
    Limit,
    LimitKind,
    Mutation,
)
from inspector.model.results import OpSchema, SchemaKind
from inspector.model.rewrites import Rewrite, RewriteKind
from inspector.model.source import Location
from inspector.model.tunings import Restart, Trial, Tuning
from inspector.model.values import Described, Sizes, Value
