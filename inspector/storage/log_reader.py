"""A `TORCH_TRACE` log as journals, one for each process that wrote to it."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from inspector.model import Call, Cause, Compilation, Journal, Limit, Outcome
from inspector.observe.privacy import redact, shorten
from inspector.observe.sources import in_package
from inspector.parsing.stacks import plain_function
from inspector.storage.limits import Foreign, Unreadable
from inspector.storage.log_causes import explain
from inspector.storage.log_compiles import Compile, Frame, Process
from inspector.storage.log_records import Label, Scanner
from inspector.storage.streams import Content

NO_HITS = (
    "A TORCH_TRACE log holds no cache hits, so only the calls that compiled are shown. "
    "To see every call, record with `inspector run`."
)
CUT = "The log is cut off, as when a job is killed. All that was whole before the cut is shown."
_NEITHER = "it is neither a recording nor a TORCH_TRACE log"
_UNFINISHED = "The log ends before this compile does."


def read_log(content: Content) -> list[Journal]:
    # A checkpoint beside the logs is not worth reading to its end.
    if b"\0" in content.head[:1000] and b'] {"' not in content.head:
        raise Foreign(_NEITHER)
    scanner = Scanner(content)
    processes: dict[tuple[Label, bytes], Process] = {}
    labels: dict[bytes, Label] = {}
    for record in scanner:
        # A bare line belongs with the labelled ones of its process, before it or after.
        labels[record.process] = record.label or labels.get(record.process)
        key = labels[record.process], record.process
        if key not in processes:
            processes[key] = processes.pop((None, record.process), Process())
        processes[key].take(record)
    cut = scanner.cut or content.cut
    if not processes:
        if cut:
            raise Unreadable("it is cut off before the end of its first record")
        if re.search(rb"[VIW]\d{4} [\d:.]+ \d+ \S+\] \[\d+/\d+", content.head):
            raise Foreign("it is torch's text log; set TORCH_TRACE=FOLDER to get one that opens")
        raise Foreign(_NEITHER)

    parts = [
        _journal(process, rank, compiles)
        for (label, _), process in processes.items()
        for rank, compiles in _by_rank(process, label).items()
    ]
    # Inductor's workers write a few records and compile nothing.
    parts = [part for part in parts if len(part.calls) or part.notes[1:]] or parts[:1]
    if cut:
        for part in parts:
            part.note(CUT)
    return parts


def _by_rank(process: Process, label: Label) -> dict[int | None, list[Compile]]:
    """Containers give every rank the same process id, and records from before `init` no rank."""
    told = next((each.rank for each in process.compiles if each.rank is not None), None)
    rank = label[1] if told is None and label else told
    groups: dict[int | None, list[Compile]] = {rank: []}
    for each in process.compiles:
        rank = rank if each.rank is None else each.rank
        groups.setdefault(rank, []).append(each)
    return groups


def _journal(process: Process, rank: int | None, compiles: list[Compile]) -> Journal:
    journal = Journal(origin="log", environment=dict(process.environment), notes=[NO_HITS])
    if rank is not None:
        journal.environment["rank"] = str(rank)
    teller = _Teller(journal)
    for each in compiles:
        # `torch.export` takes an id for its records without dynamo compiling anything.
        if each.started or each.finished or each.reasons:
            teller.tell(each)
    teller.close_call()
    if process.damaged:
        journal.note(f"Records of the log that are damaged and were left out: {process.damaged}.")
    return journal


@dataclass
class _OpenCall:
    """Compiles that seem to belong to one call: a log does not say where calls begin."""

    function: str
    callers: tuple[Frame, ...]
    frames: set[str] = field(default_factory=set)
    #: Every line on the stack at one of its graph breaks.
    broke_at: set[tuple[str, int]] = field(default_factory=set)
    compilations: list[Compilation] = field(default_factory=list)
    causes: dict[str, Cause] = field(default_factory=dict)
    outcome: Outcome = Outcome.EAGER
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

    def at_least(self, outcome: Outcome) -> None:
        self.outcome = min(self.outcome, outcome, key=list(Outcome).index)


class _Teller:
    """Writes compiles into a journal as calls, compilations, breaks and limits."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._call: _OpenCall | None = None
        #: By frame, the compiles that left a cache entry.
        self._entries: dict[str, list[Compile]] = {}
        self._compilations: dict[Compile, Compilation] = {}
        self._names: dict[Compile, str] = {}
        #: The compiled callable in whose call a function was last compiled.
        self._owners: dict[tuple[str, str], str] = {}
        #: Whether a function was first compiled inside the call of another.
        self._is_inner: dict[Frame, bool] = {}
        self._ids: Counter[str] = Counter()

    def tell(self, compile_: Compile) -> None:
        if compile_.id.endswith("/0"):
            self._entries.pop(compile_.frame, None)
        earlier = self._entries.setdefault(compile_.frame, [])
        previous, causes = explain(compile_, earlier) if compile_.reasons else (None, [])
        if compile_.code is None and earlier:
            compile_.code, compile_.callers = earlier[-1].code, earlier[-1].callers
        refused = _limit(compile_)
        name = self._names[earlier[-1]] if earlier and refused is not None else _name(compile_)
        self._names[compile_] = name
        call = self._call_of(compile_, name)
        call.seconds += compile_.seconds
        for cause in causes:
            # What a resumed frame is handed changes only because the call's inputs did.
            if not (call.causes and _resumes(compile_) and _echoes(cause, call)):
                call.causes.setdefault(cause.sentence, cause)

        for site, stack in compile_.breaks:
            call.broke_at.update(stack)
            skipped = name if site.skipped else ""
            self._journal.add_break(replace(site, function=call.function, skipped=skipped))
        if refused is not None:
            if all(known.function != name for known in self._journal.limits):
                self._journal.limits.append(Limit(name, refused or len(earlier), tuple(causes)))
            return
        error = _error(compile_)
        if not compile_.finished:
            self._journal.note(f"The log is cut off inside compile {compile_.id}, of `{name}`.")
        elif error:
            call.error, call.outcome = error, Outcome.ERROR
        if compile_.artifacts.texts or (error and compile_.finished):
            compilation = self._compilation(compile_, name, error, causes)
            if previous in self._compilations:
                compilation.previous = self._compilations[previous].id
            call.compilations.append(compilation)
            call.at_least(Outcome.RECOMPILE if causes else Outcome.COMPILE)
        if not compile_.fail_type:
            earlier.append(compile_)

    def _call_of(self, compile_: Compile, name: str) -> _OpenCall:
        code = compile_.code or Frame("", 0, "")
        key = code.file, plain_function(code.name)
        owner = self._owners.get(key)
        inner = _resumes(compile_) or self._is_inner.get(code)
        if self._call is None or inner is False or not self._call.holds(compile_, owner):
            self.close_call()
            function = owner if owner and inner else name.partition(" after line ")[0]
            self._call = _OpenCall(function, compile_.callers)
        self._is_inner.setdefault(code, bool(self._call.frames))
        self._call.frames.add(compile_.frame)
        self._owners[key] = self._call.function
        return self._call

    def close_call(self) -> None:
        call, self._call = self._call, None
        if call and (call.compilations or call.causes or call.broke_at):
            causes = list(call.causes.values())
            self._journal.calls.add(
                Call(
                    call.function, call.outcome, causes, call.compilations, call.seconds, call.error
                )
            )

    def _compilation(
        self, compile_: Compile, name: str, error: str, causes: list[Cause]
    ) -> Compilation:
        self._ids[compile_.id] += 1
        copy, artifacts = self._ids[compile_.id], compile_.artifacts
        graph = artifacts.texts.get("dynamo", "")
        compilation = self._compilations[compile_] = Compilation(
            compile_.id if copy == 1 else f"{compile_.id}.{copy}",
            name,
            compile_.seconds,
            # A log does not name the backend, and only inductor leaves marks of its own.
            backend="inductor" if {"inductor", "kernels"} & artifacts.texts.keys() else "",
            device=compile_.device,
            location=compile_.location,
            causes=tuple(causes),
            symbols={name: size for name, size in compile_.symbols.items() if name in graph},
            timings=compile_.timings,
            disk_cache=artifacts.disk_cache,
            error=error,
        )
        if not error:
            compilation.entries, compilation.limit = compile_.entries + 1, compile_.limit
        compilation._guard_tree = artifacts.guard_tree
        compilation._add_step(artifacts.build)
        self._journal.compilations.append(compilation)
        return compilation


def _resumes(compile_: Compile) -> bool:
    return compile_.code is not None and plain_function(compile_.code.name) != compile_.code.name


def _echoes(cause: Cause, call: _OpenCall) -> bool:
    change = cause.kind, cause.before, cause.after
    return any(change == (known.kind, known.before, known.after) for known in call.causes.values())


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
    if _resumes(compile_):
        name += f" after line {compile_.code.name.rpartition('_')[2]}"
    return name


def _limit(compile_: Compile) -> int | None:
    """The recompile limit, if that is why dynamo refused; 0 if it does not say the number."""
    text = f"{compile_.fail_type} {compile_.fail_reason[:600]}"
    if not re.search(r"recompile.limit (exceeded|reached)|RecompileLimit", text, re.IGNORECASE):
        return None
    number = re.search(r"currently set to (\d{1,9})", text)
    return int(number[1]) if number else 0


def _error(compile_: Compile) -> str:
    if not compile_.finished:
        return _UNFINISHED
    # After a break that it cannot resume from, dynamo logs a failure and runs the frame eagerly.
    gave_up = compile_.breaks and compile_.fail_type.endswith(("Unsupported", "SkipFrame"))
    if not compile_.fail_type or gave_up:
        return ""
    reason = "\n".join(compile_.fail_reason.split("\n")[:12])
    return shorten(redact(f"{compile_.fail_type}: {reason}"), 2000)
