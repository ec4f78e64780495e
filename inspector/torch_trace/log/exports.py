"""Finds the exports in a log. Their records bear no id, or one that dynamo also gives out."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from inspector.model import Call, Compilation, Journal, Location, Outcome
from inspector.model.compilation import AOT_INDUCTOR, EXPORT
from inspector.observe import sources
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.events import PHASE, Event, Files, stack_of
from inspector.torch_trace.exports import PROGRAM, Export

_PHASES = {"compile_fx_aot": AOT_INDUCTOR, "fullgraph_capture": EXPORT}
_ENTRIES = ("_export", "_export_for_training")
_NO_CODE = "AOTInductor logged no code, so it failed or was stopped."
_NO_GRAPH = "A log holds the graph of `torch.export` itself only if it is made with TORCH_DTRACE."
_UNTOLD = (
    "A TORCH_TRACE log does not say how an export ended. For its graph, set TORCH_DTRACE instead; "
    "for its error too, record with `inspector run`."
)


class ExportFinder:
    def __init__(self, new_artifacts: Callable[[], Artifacts], files: Files) -> None:
        self.exports: list[Export] = []
        self._new_artifacts, self._files = new_artifacts, files
        #: The export that later records may add to, and the frames that called it.
        self._open: Export | None = None
        self._callers: object = None
        #: The phase that is known to be all of one export.
        self._phase = ""
        self._inputs: set[str] = set()
        self._is_draft = False

    def take(self, event: Event) -> bool:
        """Whether the event was part of an export."""
        name, begins = event.data if event.name == PHASE else ("", False)
        callers = self._callers_of(event)
        if self._phase:
            self._phase = "" if name == self._phase and not begins else self._phase
        elif begins and name in _PHASES:
            self._begin(_PHASES[name], None, event)
            self._phase = name
            assert self._open is not None
            self._open.compilation.started = event.time
        elif callers is None and event.name != PROGRAM:
            return False
        elif not self._continues(callers, event):
            self._begin(EXPORT, callers, event)
        assert self._open is not None
        self._add(self._open, callers, event)
        return True

    def _callers_of(self, event: Event) -> tuple[tuple[str, int], ...] | None:
        """The frames around the export that logged an event, if one did."""
        if not any(each["name"] in _ENTRIES for each in event.stack):
            return None
        frames = stack_of(event.stack, self._files)
        if not any(file.replace("\\", "/").endswith("export/_trace.py") for file, _ in frames):
            return None
        return tuple(takewhile(lambda at: "torch/export/" not in at[0].replace("\\", "/"), frames))

    def _continues(self, callers: object, event: Event) -> bool:
        if self._open is None or self._open.compilation.backend != EXPORT:
            return False
        # Draft export logs its program twice, and a loop makes many exports from one line.
        has_ended = self._open.artifacts.first_stage == "exported"
        if event.name == PROGRAM:
            return not has_ended or self._is_draft
        is_again = event.name == "describe_source" and event.data["source"] in self._inputs
        return self._callers in (None, callers) and not (has_ended or is_again)

    def _begin(self, backend: str, callers: object, event: Event) -> None:
        function = "AOTInductor" if backend == AOT_INDUCTOR else EXPORT
        name = f"{backend}/{len(self.exports)}"
        compilation = Compilation(name, function, backend=backend, dispatches_unseen=True)
        self._open = Export(compilation, self._new_artifacts(), self._files)
        self._open.compile.rank, self._callers, self._inputs = event.rank, callers, set()
        self._is_draft = False
        self.exports.append(self._open)

    def _add(
        self, export: Export, callers: tuple[tuple[str, int], ...] | None, event: Event
    ) -> None:
        export.take(event)
        self._is_draft |= any(each["name"] == "draft_export" for each in event.stack)
        if event.name == "describe_source" and not self._phase:
            self._inputs.add(event.data["source"])
        if callers and (at := sources.editable_frame(callers)):
            self._callers = callers
            export.compilation.location = Location(*at, stack_of(event.stack, self._files)[at])


def add_to(journal: Journal, export: Export) -> None:
    compilation, texts = export.compilation, export.artifacts.texts
    ends = (each.started + each.seconds for each in compilation.spans)
    export.finish(max(ends, default=compilation.started))
    is_aot = compilation.backend == AOT_INDUCTOR
    if not (texts or compilation.specializations or is_aot):
        journal.note(_NO_GRAPH)
        return
    journal.compilations.append(compilation)
    if "kernels" in texts if is_aot else export.artifacts.first_stage == "exported":
        call = Call(compilation.function, Outcome.COMPILE, [], [compilation], compilation.seconds)
        journal.calls.add(replace(call, started=compilation.started))
    else:
        journal.note(_NO_CODE if is_aot else _UNTOLD)
