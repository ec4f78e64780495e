"""Gathers one process's log records into the compiles that they tell of."""

import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inspector.model import Break, Location
from inspector.parsing.artifacts import Artifacts
from inspector.parsing.break_text import is_prelude, parse_break
from inspector.parsing.guard_changes import Examples
from inspector.parsing.guard_text import Sizes
from inspector.parsing.metrics import timings
from inspector.parsing.names import user_name
from inspector.storage import limits
from inspector.storage.log_records import Record


class Frame(NamedTuple):
    file: str
    line: int
    name: str


@dataclass(eq=False)
class Compile:
    """One try of dynamo at one frame. It may end with a graph, without one, or in an error."""

    #: Torch's id, `frame/count`.
    id: str
    rank: int | None
    artifacts: Artifacts
    code: Frame | None = None
    #: The stack above the frame. Torch leaves out its two innermost entries.
    callers: tuple[Frame, ...] = ()
    reasons: str = ""
    breaks: list[tuple[Break, list[tuple[str, int]]]] = field(default_factory=list)
    examples: Examples = field(default_factory=Examples)
    symbols: dict[str, str] = field(default_factory=dict)
    device: str = ""
    seconds: float = 0.0
    timings: dict[str, float] = field(default_factory=dict)
    fail_type: str = ""
    fail_reason: str = ""
    #: The frame's earlier entries that count towards the recompile limit, and that limit.
    entries: int = 0
    limit: int = 0
    started: bool = False
    finished: bool = False

    @property
    def frame(self) -> str:
        return self.id.rpartition("/")[0]

    @property
    def location(self) -> Location | None:
        return self.code and Location(self.code.file, self.code.line)


_OPENERS = ("recompile_reasons", "dynamo_start")


class Process:
    """Takes the records of one process, in order."""

    def __init__(self) -> None:
        self.compiles: list[Compile] = []
        self.environment: dict[str, str] = {}
        #: Records that could not be understood, and those whose payload is missing.
        self.damaged = 0
        self._newest: dict[str, Compile] = {}
        self._files: dict[int, str] = {}
        # Guards cite only the end of a path. Artifacts complete it from the keys of this.
        self._sources: dict[str, list[str]] = {}
        self._tensors: dict[tuple[Any, Any], tuple[Sizes, Sizes]] = {}
        self._handlers: dict[str, Callable[[Compile, Any, Record], None] | None] = {
            "dynamo_start": self._start,
            "recompile_reasons": self._reasons,
            "dynamo_graph_break_reason": self._break,
            "describe_tensor": self._tensor,
            "describe_source": self._source,
            "create_symbol": self._symbol,
            "compilation_metrics": self._metrics,
            "bwd_compilation_metrics": self._backward_metrics,
        }

    def take(self, record: Record) -> None:
        try:
            self._take(record)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            self.damaged += 1

    def _take(self, record: Record) -> None:
        name = record.name
        if name not in self._handlers:
            self._handlers[name] = self._artifact if Artifacts.takes(name) else None
        if handler := self._handlers[name]:
            metadata = record.metadata()
            if compile_ := self._compile_of(name, metadata):
                handler(compile_, metadata.get(name), record)
        elif name == "str":
            file, index = record.metadata()["str"]
            self._files[index] = _text(file)
            self._sources[file] = []
        elif name == "torch_version":
            version = limits.parse_json(record.payload().encode())["pytorch_version"]
            self.environment["torch"] = _text(version)

    def _compile_of(self, name: str, metadata: dict[str, Any]) -> Compile | None:
        if "frame_id" not in metadata:
            return None
        key = f"{_whole(metadata['frame_id'])}/{_whole(metadata['frame_compile_id'])}"
        if "compiled_autograd_id" in metadata:
            key = f"!{_whole(metadata['compiled_autograd_id'])}/{key}"
        known = self._newest.get(key)
        # Ids start again after `torch._dynamo.reset()`, and a refused compile uses none up.
        if known is None or (name in _OPENERS and (known.started or known.finished)):
            rank = _whole(metadata["rank"]) if "rank" in metadata else None
            known = self._newest[key] = Compile(
                key, rank, Artifacts(sources=self._sources, from_log=True)
            )
            self.compiles.append(known)
        return known

    def _payload(self, record: Record) -> str:
        if not record.pieces:
            raise ValueError("the payload is missing")
        return record.payload()

    def _artifact(self, compile_: Compile, _: Any, record: Record) -> None:
        is_text = "_cache_" not in record.name
        compile_.artifacts.take(record.name, self._payload(record) if is_text else None)

    def _start(self, compile_: Compile, start: Any, _: Record) -> None:
        compile_.started = True
        stack = [
            Frame(self._files.get(each["filename"], ""), _whole(each["line"]), _text(each["name"]))
            for each in start["stack"]
        ]
        compile_.callers, compile_.code = tuple(stack[:-1]), stack[-1]

    def _reasons(self, compile_: Compile, _: Any, record: Record) -> None:
        compile_.reasons = self._payload(record)

    def _break(self, compile_: Compile, _: Any, record: Record) -> None:
        if not is_prelude(payload := self._payload(record)):
            compile_.breaks.append(parse_break(payload))

    def _tensor(self, compile_: Compile, tensor: Any, _: Record) -> None:
        layout = _sizes(tensor["size"]), _sizes(tensor.get("stride") or ())
        self._tensors[tensor["describer_id"], tensor["id"]] = layout
        if compile_.device in ("", "cpu") and not compile_.artifacts.texts:
            device = re.search(r"type='(\w+)'(?:, index=(\d+))?", tensor["device"])
            compile_.device = ":".join(filter(None, device.groups())) if device else ""

    def _source(self, compile_: Compile, source: Any, _: Record) -> None:
        layout = self._tensors.get((source["describer_id"], source["id"]))
        if layout and not compile_.artifacts.guard_tree:
            compile_.examples.layouts[_text(source["source"])] = layout

    def _symbol(self, compile_: Compile, symbol: Any, _: Record) -> None:
        source = _text(symbol["source"])
        if re.search(r"[LG]\['", source):
            compile_.symbols[_text(symbol["symbol"])] = user_name(source)
            compile_.examples.numbers[source] = str(symbol["val"])

    def _metrics(self, compile_: Compile, metrics: Any, _: Record) -> None:
        compile_.finished = True
        self._tensors.clear()
        compile_.seconds = _seconds(metrics)
        compile_.timings = {k: v for k, v in timings(metrics).items() if v < _LONGEST_SECONDS}
        compile_.fail_type = _text(metrics.get("fail_type") or "")
        compile_.fail_reason = _text(metrics.get("fail_reason") or "")
        if metrics.get("co_name") and not (compile_.code and compile_.code.file):
            where = _text(metrics["co_filename"]), _whole(metrics["co_firstlineno"])
            compile_.code = Frame(*where, _text(metrics["co_name"]))
        if version := metrics.get("pytorch_version"):
            self.environment["torch"] = _text(version)
        if limit := re.search(r'"recompile_limit": (\d{1,9})', metrics.get("dynamo_config") or ""):
            self.environment["recompile_limit"] = limit[1]
            compile_.entries, compile_.limit = _whole(metrics.get("cache_size") or 0), int(limit[1])

    def _backward_metrics(self, compile_: Compile, metrics: Any, _: Record) -> None:
        if not metrics.get("is_runtime") and (seconds := _seconds(metrics)):
            compile_.seconds += seconds
            compile_.timings["backward"] = compile_.timings.get("backward", 0.0) + seconds


_LONGEST_SECONDS = 1e7


def _seconds(metrics: dict[str, Any]) -> float:
    seconds = float(
        metrics.get("entire_frame_compile_time_s") or (metrics.get("duration_us") or 0) / 1e6
    )
    return seconds if math.isfinite(seconds) and 0 < seconds < _LONGEST_SECONDS else 0.0


def _text(value: Any) -> str:
    """Raises `TypeError` for all but a string. Stacks repeat theirs, so they are shared."""
    return sys.intern(value)


def _whole(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 10**7:
        raise ValueError("not a count")
    return value


def _sizes(values: Any) -> Sizes:
    return tuple(value if type(value) is int else None for value in values)
