"""Assembles one process's trace events into compilations.

All that the events tell is interpreted here. They do not say where a call begins, or what all the
causes of a recompile are: a live recording sees that for itself, and the log reader infers it.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from inspector.model import (
    Break,
    Compilation,
    CudagraphSkip,
    CudagraphSkipKind,
    KeyChange,
    KeyPart,
    LimitKind,
    Sizes,
    Span,
)
from inspector.model.journal import torch_is_before
from inspector.observe import sources
from inspector.observe.privacy import redact, shorten
from inspector.torch_trace import tuning
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.events import PHASE, SPECIALIZED, Event, Files, count, stack_of
from inspector.torch_trace.fixed_sizes import Fixed
from inspector.torch_trace.guard_changes import Examples
from inspector.torch_trace.parsers import metrics as parsed
from inspector.torch_trace.parsers.breaks import is_prelude, parse_break
from inspector.torch_trace.parsers.collectives import collectives
from inspector.torch_trace.parsers.cudagraphs import parse_skip
from inspector.torch_trace.parsers.failures import parse_failure
from inspector.torch_trace.parsers.graphs import devices
from inspector.torch_trace.parsers.settings import Options, options, settings

#: The events that a compile can begin with. One that dynamo refuses may have only the last.
OPENERS = ("recompile_reasons", "dynamo_start", "compilation_metrics")
_DESCRIPTIONS = ("describe_tensor", "describe_source")
_REFUSED = re.compile(r"(?i)(recompile|cache_size).limit (exceeded|reached)|RecompileLimit")
_BYPASS = re.compile(r'"cache_bypass_reason": "((?:[^"\\]|\\.)*)"')
_ON_PURPOSE = re.compile(r"not enabled|disabled|bisector")


class Frame(NamedTuple):
    file: str
    line: int
    name: str


@dataclass(eq=False)
class Compile:
    """One try of dynamo at one frame. It may end with a graph, without one, or in an error."""

    #: Torch's id. That of `compilation` may get a suffix, to be unique in a recording.
    id: str
    compilation: Compilation
    artifacts: Artifacts
    rank: int | None = None
    code: Frame | None = None
    #: The stack above the frame. Torch leaves out its two innermost entries.
    callers: tuple[Frame, ...] = ()
    #: The file and line of each frame around the compiled call. Only a live compile has these.
    outside: Sequence[tuple[str, int]] = ()
    #: The real value of each symbol, and torch's printed error.
    hints: dict[str, str] = field(default_factory=dict)
    trace: str = ""
    #: Torch's own account of why the earlier entries missed.
    reasons: str = ""
    #: Each break, with the user's stack at it.
    breaks: list[tuple[Break, list[tuple[str, int]]]] = field(default_factory=list)
    examples: Examples = field(default_factory=Examples)
    #: By source, the sizes and numbers whose symbols became constants.
    fixed: dict[str, Fixed] = field(default_factory=dict)
    started: bool = False
    finished: bool = False
    #: If dynamo refused because of the recompile limit, that limit; 0 if it does not say.
    refused_at: int | None = None
    #: True if it failed on code that dynamo cannot trace, and not in a backend or the user's code.
    unsupported: bool = False
    #: True if dynamo then ran the frame eagerly, so that the failure never reached the user.
    gave_up: bool = False
    #: True if a graph break is known to be no error here. Only a live compile can tell.
    allows_breaks: bool = False
    wants_cudagraphs: bool = False
    options: Options = ()
    #: The collectives of the latest text of each pass, `forward` and `backward`.
    collectives: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def frame(self) -> str:
        return self.id.rpartition("/")[0]


class Assembler:
    def __init__(
        self, new_artifacts: Callable[[], Artifacts], file_of: Files | None = None
    ) -> None:
        #: The newest compile under each of torch's ids. Its backward graph is compiled later.
        self.compiles: dict[str, Compile] = {}
        self.environment: dict[str, str] = {}
        #: File names by the number that stands for each in a stack.
        self.files: dict[int, str] = {}
        self._file_of = file_of or self.files.get
        self._new_artifacts = new_artifacts
        self._phase_starts: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._layouts: dict[tuple[Any, Any], tuple[Sizes, Sizes]] = {}
        self._handlers: dict[str, Callable[[Compile, Event], None]] = {
            "dynamo_start": self._start,
            "recompile_reasons": self._reasons,
            "dynamo_graph_break_reason": self._break,
            "dynamo_error": self._error,
            "describe_tensor": self._tensor,
            "describe_source": self._source,
            "create_symbol": self._symbol,
            SPECIALIZED: self._specialized,
            "compilation_metrics": self._metrics,
            "bwd_compilation_metrics": self._backward_metrics,
            "compilation_metrics_runtime": self._runtime_metrics,
            "bwd_compilation_metrics_runtime": self._runtime_metrics,
            "fx_graph_runnable": self._runnable,
            "fx_graph_cache_bypass": self._bypass,
            "aotautograd_cache_bypass": self._aot_bypass,
            "inductor_collective_schedule": self._schedule,
            tuning.KERNEL_INFO: self._kernel_info,
        }

    def wants(self, name: str) -> bool:
        return name == PHASE or name in self._handlers or Artifacts.takes(name)

    def open(self, compile_id: str, compilation: Compilation, artifacts: Artifacts) -> Compile:
        """Has the events under this id fill in `compilation`."""
        compilation._add_step(artifacts.build)
        self.compiles[compile_id] = Compile(compile_id, compilation, artifacts)
        return self.compiles[compile_id]

    def take(self, event: Event) -> Compile | None:
        """Takes the next event, and returns the compile that it adds to."""
        if not event.compile_id or not self.wants(event.name):
            return None
        if event.name == PHASE:
            self._phase(event)
            return None
        compile_ = self.compiles.get(event.compile_id)
        if compile_ is None and event.name in _DESCRIPTIONS:
            # An export describes its inputs under an id that dynamo may give out again.
            return None
        if compile_ is None or _begins_another(event, compile_):
            compilation = Compilation(event.compile_id, "", started=event.time)
            compile_ = self.open(event.compile_id, compilation, self._new_artifacts())
            compile_.rank = event.rank
        self._handlers.get(event.name, self._artifact)(compile_, event)
        return compile_

    def _phase(self, event: Event) -> None:
        # The outermost phase begins before the compile's first event, and ends after its last.
        name, begins = event.data
        starts = self._phase_starts[event.compile_id, name]
        if begins:
            starts.append(event.time)
            return
        compile_ = self.compiles.get(event.compile_id)
        if starts and compile_:
            compilation, start = compile_.compilation, starts[-1]
            compilation.spans.append(Span(sys.intern(name), start, max(event.time - start, 0.0)))
            compilation.started = min(compilation.started or start, start)
            if tuned := list(tuning.of_phase(name, event.payload, compilation.spans[-1].seconds)):
                compile_.artifacts.tunings += tuned
                compilation._refresh()
        del starts[-1:]
        if not starts:
            del self._phase_starts[event.compile_id, name]

    def _artifact(self, compile_: Compile, event: Event) -> None:
        compilation, artifacts = compile_.compilation, compile_.artifacts
        if stage := artifacts.take(event.name, event.payload, late=compile_.finished):
            compilation.device = compilation.device or ", ".join(devices(event.payload))
            if not artifacts.buckets:
                side = "backward" if stage.startswith("backward") else "forward"
                _set_collectives(compile_, side, collectives(event.payload))
        # Inductor's cache may still have the kernels, but the graph was traced again to ask it.
        is_traced = compilation.aot_bypass and artifacts.disk_cache == "hit"
        compilation.disk_cache = "bypass" if is_traced else artifacts.disk_cache
        compilation._refresh()

    def _schedule(self, compile_: Compile, event: Event) -> None:
        """Inductor's own list counts for more than what is read from its wrapper."""
        is_backward = compile_.finished or "backward_inductor" in compile_.artifacts.texts
        side = "backward" if is_backward else "forward"
        _set_collectives(compile_, f"{side} schedule", collectives(event.payload))

    def _bypass(self, compile_: Compile, event: Event) -> None:
        self._artifact(compile_, event)
        reason = _BYPASS.search(event.payload)
        if reason and not compile_.finished and not _ON_PURPOSE.search(reason[1]):
            change = KeyChange(KeyPart.BYPASS, shorten(redact(reason[1]), 300))
            compile_.compilation.cache_changes = (change,)

    def _aot_bypass(self, compile_: Compile, event: Event) -> None:
        reason = _BYPASS.search(event.payload)
        if reason and not _ON_PURPOSE.search(reason[1]):
            first = reason[1].partition("\\n")[0].strip(" .")
            compile_.compilation.aot_bypass = shorten(redact(first), 300)
        self._artifact(compile_, event)

    def _kernel_info(self, compile_: Compile, event: Event) -> None:
        is_backward = "backward_inductor" in compile_.artifacts.texts
        compile_.artifacts.tunings += tuning.of_kernels(event.payload, is_backward)
        compile_.compilation._refresh()

    def _runnable(self, compile_: Compile, event: Event) -> None:
        """The metrics have inductor's settings too, but without the options of this compile."""
        compile_.wants_cudagraphs = "config.triton.cudagraphs = True" in event.payload
        compile_.options = compile_.options or options(event.payload)

    def _start(self, compile_: Compile, event: Event) -> None:
        compile_.started = True
        stack = [
            Frame(
                self.files.get(each["filename"], ""), count(each["line"]), sys.intern(each["name"])
            )
            for each in event.data["stack"]
        ]
        compile_.callers, compile_.code = tuple(stack[:-1]), stack[-1]

    def _reasons(self, compile_: Compile, event: Event) -> None:
        compile_.reasons = event.payload

    def _break(self, compile_: Compile, event: Event) -> None:
        if not is_prelude(event.payload):
            compile_.breaks.append(parse_break(event.payload, compile_.outside))

    def _error(self, compile_: Compile, event: Event) -> None:
        compile_.trace = event.payload

    def _tensor(self, compile_: Compile, event: Event) -> None:
        tensor = event.data
        layout = _sizes(tensor["size"]), _sizes(tensor.get("stride") or ())
        self._layouts[tensor["describer_id"], tensor["id"]] = layout

    def _source(self, compile_: Compile, event: Event) -> None:
        layout = self._layouts.get((event.data["describer_id"], event.data["id"]))
        if layout and not compile_.artifacts.guard_tree:
            compile_.examples.layouts[sys.intern(event.data["source"])] = layout

    def _symbol(self, compile_: Compile, event: Event) -> None:
        compile_.hints[event.data["symbol"]] = str(event.data["val"])
        if re.search(r"[LG]\['", source := event.data["source"]) and not compile_.finished:
            compile_.artifacts.symbols[sys.intern(event.data["symbol"])] = source
            compile_.examples.numbers[source] = str(event.data["val"])

    def _specialized(self, compile_: Compile, event: Event) -> None:
        stack = stack_of(event.data.get("user_stack") or (), self._file_of)
        at = sources.users_frame(list(stack))
        location = compile_.artifacts.locate(*at, stack[at]) if at else None
        for source in event.data["sources"]:
            compile_.fixed.setdefault(source, Fixed(location, by_backend=not stack))

    def _metrics(self, compile_: Compile, event: Event) -> None:
        compile_.finished = True
        self._layouts.clear()
        compilation, metrics = compile_.compilation, event.data
        compilation.seconds, compilation.timings = parsed.seconds(metrics), parsed.timings(metrics)
        compilation.symbols = compile_.artifacts.named_symbols()
        compilation.dynamic = parsed.dynamic(metrics)
        compilation.hints = {s: n for s, n in compile_.hints.items() if s in compilation.symbols}
        compilation.operations = count(metrics.get("graph_op_count") or 0)
        configs = (str(metrics.get(f"{each}_config") or "") for each in ("dynamo", "inductor"))
        compilation.config = settings(*configs, compile_.options)
        named = ((name, compilation.config.get(f"inductor.{name}")) for name, _ in compile_.options)
        compilation.options = {name: value for name, value in named if value}
        _note_cudagraph_skip(compile_, metrics)
        # Before torch 2.5, a stack ends in dynamo itself, and not in the frame being compiled.
        told = compile_.code and compile_.code.file and compile_.code.name == metrics.get("co_name")
        if metrics.get("co_name") and not told:
            file, name = sys.intern(metrics["co_filename"]), sys.intern(metrics["co_name"])
            compile_.code = Frame(file, count(metrics["co_firstlineno"]), name)
        if version := metrics.get("pytorch_version"):
            self.environment["torch"] = sys.intern(str(version))
        if limit := parsed.setting(metrics, "recompile_limit"):
            self.environment["recompile_limit"] = str(limit)
        if not compile_.breaks and "pytorch_version" not in metrics:
            # Before torch 2.6, a break's only trace is that dynamo started over because of it.
            reasons = (each for each in metrics.get("restart_reasons") or () if _is_break(each))
            compile_.breaks += (parse_break(f"Reason: {each}") for each in reasons)
        kind = re.sub(r"<class '(?:.*\.)?(\w+)'>", r"\1", metrics.get("fail_type") or "")
        reason = (metrics.get("fail_reason") or "").strip()
        total = parsed.setting(metrics, "accumulated_recompile_limit")
        if _REFUSED.search(f"{kind} {reason[:600]}"):
            compilation.limit_kind, told = parsed.refusal(reason)
            is_total = compilation.limit_kind == LimitKind.ACCUMULATED
            compile_.refused_at = told or (total if is_total else limit)
        elif kind:
            self._failed(compile_, kind, reason, metrics)
        else:
            entries = count(metrics.get("cache_size") or 0) + 1
            # Every try counts towards the accumulated limit, and the id numbers them.
            tries = int(compile_.id.rpartition("/")[2]) + 1 if "/" in compile_.id else 0
            if total and total - tries < limit - entries:
                entries, limit, compilation.limit_kind = tries, total, LimitKind.ACCUMULATED
            compilation.entries, compilation.limit = entries, limit
        if torch_is_before(self.environment, (2, 11)):
            _note_untold_skip(compile_, metrics)

    def _failed(self, compile_: Compile, kind: str, reason: str, metrics: dict[str, Any]) -> None:
        message = "\n".join(reason.split("\n")[:12])
        compile_.compilation.error = shorten(redact(f"{kind}: {message}"), 2000)
        compile_.compilation.interrupted = kind == "KeyboardInterrupt"
        aliases, trace, compile_.trace = compile_.artifacts.aliases, compile_.trace, ""
        failure = parse_failure(kind, reason, trace, compile_.hints, aliases)
        compile_.unsupported = kind.endswith(("Unsupported", "SkipFrame"))
        compile_.gave_up = compile_.unsupported and bool(compile_.breaks)
        is_break = "Explanation:" in reason or torch_is_before(self.environment, (2, 11))
        if kind == "Unsupported" and not compile_.breaks and is_break:
            # Under `fullgraph=True` a break is raised instead of logged.
            file, line = (
                metrics.get("fail_user_frame_filename"),
                metrics.get("fail_user_frame_lineno"),
            )
            text = f"Graph break in user code at {file}:{line}\nGraph Break Reason: {reason}"
            text += "\nUser code traceback:".join(["", *trace.split("\nfrom user code:")[1:2]])
            compile_.breaks.append(parse_break(text, compile_.outside))
            compile_.gave_up = compile_.allows_breaks
            failure = replace(failure, location=failure.location or compile_.breaks[0][0].location)
        compile_.compilation.failure = failure

    def _backward_metrics(self, compile_: Compile, event: Event) -> None:
        _note_cudagraph_skip(compile_, event.data)
        if event.data.get("is_runtime"):
            self._runtime_metrics(compile_, event)
        else:
            _add_time(compile_.compilation, "backward", parsed.seconds(event.data))

    def _runtime_metrics(self, compile_: Compile, event: Event) -> None:
        for phase, seconds in parsed.runtime_timings(event.data).items():
            _add_time(compile_.compilation, phase, seconds)


def _add_time(compilation: Compilation, phase: str, seconds: float) -> None:
    if seconds:
        compilation.seconds += seconds
        compilation.timings[phase] = compilation.timings.get(phase, 0.0) + seconds


def _set_collectives(compile_: Compile, source: str, found: tuple[str, ...]) -> None:
    known = compile_.collectives
    known[source] = found
    forward, backward = (
        known.get(f"{side} schedule", known.get(side, ())) for side in ("forward", "backward")
    )
    compile_.compilation.collectives = forward + backward


def _note_cudagraph_skip(compile_: Compile, metrics: dict[str, Any]) -> None:
    compilation = compile_.compilation
    if message := metrics.get("cudagraph_skip_reason"):
        compilation._add_cudagraph_skip(parse_skip(message))
    elif compile_.wants_cudagraphs and compilation.device == "cpu":
        # Torch gives no reason where there is no GPU work at all.
        compilation._add_cudagraph_skip(CudagraphSkip(CudagraphSkipKind.NO_GPU))


def _note_untold_skip(compile_: Compile, metrics: dict[str, Any]) -> None:
    """An older torch does not say that it gives up on a frame, but then builds no guards for it."""
    is_empty = metrics.get("guard_count") is None and not metrics.get("fail_type")
    is_told = any(site.skipped for site, _ in compile_.breaks)
    if compile_.breaks and (is_empty or compile_.gave_up) and not is_told:
        site, stack = compile_.breaks[-1]
        compile_.breaks.append((replace(site, skipped="the function"), stack))


def _begins_another(event: Event, known: Compile) -> bool:
    """Ids start again after `torch._dynamo.reset()`, and a refused compile uses none up."""
    was_cut_short = known.started and event.name != "compilation_metrics"
    return event.name in OPENERS and (known.finished or was_cut_short)


def _is_break(restart_reason: object) -> bool:
    return isinstance(restart_reason, str) and "RestartAnalysis" not in restart_reason


def _sizes(values: Any) -> Sizes:
    return tuple(value if type(value) is int else None for value in values)
