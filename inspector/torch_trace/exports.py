"""Assembles the events of `torch.export` and of AOTInductor, which belong to no frame of dynamo."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inspector.model import Compilation, Failure, FailureKind, Location, Specialization
from inspector.model.compilation import AOT_INDUCTOR
from inspector.observe import sources
from inspector.observe.privacy import redact, shorten
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.assembler import Assembler
from inspector.torch_trace.events import PHASE, SPECIALIZED, Event, Files, stack_of
from inspector.torch_trace.parsers.failures import parse_failure
from inspector.torch_trace.parsers.graphs import devices
from inspector.torch_trace.parsers.names import user_name

PROGRAM = "exported_program"
_AOT_INPUT = "before_pre_grad_graph"
_CONDITIONS = ("guard_added_fast", "guard_added")
#: The events that only an export has a use for.
EVENTS = (PROGRAM, _AOT_INPUT, *_CONDITIONS)
_ID = "export"
_VIOLATED = re.compile(r"^Constraints violated[^\n]*\n((?:  - [^\n]*\n?)+)")
_SUGGESTED = re.compile(r"^Suggested fixes:\n((?: +\S[^\n]*\n?)+)", re.MULTILINE)


class Export:
    """One run of either. `file_of` gives the name behind each number in a stack."""

    def __init__(self, compilation: Compilation, artifacts: Artifacts, file_of: Files) -> None:
        self.compilation, self.artifacts, self._file_of = compilation, artifacts, file_of
        self.assembler = Assembler(Artifacts)
        self.compile = self.assembler.open(_ID, compilation, artifacts)
        #: The line of the first condition that was put on each symbol.
        self._conditions: dict[str, Location] = {}

    def take(self, event: Event) -> None:
        is_aot = self.compilation.backend == AOT_INDUCTOR
        if event.name == (_AOT_INPUT if is_aot else PROGRAM):
            self.artifacts.first_stage = "exported"
            self.artifacts.texts = {"dynamo": event.payload}
            self.compilation._refresh()
        elif event.name == SPECIALIZED:
            at, value = self._line(event.data), str(event.data["value"])
            for source in filter(re.compile(r"L\['").search, event.data["sources"]):
                found = Specialization(user_name(source, self.artifacts.aliases), value, at)
                if found not in self.compilation.specializations:
                    self.compilation.specializations.append(found)
        elif event.name in _CONDITIONS:
            if at := self._line(event.data):
                for symbol in re.findall(r"\bs\d+\b", event.data["expr"]):
                    self._conditions.setdefault(symbol, at)
        elif event.name in (PHASE, "create_symbol") or Artifacts.takes(event.name):
            self.assembler.take(replace(event, compile_id=_ID))

    def finish(self, ended: float) -> None:
        compilation = self.compilation
        compilation.seconds = max(ended - compilation.started, 0.0) if compilation.started else 0.0
        compilation.symbols = self.artifacts.named_symbols()
        hints = self.compile.hints
        compilation.hints = {name: hints[name] for name in compilation.symbols if name in hints}
        compilation.device = ", ".join(devices("".join(self.artifacts.texts.values())))

    def fail(self, kind: str, message: str, trace: str, raised_at: Location | None) -> None:
        """`trace` is the printed traceback, and `raised_at` the user's innermost line in it."""
        compilation, aliases = self.compilation, self.artifacts.aliases
        compilation.error = shorten(redact(f"{kind}: {message}"), 2000)
        compilation.interrupted = kind == "KeyboardInterrupt"
        if violated := _VIOLATED.search(message):
            compilation.failure = self._violation(violated[1], message)
        else:
            failure = parse_failure(kind, message, trace, self.compile.hints, aliases)
            compilation.failure = replace(failure, location=raised_at or failure.location)

    def _violation(self, reasons: str, message: str) -> Failure:
        suggested = _SUGGESTED.search(message)
        fixes = tuple(map(str.strip, suggested[1].splitlines())) if suggested else ()
        first = reasons.splitlines()[0].removeprefix("  - ")
        fixed = self.compilation.specializations
        value = re.search(r"to be a constant \((\d+)\)", first)
        if culprit := next((each for each in fixed if value and each.value == value[1]), None):
            words = f"it fixes `{culprit.size}` to {culprit.value}"
            return Failure(FailureKind.CONSTRAINT, words, culprit.location, suggested=fixes)
        # Torch names the sizes in the message, and their symbols in the conditions.
        aliases, symbols = self.artifacts.aliases, self.artifacts.symbols
        words = shorten(user_name(first, aliases), 600).rstrip(".")
        named = (name for name, source in symbols.items() if user_name(source, aliases) in words)
        at = next(filter(None, map(self._conditions.get, named)), None)
        return Failure(FailureKind.CONSTRAINT, words[:1].lower() + words[1:], at, suggested=fixes)

    def _line(self, data: Mapping[str, Any]) -> Location | None:
        """Under dynamo, the user's frames are apart from those that are really running."""
        frames = stack_of(data.get("user_stack") or data.get("stack") or (), self._file_of)
        at = sources.editable_frame(list(frames))
        if at is None or not sources.is_users(at[0]):
            return None
        if not self.artifacts.from_log:
            self.artifacts.keep_sources({at[0]})
        return self.artifacts.locate(*at, frames[at])
