"""Groups a log's compiles into calls, since a log does not say where a call begins."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from inspector.model import Break, BreakKind, Cause, Journal, Limit, Location, Outcome
from inspector.model.cache_keys import HeldCache
from inspector.observe.hub import OpenCall
from inspector.observe.sources import caller_of, in_package, library_of
from inspector.torch_trace.assembler import Compile, Frame
from inspector.torch_trace.log.causes import explain
from inspector.torch_trace.parsers.stacks import plain_function, resumed_name
from inspector.torch_trace.splits import Splits

_UNTOLD = "This version of torch does not log the reason."


@dataclass(slots=True)
class _InferredCall(OpenCall):
    callers: tuple[Frame, ...] = ()
    frames: set[str] = field(default_factory=set)
    #: Every line on the stack at one of its graph breaks.
    broke_at: set[tuple[str, int]] = field(default_factory=set)
    started: float = 0.0
    seconds: float = 0.0
    error: str = ""

    def holds(self, compile_: Compile, owner: str | None) -> bool:
        depth, callers = len(self.callers), compile_.callers
        if compile_.frame in self.frames or self.error or callers[:depth] != self.callers:
            return False
        if len(callers) == depth or not self.broke_at:
            return owner == self.function and _resumes(compile_)
        # The first caller that the outermost frame's stack left out is the line of the call.
        site = callers[depth]
        return (site.file, site.line) in self.broke_at or in_package(site.file, "torch")


class CallGrouper:
    """Writes compiles into a journal as calls, compilations, breaks and limits."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._call: _InferredCall | None = None
        #: By frame, the compiles that left a cache entry.
        self._entries: dict[str, list[Compile]] = {}
        self._kept: set[Compile] = set()
        #: The compiled callable in whose call a function was last compiled.
        self._owners: dict[tuple[str, str], str] = {}
        #: Whether a function was first compiled inside the call of another.
        self._is_inner: dict[Frame, bool] = {}
        self._ids: Counter[str] = Counter()
        self._splits = Splits()
        #: By compiled callable, the guards of its first frame.
        self._first_guards: dict[str, str] = {}

    def add(self, compile_: Compile) -> None:
        if compile_.id.endswith("/0"):
            self._entries.pop(compile_.frame, None)
        earlier, compilation = self._entries.setdefault(compile_.frame, []), compile_.compilation
        previous, causes = explain(compile_, earlier)
        if compile_.code is None and earlier:
            compile_.code, compile_.callers = earlier[-1].code, earlier[-1].callers
        # A compile that was refused has no guards to tell its class by.
        whole = _name(earlier[-1] if earlier and compile_.refused_at is not None else compile_)
        name = compilation.function = resumed_name(
            whole, compile_.code.name if compile_.code else ""
        )
        compilation.continues = whole if _resumes(compile_) else ""
        call = self._call_of(compile_, whole)
        call.seconds += compilation.seconds
        causes = self._place(compile_, call, causes)
        # What a resumed frame is handed changes only because the call's inputs did.
        call.blame([each for each in causes if not (_resumes(compile_) and _echoes(each, call))])
        if _resumes(compile_) and not call.broke_at:
            self._add_untold_break(compile_, call)
        for site, stack in compile_.breaks:
            call.broke_at.update(stack)
            skipped = name if site.skipped else ""
            site = replace(site, function=call.function, skipped=skipped)
            self._journal.add_break(site)
            self._splits.add(site, stack)
            compilation.ends_at = site.origin
        if compile_.refused_at is not None:
            limit = compile_.refused_at or len(earlier)
            self._journal.add_limit(Limit(name, limit, tuple(causes), compilation.limit_kind))
            return
        is_empty = compile_.finished and not (compilation.error or compile_.artifacts.guard_tree)
        if (is_empty or compile_.gave_up) and any(each.artifacts.guard_tree for each in earlier):
            skipped_ids = [each.compilation.id for each in earlier if each in self._kept]
            self._journal.held.append(HeldCache(skipped=skipped_ids))
        if not compilation.error:
            earlier.append(compile_)
        call.error = compilation.error = "" if compile_.gave_up else compilation.error
        if not compile_.finished:
            self._journal.note(f"The log is cut off inside compile {compile_.id}, of `{name}`.")
            compilation.error = "The log ends before this compile does."
        if compile_.artifacts.texts or call.error:
            self._keep(compile_, causes, previous)
            call.add(compilation, Outcome.RECOMPILE if causes else Outcome.COMPILE)

    def _add_untold_break(self, compile_: Compile, call: _InferredCall) -> None:
        """In an old log, a break may show only in the name of the frame that resumes after it."""
        assert compile_.code is not None
        at = compile_.code.file, int(compile_.code.name.rpartition("_")[2][:9])
        if all(site.function != call.function for site in self._journal.breaks):
            site = Break(BreakKind.OTHER, _UNTOLD, Location(*at), call.function)
            self._journal.add_break(site)
            self._splits.add(site, [at])

    def _place(self, compile_: Compile, call: _InferredCall, causes: list[Cause]) -> list[Cause]:
        """Notes who called, and tells the caller's arguments from the locals of inner frames."""
        compilation, code = compile_.compilation, compile_.code or Frame("", 0, "")
        # The stack lacks its innermost callers, so a library is believed only if it calls itself.
        caller = caller_of(reversed(call.callers))
        compilation.caller = caller if caller.library == library_of(code.file) != "" else None
        if not (_resumes(compile_) or self._is_inner.get(code)):
            self._first_guards[call.function] = compile_.artifacts.guard_tree
            return causes
        compilation.split_at = self._splits.find(
            call.function, compile_.frame, code.file, code.name
        )
        if not (compilation.split_at or _resumes(compile_)):
            return causes
        guards = self._first_guards.get(call.function, "")
        return [c if f"L['{c.path.name}']" in guards else c.as_local() for c in causes]

    def _call_of(self, compile_: Compile, name: str) -> _InferredCall:
        code = compile_.code or Frame("", 0, "")
        key = code.file, plain_function(code.name)
        owner = self._owners.get(key)
        inner = _resumes(compile_) or self._is_inner.get(code)
        if self._call is None or inner is False or not self._call.holds(compile_, owner):
            self.close_call()
            function, started = owner if owner and inner else name, compile_.compilation.started
            self._call = _InferredCall(function, callers=compile_.callers, started=started)
        self._is_inner.setdefault(code, bool(self._call.frames))
        self._call.frames.add(compile_.frame)
        self._owners[key] = self._call.function
        return self._call

    def close_call(self) -> None:
        call, self._call = self._call, None
        if call and (call.compilations or call.causes or call.broke_at):
            self._journal.calls.add(call.finished(call.started, call.seconds, call.error))

    def _keep(self, compile_: Compile, causes: list[Cause], previous: Compile | None) -> None:
        compilation, artifacts, code = compile_.compilation, compile_.artifacts, compile_.code
        self._ids[compile_.id] += 1
        if self._ids[compile_.id] > 1:
            compilation.id += f".{self._ids[compile_.id]}"
        # A log does not name the backend, and only inductor leaves marks of its own.
        stages = {name for part in artifacts.parts for name in part.texts}
        compilation.backend = "inductor" if {"inductor", "kernels"} & stages else ""
        compilation.location, compilation.causes = code and Location(*code[:2]), tuple(causes)
        compilation.previous = previous.compilation.id if previous in self._kept else None
        compilation.dispatches_unseen = True
        compilation._guard_tree = artifacts.guard_tree
        self._kept.add(compile_)
        self._journal.compilations.append(compilation)


def _resumes(compile_: Compile) -> bool:
    return compile_.code is not None and plain_function(compile_.code.name) != compile_.code.name


def _echoes(cause: Cause, call: OpenCall) -> bool:
    change = cause.kind, cause.before, cause.after
    return any(change == (known.kind, known.before, known.after) for known in call.causes)


def _name(compile_: Compile) -> str:
    """A method goes by its class, which only the guard on `self` tells."""
    if compile_.code is None:
        return f"frame {compile_.frame}"
    name = plain_function(compile_.code.name)
    wrapper = name == "inner" and in_package(compile_.code.file, "torch")
    holder = "fn" if wrapper else "self"
    tree = compile_.artifacts.guard_tree
    start = tree.find(f"source=L['{holder}'], ")
    found = start >= 0 and re.search(r"type=<class '(?:.*?\.)?(\w+)'>", tree[start : start + 500])
    if found and found[1] not in ("function", "method"):
        # A module's call leads to `forward`, whatever a decorator calls the function around it.
        by_module = any(each.name == "_wrapped_call_impl" for each in compile_.callers[-3:])
        decorated = by_module and re.search(r"source=L\['(?:kw)?args'\]", tree)
        name = f"{found[1]}.{'forward' if wrapper or decorated else name}"
    return name
