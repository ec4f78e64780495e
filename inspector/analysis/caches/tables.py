"""Makes a table of each cache, from its members and what they require."""

from collections import Counter
from dataclasses import replace
from weakref import WeakKeyDictionary

from inspector.analysis.caches import requirements
from inspector.analysis.caches.members import Members, caches, hit_counts, serial
from inspector.analysis.caches.requirements import SIZES, Requirements
from inspector.model import Cause, CauseKind, Compilation, Detail, Journal, LimitKind
from inspector.model.cache_keys import HeldEntry, numbered
from inspector.model.cache_table import CacheRow, CacheTable, Compiler, Condition, EntryState

#: Stands in a cell for a value that tells entries apart, and was not seen for this one.
NOT_SEEN = "?"

# With more tensors than this, only those whose shape varies can be asked about.
_FEW = 4
_OF_SIZES = (CauseKind.SHAPE, CauseKind.RANK, CauseKind.STRIDE, CauseKind.UNKNOWN)

_read: WeakKeyDictionary[Compilation, tuple[int, Requirements]] = WeakKeyDictionary()


def cache_tables(journal: Journal) -> list[CacheTable]:
    found = caches(journal)
    hits = hit_counts(journal) if journal.origin == "live" else None
    return [_table(members, journal, hits) for members in found]


def _table(members: Members, journal: Journal, hits: Counter[Compilation] | None) -> CacheTable:
    own = sorted(members.compilations, key=lambda each: serial(each.id))
    entries = [*members.entries, *((HeldEntry(each.id), each) for each in members.evicted)]
    required = [_required(entry, each, members.compiler) for entry, each in entries]
    names = list(dict.fromkeys(each.function for each in own))
    table = CacheTable(
        ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else ""),
        compiler=members.compiler,
        order=members.order,
        unseen=_unseen(members),
        is_cleared=members.is_cleared,
        is_skipped=members.is_skipped,
        is_unchecked=any(each.key.is_unchecked for each in required),
        location=own[0].location,
        is_resumed=bool(own[0].continues or own[0].split_at),
        rank=own[0].rank,
    )
    table.limit, table.room = _room(members, own, journal)
    table.tensors, table.numbers = _inputs(required)
    cells = _cells(entries, required, members.compiler)
    for (entry, compilation), needs, key in zip(entries, required, cells, strict=True):
        state = EntryState.INVALIDATED if entry.invalidation else EntryState.VALID
        # A frame without a graph is not in the call log.
        count = None
        if hits is not None and not entry.has_no_graph:
            count = hits[compilation] if compilation else 0
        row = CacheRow(
            key,
            count,
            id=entry.id,
            compilation=compilation.id if compilation else None,
            compile_seconds=(compilation.seconds or None) if compilation else None,
            state=EntryState.EVICTED if compilation in members.evicted else state,
            reason=entry.invalidation,
            has_graph=not entry.has_no_graph,
            shapes=needs.shapes,
            is_understood=needs.is_understood,
        )
        table.rows.append(_with_conditions(row, needs, table))
    return table


def _required(
    entry: HeldEntry, compilation: Compilation | None, compiler: Compiler
) -> Requirements:
    if compilation is None:
        return _of_detail(Detail(guards=list(entry.guards), key=entry.key), compiler)
    revision = compilation._revision
    if _read.get(compilation, (None,))[0] != revision:
        _read[compilation] = revision, _of_detail(compilation._build()[0], compiler)
    return _read[compilation][1]


def _of_detail(detail: Detail, compiler: Compiler) -> Requirements:
    if detail.key is not None:
        return requirements.of_key(detail.key)
    if compiler == Compiler.DYNAMO and detail.guards:
        return requirements.of_guards(detail.guards)
    return requirements.of_wording(detail.guards)


def _unseen(members: Members) -> int | None:
    if members.held is not None:
        extra = members.held.size - len(members.entries)
        return extra if extra >= 0 else None
    own = members.compilations
    if members.compiler == Compiler.JAX or not any(each.seconds for each in own):
        return None
    if members.compiler == Compiler.JIT:
        # Entries may also have been evicted.
        return 0 if max(serial(each.id) for each in own) < len(own) <= 64 else None
    # Ids count failed tries too, so they only bound the number.
    counted = max(each.entries for each in own)
    if counted > len(own):
        return counted - len(own)
    return 0 if max(serial(each.id) for each in own) < len(own) else None


def _room(members: Members, own: list[Compilation], journal: Journal) -> tuple[int, int | None]:
    held = members.held
    if held and held.limit:
        return held.limit, max(held.limit - held.counted, 0)
    newest = next((each for each in reversed(own) if each.limit), None)
    if members.compiler != Compiler.DYNAMO or not (newest or held):
        return 0, None
    limit = newest.limit if newest else int(journal.environment.get("recompile_limit", "0"))
    counted = held.counted if held else 0
    if newest and (not held or newest.limit_kind == LimitKind.ACCUMULATED):
        counted = newest.entries
    return limit, max(limit - counted, 0) if limit else None


def _inputs(required: list[Requirements]) -> tuple[list[str], list[str]]:
    passed = list(dict.fromkeys(name for each in required for name in each.passed))
    shapes = {name: {e.shapes[name] for e in required if name in e.shapes} for name in passed}
    tensors = [name for name in passed if shapes[name] != {()}]
    varying = [n for n in tensors if len(shapes[n]) > 1 or any(None in s for s in shapes[n])]
    if len(tensors) > _FEW:
        tensors = varying or tensors[:_FEW]
    numbers = (name for each in required for name, n in each.numbers.items() if n is None)
    return tensors, list(dict.fromkeys(numbers))


def _with_conditions(row: CacheRow, needs: Requirements, table: CacheTable) -> CacheRow:
    conditions, judged = list(needs.conditions), {SIZES: ""}
    for name in table.tensors:
        judged |= {f"{name}.shape": name, f"{name}.stride": name}
    for name in table.numbers:
        if name in needs.numbers:
            judged[name] = name
            if (value := needs.numbers[name]) is not None:
                conditions.append(Condition(f"{name} == {value}", ("==", ("number", name), value)))
    return replace(row, conditions=tuple(conditions), judged=judged)


def _cells(
    entries: list[tuple[HeldEntry, Compilation | None]],
    required: list[Requirements],
    compiler: Compiler,
) -> list[dict[str, str]]:
    # Objects are numbered oldest first, so that a hit does not change their numbers.
    by_age = sorted(range(len(entries)), key=lambda index: serial(entries[index][0].id))
    told = dict(zip(by_age, numbered([required[index].key for index in by_age]), strict=True))
    rows = [told[index] for index in range(len(entries))]
    has_regions = any(entry.region is not None for entry, _ in entries)
    for (entry, compilation), row in zip(entries, rows, strict=True):
        backend = compilation.backend if compilation else entry.backend
        if row and compiler == Compiler.DYNAMO and backend:
            row["the backend"] = backend
        if row and has_regions:
            row["the isolated region"] = "none" if entry.region is None else str(entry.region)
    by_id = {each.id: row for (_, each), row in zip(entries, rows, strict=True) if each and row}
    links = [
        (by_id[each.previous], by_id[each.id], each.causes)
        for _, each in entries
        if each and each.id in by_id and each.previous in by_id
    ]
    _add_causes([row for row in rows if row], links)
    if compiler == Compiler.DYNAMO:
        _mark_twins([rows[i] for i in by_age if rows[i] and not entries[i][0].invalidation])
    return rows


def _mark_twins(rows: list[dict[str, str]]) -> None:
    """Dynamo compiles only on a miss, so entries that read alike differ in a guard we pass over."""
    twins = [
        row
        for row in rows
        if any(
            other is not row and all(other.get(name, cell) == cell for name, cell in row.items())
            for other in rows
        )
    ]
    for number, row in enumerate(twins, 1):
        row["another guard"] = f"#{number}"


Link = tuple[dict[str, str], dict[str, str], tuple[Cause, ...]]


def _add_causes(rows: list[dict[str, str]], links: list[Link]) -> None:
    """Adds what the recompiles tell and the cells do not: a global that `jit` read, or a mode."""
    added: dict[str, None] = {}
    found = [
        (old, new, cause)
        for old, new, causes in links
        for cause in causes
        if _is_untold(cause, old, new)
    ]
    for old, new, cause in found:
        name = (cause.guard or cause.name) if cause.kind == CauseKind.OTHER else cause.name
        name = f"{cause.aspect} of {name}" if cause.aspect else name
        if name in added or all(name not in row for row in rows):
            added[name] = None
            old.setdefault(name, cause.before)
            new.setdefault(name, cause.after)
    for name in added:
        # What a recompile does not name as a cause is as in the entry that it missed.
        for _ in links:
            for old, new, _causes in links:
                if (name in old) != (name in new):
                    old[name] = new[name] = old.get(name) or new.get(name) or ""
        for row in rows:
            row.setdefault(name, NOT_SEEN)
    for old, new, causes in links:
        for cause in causes:
            _name_objects(rows, old, new, cause)


def _is_untold(cause: Cause, old: dict[str, str], new: dict[str, str]) -> bool:
    if cause.kind in _OF_SIZES or ".size()" in cause.guard or ".stride()" in cause.guard:
        return False
    differing = [name for name in old.keys() | new.keys() if old.get(name) != new.get(name)]
    conflicts = [name for name in differing if name in old and name in new]
    if cause.kind in (CauseKind.GRAD_MODE, CauseKind.AUTOCAST, CauseKind.INFERENCE_MODE):
        return all(name == SIZES or name.endswith(".shape") for name in conflicts)
    subjects = [cause.name.removeprefix("the "), *filter(None, [cause.path.name])]
    if cause.kind == CauseKind.VALUE:
        del subjects[1:]
    if cause.kind == CauseKind.ALIASING:
        subjects = ["shared memory", *cause.name.split(" and ")]
    named = [name for name in conflicts if not name.endswith((".shape", ".stride"))]
    return not any(subject in name for subject in subjects for name in named)


def _name_objects(
    rows: list[dict[str, str]], old: dict[str, str], new: dict[str, str], cause: Cause
) -> None:
    """A guard knows a function only by its address, and the cause knows its name."""
    labels = (cause.before, cause.after)
    if cause.kind != CauseKind.IDENTITY or not all(each.isidentifier() for each in labels):
        return
    for own, label in zip((old, new), labels, strict=True):
        cell = own.get(cause.name, "")
        is_free = all(row.get(cause.name) != label for row in rows)
        if cell.startswith("<") and is_free and label != "another":
            for row in rows:
                if row.get(cause.name) == cell:
                    row[cause.name] = label
