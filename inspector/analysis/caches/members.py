"""Which entries share a cache, in which order, and how often each was hit."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from inspector.model import Call, Compilation, Journal, Outcome, SkipKind
from inspector.model.cache_keys import HeldCache, HeldEntry
from inspector.model.cache_table import Compiler, Order

# A merged recording puts the rank in front. An id that comes again gets a suffix.
_ID = re.compile(r"((?:rank\d+:)?(!\d+/\d+|\d+|jit\d+|jax))/(\d{1,9})(\.[\d.]+)?")


@dataclass(slots=True)
class Members:
    """One cache, before the requirements of its entries are read."""

    compiler: Compiler
    order: Order
    entries: list[tuple[HeldEntry, Compilation | None]]
    #: None if the compiler's own list was not read.
    held: HeldCache | None = None
    evicted: list[Compilation] = field(default_factory=list)
    is_cleared: bool = False
    is_skipped: bool | None = False

    @property
    def compilations(self) -> list[Compilation]:
        return [each for _, each in self.entries if each] + self.evicted


def compiler_of(compilation: Compilation) -> Compiler | None:
    """None for what is no entry of a cache: an export, a failed compile, a native function."""
    found = None if compilation.error else _ID.fullmatch(compilation.id)
    if found is None:
        return None
    return {"jax": Compiler.JAX, "jit": Compiler.JIT}.get(found[2][:3], Compiler.DYNAMO)


def serial(entry_id: str) -> int:
    """How many compiles its cache had before this one."""
    found = _ID.fullmatch(entry_id)
    return int(found[3]) if found else 0


def hit_counts(journal: Journal) -> Counter[Compilation]:
    """From the call log, so that a hit pays nothing for being counted."""
    hits: Counter[Compilation] = Counter()
    for run in list(journal.calls.runs):
        for each in run.call.compilations:
            is_new = each not in hits and each.seconds > 0 and not journal.is_earlier(each)
            hits[each] += run.count - (is_new and run.call.outcome != Outcome.HIT)
    return hits


def caches(journal: Journal) -> list[Members]:
    """In the order in which they were first seen."""
    known = {each.id: each for each in list(journal.compilations) if compiler_of(each)}
    held = journal.read_held() if journal.read_held else journal.held
    found = [members for each in held if (members := _as_held(each, known))]
    placed = {each for members in found for each in members.compilations}
    gone = {name for each in held for name in each.gone}
    rest = [each for each in known.values() if each not in placed]
    latest = _latest_calls(journal)
    uses = {each: position for position, call in latest for each in call.compilations}
    for is_cleared in (True, False):
        for group in _grouped([each for each in rest if (each.id in gone) == is_cleared]):
            found.append(_as_used(group, journal, uses))
            found[-1].is_cleared = is_cleared
    skipped = {name for each in held for name in each.skipped}
    for members in found:
        if any(each.id in skipped for each in members.compilations):
            members.is_skipped = True
        elif members.compiler == Compiler.DYNAMO and _may_be_skipped(members, journal, latest):
            members.is_skipped = None
    positions = {each: position for position, each in enumerate(known.values())}
    return sorted(found, key=lambda members: min(map(positions.__getitem__, members.compilations)))


def _as_held(held: HeldCache, known: dict[str, Compilation]) -> Members | None:
    entries = [(each, known.get(each.id) if each.is_recorded else None) for each in held.entries]
    compiler = next((compiler_of(each) for _, each in entries if each), None)
    if compiler is None:
        return None
    members = Members(compiler, Order.OLDEST if compiler == Compiler.JAX else Order.LOOKUP, entries)
    members.held = held
    if compiler == Compiler.JIT:
        members.evicted = [known[name] for name in reversed(held.gone) if name in known]
    return members


def _grouped(compilations: list[Compilation]) -> Iterator[list[Compilation]]:
    groups: dict[object, list[Compilation]] = {}
    for each in compilations:
        found = _ID.fullmatch(each.id)
        assert found is not None
        name: object = found[1], each.location
        if compiler_of(each) == Compiler.JIT:
            name = found[1], found[4]
        elif compiler_of(each) == Compiler.JAX:
            key = each._build()[0].key
            name = found[1], found[4], key.cache if key else each.function
        elif each.seconds and any(serial(o.id) >= serial(each.id) for o in groups.get(name, ())):
            # Dynamo counts from 0 again after a reset, and in another process.
            yield groups.pop(name)
        groups.setdefault(name, []).append(each)
    yield from groups.values()


def _latest_calls(journal: Journal) -> list[tuple[int, Call]]:
    """The last call of each run, with its position, oldest first."""
    positions, runs = journal.calls.last_positions(), journal.calls.runs
    return [(at, runs[index].call) for index, at in sorted(positions.items(), key=lambda i: i[1])]


def _may_be_skipped(members: Members, journal: Journal, latest: list[tuple[int, Call]]) -> bool:
    """Torch does not say so, but then a call runs eagerly with nothing else to explain it."""
    if members.is_cleared or (members.held and members.held.may_be_skipped):
        return not members.is_cleared
    own = {(each.function, each.rank) for each in members.compilations}
    last = next((c for _, c in reversed(latest) if (c.function, c.rank) in own), None)
    if last is None or last.outcome != Outcome.EAGER:
        return False
    explained = {each.function for each in journal.limits}
    explained |= {each.function for each in journal.skips if each.kind == SkipKind.SWITCHED_OFF}
    return last.function not in explained and not any(e.has_no_graph for e, _ in members.entries)


def _as_used(group: list[Compilation], journal: Journal, uses: dict[Compilation, int]) -> Members:
    """Dynamo and `jit` put a new entry at the front, and move an entry there when it is hit."""
    compiler = compiler_of(group[0]) or Compiler.DYNAMO
    ordered = sorted(group, key=lambda each: (uses.get(each, -1), serial(each.id)), reverse=True)
    # The log does not say which of two entries a call ran last.
    is_told = len({uses.get(each) for each in group}) == len(group)
    order = Order.USE if journal.origin == "live" and is_told else Order.NEWEST
    if compiler == Compiler.JAX:
        ordered, order = group, Order.OLDEST
    elif order == Order.NEWEST:
        ordered.sort(key=lambda each: -serial(each.id))
    return Members(compiler, order, [(HeldEntry(e.id, is_recorded=True), e) for e in ordered])
