"""The layout of a saved recording, as docs/file-format.md describes it."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from inspector.model import Call, CallLog, Compilation, Journal, Location
from inspector.model.compilation import Detail
from inspector.storage import limits
from inspector.storage.codec import Decoder, Encoder, Malformed, fields_of, sequence
from inspector.storage.limits import Foreign, Unreadable
from inspector.storage.streams import Content

FORMAT = "compile-inspector recording"
#: Raised only by a change that an older release would misread. Added fields need no new version.
VERSION = 1

# These say what is happening now, which a file cannot.
_TRANSIENT = ("compiling", "live")
_SIGNATURE = re.compile(rb'\s*\{.*?"format"\s*:\s*"' + re.escape(FORMAT.encode()), re.DOTALL)
_OPENING = b'{"format":"' + FORMAT.encode()


@dataclass
class SavedCalls:
    """Each distinct call once, and then two numbers for each call that was made."""

    runs: list[Call] = field(default_factory=list)
    order: list[int] = field(default_factory=list)
    nanoseconds: list[int] = field(default_factory=list)


def to_json(journal: Journal, environment: dict[str, str]) -> bytes:
    # Observers may still be writing. Read in this order, nothing refers to what is left out.
    calls = SavedCalls()
    for index, nanoseconds in journal.calls.order():
        calls.order.append(index)
        calls.nanoseconds.append(nanoseconds)
    calls.runs = [run.call for run in journal.calls.runs[: max(calls.order, default=-1) + 1]]
    called = [each for call in calls.runs for each in call.compilations]
    compilations = list(dict.fromkeys([*journal.compilations, *called]))

    encoder = Encoder(compilations)
    document = {
        "format": FORMAT,
        "version": VERSION,
        **encoder.record(journal, without=(*_TRANSIENT, "calls", "compilations")),
        "environment": {**journal.environment, **environment},
        "compilations": [
            encoder.record(each) | encoder.record(each._build()[0]) for each in compilations
        ],
        "calls": {
            "runs": encoder.value(calls.runs),
            "order": calls.order,
            "nanoseconds": calls.nanoseconds,
        },
        "locations": encoder.locations,
        "sources": encoder.sources,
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
        raise Malformed("is not a positive integer", "version")
    if version > VERSION:
        raise Unreadable(
            f"its format version {version} is newer than version {VERSION}, which this release "
            "reads; upgrade compile-inspector"
        )
    return _journal(document)


def _journal(document: dict[str, Any]) -> Journal:
    decoder = Decoder()
    member = partial(decoder.member, document)
    decoder.sources = member("sources", decoder.reader(list[list[str]]))
    decoder.locations = member("locations", sequence(partial(decoder.record, Location)))
    decoder.compilations = member("compilations", sequence(partial(_compilation, decoder)))
    if len({each.id for each in decoder.compilations}) < len(decoder.compilations):
        raise Malformed("has an id twice", "compilations")
    apart = (*_TRANSIENT, "calls", "compilations")
    rest = {name: value for name, value in document.items() if name not in apart}
    journal: Journal = decoder.record(Journal, rest)
    for name in ("rank", "world_size", "recompile_limit"):
        if not re.fullmatch(r"-?[0-9]{1,30}", journal.environment.get(name, "0")):
            del journal.environment[name]
    journal.compilations = decoder.compilations
    if not any(each.limit for each in journal.compilations):
        _count_entries(journal)
    journal.calls = _call_log(member("calls", decoder.reader(SavedCalls)))
    return journal


def _count_entries(journal: Journal) -> None:
    """Older files lack `entries`, so the graphs that dynamo built in the file are counted."""
    counts: Counter[str] = Counter()
    limit = int(journal.environment.get("recompile_limit", "0"))
    for each in journal.compilations:
        frame = re.fullmatch(r"((?:rank\d+:)?\d+)/\d+", each.id)
        if frame and limit and each.seconds and not each.error:
            counts[frame[1]] += 1
            each.entries, each.limit = counts[frame[1]], limit


def _compilation(decoder: Decoder, data: Any) -> Compilation:
    compilation: Compilation = decoder.record(Compilation, data)
    compilation._add_step(partial(_restore, decoder.record(Detail, data)))
    compilation._build()
    return compilation


def _restore(saved: Detail, detail: Detail) -> None:
    for each in fields_of(Detail):
        setattr(detail, each.name, getattr(saved, each.name))


def _call_log(saved: SavedCalls) -> CallLog:
    if len(saved.order) != len(saved.nanoseconds) or min(saved.nanoseconds, default=0) < 0:
        raise Malformed("does not give each call a duration", "calls.nanoseconds")
    if set(saved.order) != set(range(len(saved.runs))):
        raise Malformed("does not match the runs", "calls.order")
    return CallLog.of(saved.runs, zip(saved.order, saved.nanoseconds, strict=True))
