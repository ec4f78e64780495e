"""The layout of a saved recording, as docs/file-format.md describes it."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import accumulate, islice
from typing import Any

from inspector.model import Break, Call, CallLog, Compilation, Config, Journal, Location, Profile
from inspector.model.builds import Code
from inspector.model.compilation import Detail
from inspector.observe import excerpts, limits
from inspector.observe.limits import Foreign, Unreadable
from inspector.storage import migrations
from inspector.storage.codec import Decoder, Encoder, Malformed, Sources
from inspector.storage.streams import Content, first_bytes

FORMAT = "compile-inspector recording"
#: Raised only by a change that an older release would misread. Added fields need no new version.
VERSION = 1

# These say what is happening now, which a file cannot.
_TRANSIENT = ("compiling", "live", "raised", "samples", "read_held")
_APART = (*_TRANSIENT, "calls", "compilations")
_SIGNATURE = re.compile(rb'\s*\{.*?"format"\s*:\s*"' + re.escape(FORMAT.encode()), re.DOTALL)
_OPENING = b'{"format":"' + FORMAT.encode()
_GROWING = re.compile(re.escape(_OPENING) + rb'","version":\d+,"unfinished":')
_TABLES = ("locations", "sources", "configs", "codes")

Document = dict[str, Any]


@dataclass
class SavedCalls:
    """Each distinct call once, and then three numbers for each call that was made."""

    runs: list[Call] = field(default_factory=list)
    order: list[int] = field(default_factory=list)
    nanoseconds: list[int] = field(default_factory=list)
    #: Each start, in microseconds after the one before it. Small numbers compress well.
    starts: list[int] = field(default_factory=list)


class Writer:
    """Writes a journal whole, and after that what has changed in it."""

    def __init__(self) -> None:
        encoder = self._encoder = Encoder()
        self._journal = encoder.fields(Journal, without=_APART)
        self._outline = encoder.fields(Compilation, without=["sources"])
        self._detail = encoder.fields(Detail)
        self._call, self._location = encoder.fields(Call), encoder.fields(Location)
        self._code = encoder.fields(Code)
        self._calls = self._runs = self._started = 0
        self._rows = dict.fromkeys(_TABLES, 0)
        self._fields: Document = {}
        self._states: dict[Compilation, tuple[object, ...]] = {}

    def whole(
        self, journal: Journal, environment: dict[str, str], timed: list[Profile], marks: Document
    ) -> Document:
        """Must come first. `marks` are top-level fields that are no part of the journal."""
        changes = self.changes(journal, environment, timed, marks)
        empty = {"calls": vars(SavedCalls()), **{name: [] for name in _TABLES}}
        compilations = list(changes.get("compilations", {}).values())
        heading = {"format": FORMAT, "version": VERSION}
        return heading | marks | empty | changes | {"compilations": compilations}

    def changes(
        self, journal: Journal, environment: dict[str, str], timed: list[Profile], marks: Document
    ) -> Document:
        # Observers may still be writing. Read in this order, nothing refers to what is left out.
        calls = self._new_calls(journal.calls)
        encoder = self._encoder
        called = [each for call in calls.runs for each in call.compilations]
        for each in [*journal.compilations, *called]:
            encoder.compilations.setdefault(each, len(encoder.compilations))
        now = marks | self._journal(replace(journal, profiles=timed))
        now["environment"] = journal.environment | environment
        changes = {name: value for name, value in now.items() if self._fields.get(name) != value}
        self._fields = now
        if compilations := dict(self._changed_compilations(list(journal.breaks))):
            changes["compilations"] = compilations
        if calls.order:
            changes["calls"] = {**vars(calls), "runs": list(map(self._call, calls.runs))}
        for name in _TABLES:
            if rows := list(islice(getattr(encoder, name), self._rows[name], None)):
                self._rows[name] += len(rows)
                rows = list(map(self._code, rows)) if name == "codes" else rows
                is_places = name == "locations"
                changes[name] = [self._location(at) for at, _ in rows] if is_places else rows
        return changes

    def _new_calls(self, log: CallLog) -> SavedCalls:
        calls = SavedCalls()
        for index, nanoseconds, started in log.order(first=self._calls):
            calls.starts.append(started - self._started)
            self._started = started
            calls.order.append(index)
            calls.nanoseconds.append(nanoseconds)
        calls.runs = [run.call for run in log.runs[self._runs : max(calls.order, default=-1) + 1]]
        self._calls += len(calls.order)
        self._runs += len(calls.runs)
        return calls

    def _changed_compilations(self, breaks: list[Break]) -> Iterator[tuple[str, Document]]:
        for each, index in list(self._encoder.compilations.items()):
            state = each._revision, each.seconds, len(each.spans), len(each.cudagraph_skips)
            if self._states.get(each) != state:
                self._states[each] = state
                sources = self._encoder.files(excerpts.of_compilation(each, breaks))
                outline = self._outline(each) | ({"sources": sources} if sources else {})
                yield str(index), outline | self._detail(each._build()[0])


def dumps(document: Document) -> bytes:
    text = json.dumps(document, separators=(",", ":"), allow_nan=False, check_circular=False)
    return text.encode()


def of_note(text: str) -> Document:
    return Writer().whole(Journal(notes=[text]), {}, [], {})


def looks_like_json(head: bytes) -> bool:
    """True for a recording or the start of one, and false for a log that begins with JSON."""
    if _SIGNATURE.match(head) or _OPENING.startswith(head):
        return True
    # Tools that sort keys move the signature, and the calls or the breaks come first.
    return re.match(rb'\s*\{\s*"(breaks|calls)"\s*:', head) is not None


def content_of(file: io.BufferedReader, progress: Any) -> Content:
    """After a power cut, a growing file may end in zeros in place of what was last written."""
    if _GROWING.match(first_bytes(file)):
        # Gzip takes a member that is cut after its first byte for foreign data.
        packed = file.read(limits.RECORDING_BYTES).rstrip(b"\0").removesuffix(b"\x1f")
        file = io.BufferedReader(io.BytesIO(packed))
    return Content(file, progress)


def parse(content: Content) -> Document:
    """The file's document, with its updates if it has any."""
    content.limit = limits.RECORDING_BYTES
    text = b"".join(content)
    # The last line of a growing file counts only once it has its line end.
    lines = text.split(b"\n")[:-1] if _GROWING.match(text) else []
    if content.cut and not lines:
        raise Unreadable("it is cut off: its compressed data ends early")
    try:
        document, *updates = map(limits.parse_json, lines or [text])
    except ValueError as error:
        raise Unreadable(f"it is cut off or damaged: its JSON does not parse ({error})") from error
    _check_version(document)
    try:
        for update in updates:
            _apply(update, document)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Malformed("an update does not fit what comes before it") from error
    return dict(document)


def _check_version(document: Any) -> None:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Foreign("it is JSON, but not a recording")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise Malformed("version is not a positive integer")
    if version > VERSION:
        raise Unreadable(
            f"its format version {version} is newer than version {VERSION}, which this release "
            "reads; upgrade compile-inspector"
        )


def _apply(update: Document, document: Document) -> None:
    for name, value in update.items():
        if name in _TABLES:
            document[name] += value
        elif name == "calls":
            for column, items in value.items():
                document[name][column] += items
        elif name == "compilations":
            for index, compilation in value.items():
                document[name][int(index) : int(index) + 1] = [compilation]
        else:
            document[name] = value


def journals(document: Document, later: dict[str, Document]) -> list[Journal]:
    """One for each process. `later` holds children that have written more since."""
    children = Decoder().read("children", document.get("children", {}), dict[str, Any]) | later
    for child in children.values():
        _check_version(child)
    main, *others = map(_journal, [document, *children.values()])
    if others and not (main.calls or main.compilations or main.reported):
        # A launcher has nothing to show, but its notes hold for the whole job.
        for each in others:
            each.notes += main.notes
        return others
    return [main, *others]


def _unfinished(journal: Journal, compiling: list[str]) -> str:
    process = journal.environment.get("process")
    names = " and ".join(f"`{function}`" for function in compiling)
    return (
        f"{f'Process {process}' if process else 'The program'} had not ended when this was "
        f"written{f', and was compiling {names}' * bool(names)}: it is still running, or it was "
        "killed. Any call still running is missing, and repeated calls from the last second may "
        "be too."
    )


def _journal(document: dict[str, Any]) -> Journal:
    decoder = Decoder()
    for name in ("sources", "locations", "compilations", "calls"):
        if name not in document:
            raise Malformed(f"{name} is missing")

    def table(name: str, kind: Any) -> list[Any]:
        rows, read = decoder.read(name, document[name], list[Any]), decoder.fields(kind)
        return [decoder.read(f"{name}[{index}]", row, read) for index, row in enumerate(rows)]

    decoder.tables[Sources] = decoder.read("sources", document["sources"], list[list[str]])
    configs = document.get("configs", [])
    decoder.tables[Config] = decoder.read("configs", configs, list[dict[str, str]])
    decoder.tables[Location] = table("locations", Location)
    decoder.tables[Code] = table("codes", Code) if "codes" in document else []
    journal: Journal = decoder.read("", document, decoder.fields(Journal, without=_APART))
    journal.compilations = decoder.tables[Compilation] = table("compilations", Compilation)
    details = table("compilations", Detail)
    for each, detail, saved in zip(
        journal.compilations, details, document["compilations"], strict=True
    ):
        migrations.complete_compilation(each, saved)
        each._add_step(partial(_restore, detail))
        each._build()
    if len({each.id for each in journal.compilations}) < len(journal.compilations):
        raise Malformed("compilations has an id twice")
    for name in ("rank", "world_size", "recompile_limit"):
        if not re.fullmatch(r"-?[0-9]{1,30}", journal.environment.get(name, "0")):
            del journal.environment[name]
    if not any(each.limit for each in journal.compilations):
        migrations.count_entries(journal)
    journal.calls = _call_log(decoder.read("calls", document["calls"], decoder.fields(SavedCalls)))
    if "unfinished" in document:
        compiling = decoder.read("unfinished", document["unfinished"], list[str])
        journal.note(_unfinished(journal, compiling))
    return journal


def _restore(saved: Detail, detail: Detail) -> None:
    for each in fields(Detail):
        setattr(detail, each.name, getattr(saved, each.name))


def _call_log(saved: SavedCalls) -> CallLog:
    durations = saved.nanoseconds
    if len(saved.order) != len(durations) or not all(0 <= each < 2**63 for each in durations):
        raise Malformed("calls.nanoseconds does not give each call a duration")
    if set(saved.order) != set(range(len(saved.runs))):
        raise Malformed("calls.order does not match the runs")
    starts = list(accumulate(saved.starts)) or [0] * len(saved.order)
    if len(starts) != len(saved.order) or not all(0 <= each * 1000 < 2**63 for each in starts):
        raise Malformed("calls.starts does not give each call a time")
    return CallLog.of(saved.runs, zip(saved.order, durations, starts, strict=True))
