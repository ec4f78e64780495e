"""What lets a repeated call be logged without a look at its function or its arguments."""

import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from inspector.model import CallLog, Cause, Journal
from inspector.model.calls import Appender, Run
from inspector.observe import hub


@dataclass(slots=True)
class Plan:
    """Where to log a call that runs the same code as an earlier one, while nothing has changed."""

    #: Plans are forgotten when these change, but another thread may be making one just then.
    journals: tuple[Journal, ...] = ()
    runs: Sequence[tuple[CallLog, Run]] = ()
    hooks_registered: int = 0
    #: Keeps alive the code, or for an eager call the causes, whose ids are this plan's key.
    keyed: object = None
    #: Set where the code alone does not tell calls apart. Reading the callable costs microseconds.
    callee: "weakref.ref[Any] | None" = None
    #: Whether its calls have one log to go to, and run code that no other code equals.
    is_plain: bool = False
    #: While this is set, a call that ran this code is handed to `append`, under `index`.
    codes: list[CodeType] | None = None
    append: Appender = deque[Any](maxlen=0).append
    index: int = 0
    #: The plan of the call that last came after it. A loop makes its calls in the same order.
    successor: "Plan | None" = None

    def repeat(self, codes: list[CodeType], nanoseconds: int, started: int) -> None:
        for log, run in self.runs:
            log.repeat(run, nanoseconds, started)
            if self.is_plain and self.codes is None and (append := log.appender(run)):
                self.append, self.index, self.codes = append, run.index, list(codes)

    def forget(self) -> None:
        """A thread may still hold it as its last."""
        self.is_plain, self.codes, self.keyed, self.successor = False, None, None, None


@dataclass(slots=True)
class Thread:
    state: hub.ThreadState
    #: The code that the open call has run from dynamo's cache.
    codes: list[CodeType] = field(default_factory=list)
    #: Why the call will miss, if its callable is at the recompile limit.
    misses: list[Cause] | None = None
    #: The plan of its last repeated call.
    plan: Plan = field(default_factory=Plan)

    def advance(self) -> Plan | None:
        """Moves on to the successor of the last plan, if the open call ran that one's code."""
        plan = self.plan.successor
        if plan is None or self.codes != plan.codes:
            return None
        self.plan = plan
        return plan

    def follow(self, plan: Plan) -> None:
        if plan is not self.plan:
            self.plan.successor, self.plan = plan, plan

    def key(self) -> object:
        """What the open call's plan is filed under."""
        return tuple(map(id, self.codes)) or id(self.misses)


class CodeSink(threading.local):
    """Gives each thread the code objects that it runs from dynamo's cache.

    An exception in dynamo's callback aborts the process, and Ctrl-C can raise in any Python
    code. So calling this object runs only C: a property, a thread-local lookup, an append.
    """

    __call__ = property(operator.attrgetter("append"))
    append: Callable[[CodeType], None] = deque[CodeType](maxlen=0).append
