"""Plain facts about what a compiler did. Nothing here imports a compiler."""

from inspector.model.calls import Call, CallLog, Outcome
from inspector.model.causes import Cause, CauseKind
from inspector.model.compilation import STAGE_ORDER, Compilation
from inspector.model.graph import Node, NodeKind, Stage
from inspector.model.journal import Journal
from inspector.model.records import (
    Break,
    BreakKind,
    Dispatch,
    Finding,
    Guard,
    Limit,
    Mutation,
    Rewrite,
)
from inspector.model.results import Check, OpSchema, SchemaKind
from inspector.model.source import Location

__all__ = [
    "STAGE_ORDER",
    "Break",
    "BreakKind",
    "Call",
    "CallLog",
    "Cause",
    "CauseKind",
    "Check",
    "Compilation",
    "Dispatch",
    "Finding",
    "Guard",
    "Journal",
    "Limit",
    "Location",
    "Mutation",
    "Node",
    "NodeKind",
    "OpSchema",
    "Outcome",
    "Rewrite",
    "SchemaKind",
    "Stage",
]
