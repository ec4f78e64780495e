"""A `TORCH_TRACE` log as journals, one for each process that wrote to it."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import partial

from inspector.model import Journal
from inspector.observe.limits import Foreign, Unreadable, parse_json
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.assembler import Assembler, Compile
from inspector.torch_trace.events import Event
from inspector.torch_trace.exports import EVENTS, Export
from inspector.torch_trace.log import exports
from inspector.torch_trace.log.calls import CallGrouper
from inspector.torch_trace.log.records import Label, Record, Scanner

NO_HITS = (
    "A TORCH_TRACE log holds no cache hits, so only the calls that compiled are shown. "
    "To see every call, record with `inspector run`."
)
CUT = (
    "The log is cut off, as when a job is killed. Every complete record before that point is shown."
)
_NEITHER = "it is neither a recording nor a TORCH_TRACE log"


class Process:
    """Turns the records of one process into events, and keeps every compile that they make."""

    def __init__(self) -> None:
        # Guards cite only the end of a path. Artifacts complete it from the keys of this.
        self._sources: dict[str, list[str]] = {}
        new_artifacts = partial(Artifacts, sources=self._sources, from_log=True)
        self.assembler = Assembler(new_artifacts)
        self._exports = exports.ExportFinder(new_artifacts, self.assembler.files.get)
        #: In order of their first records, each with its export if it is one.
        self.compiles: dict[Compile, Export | None] = {}
        #: Records that could not be understood, and those whose payload is missing.
        self.damaged = 0
        # A header's time stamp has no year and no zone, so only phases move the clock.
        self._time = 0.0

    def take(self, record: Record) -> None:
        try:
            self._take(record)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            self.damaged += 1

    def _take(self, record: Record) -> None:
        if record.name == "str":
            file, index = record.metadata()["str"]
            self.assembler.files[index] = sys.intern(file)
            self._sources[file] = []
        elif record.name == "torch_version":
            version = parse_json(record.payload().encode())["pytorch_version"]
            self.assembler.environment["torch"] = sys.intern(version)
        elif self.assembler.wants(record.name) or record.name in EVENTS:
            metadata = record.metadata()
            # A cache's verdict is in the record's name, and its long payload is of no use.
            is_verdict = record.name.endswith(("_cache_hit", "_cache_miss"))
            has_text = "has_payload" in metadata and not is_verdict
            if has_text and not record.pieces:
                raise ValueError("the payload is missing")
            event = Event.of(
                record.name, metadata, record.payload() if has_text else "", self._time
            )
            self._time = event.time if event else self._time
            if event and self._exports.take(event):
                self.compiles[self._exports.exports[-1].compile] = self._exports.exports[-1]
            elif event and (compile_ := self.assembler.take(event)):
                self.compiles[compile_] = None


def read_log(chunks: Iterable[bytes], head: bytes, is_cut: Callable[[], bool]) -> list[Journal]:
    """`head` is the first chunk. `is_cut` says, after the last one, whether they ended early."""
    # A checkpoint beside the logs is not worth reading to its end.
    if b"\0" in head[:1000] and b'] {"' not in head:
        raise Foreign(_NEITHER)
    scanner = Scanner(chunks)
    processes: dict[tuple[Label, bytes], Process] = {}
    labels: dict[bytes, Label] = {}
    for record in scanner:
        # A bare line belongs with the labelled ones of its process, before it or after.
        labels[record.process] = record.label or labels.get(record.process)
        key = labels[record.process], record.process
        if key not in processes:
            processes[key] = processes.pop((None, record.process), Process())
        processes[key].take(record)
    cut = scanner.cut or is_cut()
    if not processes:
        if cut:
            raise Unreadable("it is cut off before the end of its first record")
        if re.search(rb"[VIW]\d{4} [\d:.]+ \d+ \S+\] \[\d+/\d+", head):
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
    journal = Journal(
        origin="log", environment=dict(process.assembler.environment), notes=[NO_HITS]
    )
    if rank is not None:
        journal.environment["rank"] = str(rank)
    grouper = CallGrouper(journal)
    for each in compiles:
        if export := process.compiles[each]:
            grouper.close_call()
            exports.add_to(journal, export)
        elif each.started or each.finished or each.reasons:
            grouper.add(each)
    grouper.close_call()
    if process.damaged:
        journal.note(f"Damaged log records that were skipped: {process.damaged}.")
    return journal
