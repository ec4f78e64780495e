"""What dynamo's caches hold now, for the frames that a recording saw."""

import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from inspector.compat.torch import cache_lists, caches, callables, entries
from inspector.compat.torch.entries import Entry
from inspector.dynamo.captured import Captured, recall
from inspector.model import Compilation, Guard
from inspector.model.cache_keys import HeldCache, HeldEntry
from inspector.observe import held_caches
from inspector.observe.privacy import redact_code
from inspector.torch_trace.assembler import Compile
from inspector.torch_trace.parsers.guard_wording import readable_guards
from inspector.torch_trace.parsers.guards import parse_tree


class _Origin(NamedTuple):
    code: "weakref.ref[CodeType]"
    #: Torch's id, which starts again after a reset.
    id: str
    captured: "weakref.ref[Captured]"


_origins: "weakref.WeakKeyDictionary[Compilation, _Origin]" = weakref.WeakKeyDictionary()
#: By the `id` of an entry's generated code. Printing the guards of a large model is slow.
_guards: dict[int, tuple["weakref.ref[CodeType]", tuple[Guard, ...]]] = {}
#: By the `id` of a frame's code: its latest compile that left no entry, and if dynamo gave up then.
_empty: dict[int, tuple["weakref.ref[CodeType]", str, bool]] = {}


def note_empty(code: CodeType, compile_: Compile) -> None:
    """After a compile without a graph, dynamo skips the frame for good, unless it raised."""
    is_swallowed = compile_.gave_up or (compile_.unsupported and compile_.allows_breaks)
    is_skipped = not compile_.compilation.error or is_swallowed or cache_lists.suppresses_errors()
    _empty[id(code)] = _key_in(_empty, code), compile_.id, is_skipped


def _key_in(table: dict[int, Any], code: CodeType) -> "weakref.ref[CodeType]":
    key = id(code)
    return weakref.ref(code, lambda _: table.pop(key, None))


def note(compilation: Compilation, code: CodeType, compile_id: str, captured: Captured) -> None:
    _origins[compilation] = _Origin(weakref.ref(code), compile_id, weakref.ref(captured))


@held_caches.reader
def _held(compilations: list[Compilation]) -> Iterator[HeldCache]:
    frames: dict[int, tuple[CodeType, list[Compilation]]] = {}
    for each in compilations:
        if each in _origins and not each.error and (code := _origins[each].code()):
            frames.setdefault(id(code), (code, []))[1].append(each)
    with cache_lists.held_still() as is_still:
        found = [_cache(code, seen) for code, seen in frames.values()] if is_still else []
    yield from found


def _cache(code: CodeType, seen: list[Compilation]) -> HeldCache:
    # A call looks in its own isolated region first.
    listed = sorted(entries.cache_entries(code), key=lambda entry: entry.region < 0)
    captured = (_origins[each].captured() for each in reversed(seen))
    aliases = next((each.aliases for each in captured if each), {})
    held = []
    for entry in listed:
        own = next((each for each in reversed(seen) if _is_of(each, code, entry)), None)
        held.append(
            HeldEntry(
                own.id if own else entry.id,
                is_recorded=own is not None,
                guards=() if own else _guards_of(code, entry, aliases),
                backend="" if own or not entry.code else callables.backend_name(entry.backend),
                has_no_graph=not entries.has_graph(entry.code),
                invalidation=redact_code(entry.invalidation),
                region=None if entry.region < 0 else entry.region,
            )
        )
    present = {each.id for each in held if each.is_recorded}
    gone = [each.id for each in seen if each.id not in present]
    counted = cache_lists.counted_with(listed) if listed else 0
    cache = HeldCache(held, gone, len(held), counted=counted)
    if listed and (last := caches.last_try(listed[0])) not in {entry.id for entry in listed}:
        _, known, is_skipped = _empty.get(id(code), (None, "", False))
        cache.may_be_skipped = known != last
        cache.skipped = sorted(present) if is_skipped and known == last else []
    return cache


def _is_of(compilation: Compilation, code: CodeType, entry: Entry) -> bool:
    origin = _origins[compilation]
    captured = origin.captured()
    return origin.id == entry.id and (captured is None or recall(code, entry) is captured)


def _guards_of(code: CodeType, entry: Entry, aliases: dict[str, str]) -> tuple[Guard, ...]:
    if entry.code is None:
        return ()
    if (key := id(entry.code)) not in _guards:
        known = recall(code, entry)
        parsed = parse_tree(known.guard_tree if known else entry.guard_tree())
        guards = tuple(readable_guards(parsed, aliases, lambda *_: None))
        _guards[key] = _key_in(_guards, entry.code), guards
    return _guards[key][1]
