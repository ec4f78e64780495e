"""What differs between two sets of guards, as causes.

A compile's guards hold for the call that it was built for. So where two of them expect
different things of one value, that value differed, and no live object is needed to say so.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from inspector.model import Cause, CauseKind
from inspector.observe.privacy import short_value
from inspector.parsing import changes
from inspector.parsing.guard_text import RawGuard, Sizes, TensorFacts, parse_state, parse_tensor
from inspector.parsing.names import user_name

_TENSOR = re.compile(r"check_tensor\((.*?), \w+, DispatchKeySet\(")
_ID = re.compile(r"___check_(obj|type)_id\((.+), (\d+)\)(?:, type=<\w+ '(?:.*\.)?(.*?)'>)?")
_LENGTH = re.compile(r"(?:len|dict\.__len__|___tuple_iterator_len)\((.+)\) == (\d+)")
_EMPTY = re.compile(r"not ([LG]\[\S+)")
_EQUAL = re.compile(r"(?:___as_tensor\((\S+)\)\.item\(\)|(\S*[LG]\[\S+)) (?:==|is) (.+)")
_MEMBER = re.compile(r"(not )?___dict_contains\((.+?), ([LG]\[.+)\)")
_SYMBOLIC = re.compile(r"[LG]\['|\.(?:size|stride|storage_offset)\(\)")
_LITERALS = [
    (re.compile(pattern), name)
    for pattern, name in [
        (r"None", "None"),
        (r"True|False", "bool"),
        (r"-?\d+", "int"),
        (r"-?(\d[\d.]*(e[-+]?\d+)?|inf)", "float"),
        (r"""['"].*""", "str"),
    ]
]


@dataclass
class Examples:
    """The values that a compile saw where its guards leave them symbolic, by source."""

    #: Sizes and strides.
    layouts: dict[str, tuple[Sizes, Sizes]] = field(default_factory=dict)
    numbers: dict[str, str] = field(default_factory=dict)


class _Expected:
    """What some guards expect, by source."""

    def __init__(self, guards: Iterable[RawGuard]) -> None:
        self.tensors: dict[str, TensorFacts] = {}
        self.types: dict[str, str] = {}
        self.objects: dict[str, tuple[str, str]] = {}
        self.lengths: dict[str, str] = {}
        self.values: dict[str, str] = {}
        self.members: dict[tuple[str, str], bool] = {}
        self.state: dict[str, Any] = {}
        self.guards: dict[str, RawGuard] = {}
        for guard in guards:
            if (source := self._take(guard.code)) is not None:
                self.guards[source] = guard

    def _take(self, code: str) -> str | None:
        if (found := _TENSOR.match(code)) and (facts := parse_tensor(code)):
            self.tensors[found[1]] = facts
            self.types[found[1]] = facts.type
            return found[1]
        if found := _ID.match(code):
            check, source, number, kind = found.groups()
            if kind:
                self.types[source] = "None" if kind == "NoneType" else kind
            if check == "obj":
                self.objects[source] = number, kind or "object"
            return source
        if found := _LENGTH.fullmatch(code) or _EMPTY.fullmatch(code):
            self.lengths[found[1]] = found[2] if found.re is _LENGTH else "0"
            return found[1]
        if found := _MEMBER.fullmatch(code):
            self.members[found[3], found[2]] = not found[1]
            return found[3]
        if found := _EQUAL.fullmatch(code):
            source, value = found[1] or found[2], found[3]
            if _SYMBOLIC.search(value) or re.search(r"\.(size|stride|storage_offset)\(", source):
                return None
            self.values[source] = value
            if kind := next((name for form, name in _LITERALS if form.fullmatch(value)), None):
                self.types.setdefault(source, kind)
            return source
        if state := parse_state(code):
            self.state = state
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
    return changes.fold(causes)


def _changes(
    old: _Expected, new: _Expected, seen: tuple[Examples, Examples], same_process: bool
) -> Iterator[tuple[str, Cause]]:
    for source in old.guards:
        if not source:
            yield from ((source, each) for each in changes.state_changes(old.state, new.state))
        elif source in new.guards or source in seen[1].numbers:
            for cause in _of_source(source, old, new, seen, same_process):
                yield source, cause
    for (source, key), present in old.members.items():
        if new.members.get((source, key), present) != present:
            texts = (f"with {short_value(key)}", f"without {short_value(key)}")
            before, after = texts if present else texts[::-1]
            yield source, Cause(CauseKind.CONTAINER, user_name(source), before, after)


def _of_source(
    source: str, old: _Expected, new: _Expected, seen: tuple[Examples, Examples], same_process: bool
) -> list[Cause]:
    if source in old.tensors and source in new.tensors:
        pair = _concrete(source, old.tensors[source], new.tensors[source], seen)
        if not same_process:
            pair = replace(pair[0], device_index=None), replace(pair[1], device_index=None)
        return changes.tensor_changes(user_name(source), *pair) if pair[0] != pair[1] else []
    if kinds := _differ(old.types.get(source), new.types.get(source)):
        return [Cause(CauseKind.TYPE, user_name(source), *kinds, aspect="type")]
    if lengths := _differ(old.lengths.get(source), new.lengths.get(source)):
        return [Cause(CauseKind.CONTAINER, user_name(source), *lengths, aspect="length")]
    value = new.values.get(source) or seen[1].numbers.get(source)
    if values := _differ(old.values.get(source), value):
        if same_process or not any(" at 0x" in each for each in values):
            before, after = changes.contrast(source, *values)
            return [Cause(CauseKind.VALUE, user_name(source), before, after, detail=_role(source))]
    elif same_process and source in old.objects and source in new.objects:
        number, kind = old.objects[source]
        if number != new.objects[source][0]:
            noun = "function" if kind == "code" else kind
            return [Cause(CauseKind.IDENTITY, user_name(source), f"one {noun}", "another")]
    return []


def _role(source: str) -> str:
    if re.fullmatch(r"L\['self'\](\._modules\['\w+'\])*\.\w+", source):
        return "attribute"
    return "argument" if re.fullmatch(r"L\['[^\W_]\w*'\]", source) else ""


def _differ(old: str | None, new: str | None) -> tuple[str, str] | None:
    return None if old is None or new is None or old == new else (old, new)


def _concrete(
    source: str, old: TensorFacts, new: TensorFacts, seen: tuple[Examples, Examples]
) -> tuple[TensorFacts, TensorFacts]:
    """Fills in the new sizes. An old symbolic size fits any of them but 0 and 1."""
    sizes, strides = seen[1].layouts.get(source, ((), ()))
    if len(sizes) == len(new.sizes) and len(strides) == len(new.strides):
        new = replace(new, sizes=sizes, strides=strides)
    earlier = seen[0].layouts.get(source, ((), ()))[0]
    if len(earlier) == len(old.sizes) == len(new.sizes):
        triples = zip(old.sizes, earlier, new.sizes, strict=True)
        old = replace(old, sizes=tuple(was if now in (0, 1) else n for n, was, now in triples))
    return old, new
