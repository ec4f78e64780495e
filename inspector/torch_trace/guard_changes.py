"""What differs between two sets of guards, as causes.

A compile's guards hold for the call that it was built for. So where two of them expect
different things of one value, that value differed, and no live object is needed to say so.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from inspector.causes.misses import fold
from inspector.causes.tensors import TensorFacts
from inspector.causes.values import Facts, Settings, compare, described, membership, setting_changes
from inspector.model import Cause, CauseKind, Role, Sizes
from inspector.torch_trace.parsers.guards import RawGuard, parse_state, parse_tensor
from inspector.torch_trace.parsers.names import path_of

_TENSOR = re.compile(r"check_tensor\((.*?), \w+, DispatchKeySet\(")
ID_GUARD = re.compile(r"___check_(obj|type)_id\((.+), (\d+)\)(?:, type=<\w+ '(?:.*\.)?(.*?)'>)?")
LENGTH_GUARD = re.compile(r"(?:len|dict\.__len__|___tuple_iterator_len)\((.+)\) == (\d+)")
EMPTY_GUARD = re.compile(r"not ([LG]\[\S+)")
_EQUAL = re.compile(r"(?:___as_tensor\((\S+)\)\.item\(\)|(\S*[LG]\[\S+)) (?:==|is) (.+)")
MEMBER_GUARD = re.compile(r"(not )?___dict_contains\((.+?), ([LG]\[.+)\)")
_SYMBOLIC = re.compile(r"[LG]\['|\.(?:size|stride|storage_offset)\(\)")
_MODULE_ATTRIBUTE = re.compile(r"L\['self'\](\._modules\['\w+'\])*\.\w+")
_LITERAL_TYPES = re.compile(
    r"""(?P<None>None)|(?P<bool>True|False)|(?P<int>-?\d+)|(?P<str>['"].*)"""
    r"|(?P<float>-?(?:\d[\d.]*(?:e[-+]?\d+)?|inf))"
)


@dataclass
class Examples:
    """The values that a compile saw where its guards leave them symbolic, by source."""

    #: Sizes and strides.
    layouts: dict[str, tuple[Sizes, Sizes]] = field(default_factory=dict)
    numbers: dict[str, str] = field(default_factory=dict)


class _Expected:
    """What some guards expect, by source."""

    def __init__(self, guards: Iterable[RawGuard]) -> None:
        self.facts: dict[str, Facts] = defaultdict(Facts)
        #: The address and the type of each object that is guarded by identity.
        self.objects: dict[str, tuple[str, str]] = {}
        self.members: dict[tuple[str, str], bool] = {}
        self.settings: Settings = {}
        self.guards: dict[str, RawGuard] = {}
        for guard in guards:
            if (source := self._take(guard.code)) is not None:
                self.guards[source] = guard

    def _learn(self, source: str, **facts: Any) -> str:
        self.facts[source] = replace(
            self.facts[source], **{k: v for k, v in facts.items() if v is not None}
        )
        return source

    def _take(self, code: str) -> str | None:
        if (found := _TENSOR.match(code)) and (tensor := parse_tensor(code)):
            return self._learn(found[1], tensor=tensor, type=tensor.type)
        if found := ID_GUARD.match(code):
            check, source, number, kind = found.groups()
            if check == "obj":
                self.objects[source] = number, kind or "object"
            return self._learn(source, type=kind and kind.replace("NoneType", "None"))
        if found := LENGTH_GUARD.fullmatch(code) or EMPTY_GUARD.fullmatch(code):
            return self._learn(
                found[1], length=int(found[2][:19]) if found.re is LENGTH_GUARD else 0
            )
        if found := MEMBER_GUARD.fullmatch(code):
            self.members[found[3], found[2]] = not found[1]
            return found[3]
        if found := _EQUAL.fullmatch(code):
            source, value = found[1] or found[2], found[3]
            if _SYMBOLIC.search(value) or re.search(r"\.(size|stride|storage_offset)\(", source):
                return None
            literal = _LITERAL_TYPES.fullmatch(value)
            kind = self.facts[source].type or (literal and literal.lastgroup)
            return self._learn(source, value=value, type=kind)
        if settings := parse_state(code):
            self.settings = settings
            return ""
        return None


def guard_changes(
    before: Iterable[RawGuard],
    after: Iterable[RawGuard],
    seen: tuple[Examples, Examples] | None = None,
    *,
    same_process: bool = True,
) -> list[Cause]:
    """Guards that both sides share may be left out.

    Between processes, addresses and device indices differ by design and are not compared.
    """
    old, new = _Expected(before), _Expected(after)
    found = list(_changes(old, new, seen or (Examples(), Examples()), same_process))
    # All that lies inside a replaced object changes with it.
    replaced = tuple(
        source + step
        for source, cause in found
        if cause.kind in (CauseKind.TYPE, CauseKind.IDENTITY)
        for step in ".["
    )
    causes = []
    for source, cause in found:
        if not source.startswith(replaced):
            guard = old.guards[source]
            causes.append(replace(cause, guard=guard.shown, location=guard.cited))
    return fold(causes)


def _changes(
    old: _Expected, new: _Expected, seen: tuple[Examples, Examples], same_process: bool
) -> Iterator[tuple[str, Cause]]:
    for source in old.guards:
        if not source:
            yield from ((source, each) for each in setting_changes(old.settings, new.settings))
        elif source in new.guards or source in seen[1].numbers:
            yield from ((source, each) for each in _of_source(source, old, new, seen, same_process))
    for (source, key), present in old.members.items():
        if new.members.get((source, key), present) != present:
            yield source, membership(path_of(source), key, present)


def _of_source(
    source: str, old: _Expected, new: _Expected, seen: tuple[Examples, Examples], same_process: bool
) -> list[Cause]:
    was, now = old.facts[source], new.facts[source]
    now = replace(now, value=now.value or seen[1].numbers.get(source))
    if was.tensor and now.tensor:
        tensors = _concrete(source, was.tensor, now.tensor, seen)
        if not same_process:
            tensors = tuple(replace(t, device=t.device.partition(":")[0]) for t in tensors)
        was, now = map(Facts, tensors)
    if not same_process and " at 0x" in f"{was.value} {now.value}":
        return []
    path = path_of(source)
    if was.value is not None and _MODULE_ATTRIBUTE.fullmatch(source):
        path = replace(path, role=Role.ATTRIBUTE)
    if causes := compare(path, was, now):
        return causes
    address, kind = old.objects.get(source, ("", ""))
    if same_process and address and new.objects.get(source, (address,))[0] != address:
        noun = "function" if kind == "code" else kind
        return [described(CauseKind.IDENTITY, path, f"one {noun}", "another")]
    return []


def _concrete(
    source: str, old: TensorFacts, new: TensorFacts, seen: tuple[Examples, Examples]
) -> tuple[TensorFacts, ...]:
    """Fills in the new sizes. An old symbolic size fits any of them but 0 and 1."""
    sizes, strides = seen[1].layouts.get(source, ((), ()))
    if len(sizes) == len(new.sizes) and len(strides) == len(new.strides):
        new = replace(new, sizes=sizes, strides=strides)
    earlier = seen[0].layouts.get(source, ((), ()))[0]
    if len(earlier) == len(old.sizes) == len(new.sizes):
        triples = zip(old.sizes, earlier, new.sizes, strict=True)
        old = replace(old, sizes=tuple(was if now in (0, 1) else n for n, was, now in triples))
    return old, new
