"""The layout of a saved recording, as docs/file-format.md describes it."""

import json
import re
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import accumulate
from typing import Any

from inspector.analysis.profiles import profiles
from inspector.model import Call, CallLog, Compilation, Config, Journal, Location
from inspector.model.compilation import Detail
from inspector.observe import limits
from inspector.observe.limits import Foreign, Unreadable
from inspector.storage import migrations
from inspector.storage.codec import Decoder, Encoder, Malformed, Sources
from inspector.storage.streams import Content

FORMAT = "compile-inspector recording"
#: Raised only by a change that an older release would misread. Added fields need no new version.
VERSION = 1

# These say what is happening now, which a file cannot.
_TRANSIENT = ("compiling", "live", "raised", "samples")
_APART = (*_TRANSIENT, "calls", "compilations")
_SIGNATURE = re.compile(rb'\s*\{.*?"format"\s*:\s*"' + re.escape(FORMAT.encode()), re.DOTALL)
_OPENING = b'{"format":"' + FORMAT.encode()


@dataclass
class SavedCalls:
    """Each distinct call once, and then three numbers for each call that was made."""

    runs: list[Call] = field(default_factory=list)
    order: list[int] = field(default_factory=list)
    nanoseconds: list[int] = field(default_factory=list)
    #: Each start, in microseconds after the one before it. Small numbers compress well.
    starts: list[int] = field(default_factory=list)


def to_json(journal: Journal, environment: dict[str, str]) -> bytes:
    # Observers may still be writing. Read in this order, nothing refers to what is left out.
    calls = SavedCalls()
    last = 0
    for index, nanoseconds, started in journal.calls.order():
        calls.starts.append(started - last)
        last = started
        calls.order.append(index)
        calls.nanoseconds.append(nanoseconds)
    calls.runs = [run.call for run in journal.calls.runs[: max(calls.order, default=-1) + 1]]
    called = [each for call in calls.runs for each in call.compilations]
    compilations = list(dict.fromkeys([*journal.compilations, *called]))

    timed = profiles(journal, with_limits=True) if journal.samples else journal.profiles
    encoder, settled = Encoder(compilations), replace(journal, profiles=timed)
    outline, detail = encoder.fields(Compilation), encoder.fields(Detail)
    document = {
        "format": FORMAT,
        "version": VERSION,
        **encoder.fields(Journal, without=_APART)(settled),
        "environment": {**journal.environment, **environment},
        "compilations": [outline(each) | detail(each._build()[0]) for each in compilations],
        "calls": {**vars(calls), "runs": list(map(encoder.fields(Call), calls.runs))},
        "locations": list(map(encoder.fields(Location), (at for at, _ in encoder.locations))),
        "sources": list(encoder.sources),
        "configs": encoder.configs,
    }
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def looks_like_json(head: bytes) -> bool:
    """True for a recording or the start of one, and false for a log that begins with JSON."""
    if _SIGNATURE.match(head) or _OPENING.startswith(head):
        return True
    # Tools that sort keys move the signature, and the calls or the breaks come first.
    return re.match(rb'\s*\{\s*"(breaks|calls)"\s*:', head) is not None


def read(content: Content) -> Journal:
    content.limit = limits.RECORDING_BYTES
    text = b"".join(content)
    if content.cut:
        raise Unreadable("it is cut off: its compressed data ends early")
    try:
        document = limits.parse_json(text)
    except ValueError as error:
        raise Unreadable(f"it is cut off or damaged: its JSON does not parse ({error})") from error
    del text
    if document.get("format") != FORMAT:
        raise Foreign("it is JSON, but not a recording")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise Malformed("version is not a positive integer")
    if version > VERSION:
        raise Unreadable(
            f"its format version {version} is newer than version {VERSION}, which this release "
            "reads; upgrade compile-inspector"
        )
    return _journal(document)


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
    return journal


def _restore(saved: Detail, detail: Detail) -> None:
    for each in fields(Detail):
        setattr(detail, each.name, getattr(saved, each.name))


def _call_log(saved: SavedCalls) -> CallLog:
    if len(saved.order) != len(saved.nanoseconds) or min(saved.nanoseconds, default=0) < 0:
        raise Malformed("calls.nanoseconds does not give each call a duration")
    if set(saved.order) != set(range(len(saved.runs))):
        raise Malformed("calls.order does not match the runs")
    starts = list(accumulate(saved.starts)) or [0] * len(saved.order)
    if len(starts) != len(saved.order) or not all(0 <= each < 2**63 for each in starts):
        raise Malformed("calls.starts does not give each call a time")
    return CallLog.of(saved.runs, zip(saved.order, saved.nanoseconds, starts, strict=True))
