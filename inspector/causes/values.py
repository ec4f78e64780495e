"""How two values differ. Guards, logs, `jit` keys and JAX signatures all describe theirs alike."""

from dataclasses import dataclass, replace

from inspector.causes import tensors
from inspector.causes.tensors import TensorFacts
from inspector.model import Cause, CauseKind, Described, Part, Path, Role, Root, Value
from inspector.model.values import from_repr
from inspector.observe.privacy import (
    WIDTH,
    conceal,
    hidden,
    is_secret,
    redact,
    short_value,
    shorten,
)

#: Some settings, such as grad mode, by the kind of cause that each makes and its name.
Settings = dict[tuple[CauseKind, str], Value]


@dataclass(frozen=True, slots=True)
class Facts:
    """What is known of a value. What is None on either side is not compared."""

    tensor: TensorFacts | None = None
    type: str | None = None
    #: The reprs of a mapping's keys, in order.
    keys: tuple[str, ...] | None = None
    length: int | None = None
    #: Its repr, which may be long.
    value: str | None = None


def compare(path: Path, old: Facts, new: Facts) -> list[Cause]:
    """Only the first difference counts, since another type or length explains what follows it."""
    if old.tensor and new.tensor:
        return tensors.compare(path, old.tensor, new.tensor)
    if old.type and new.type and old.type != new.type:
        return [Cause.of(CauseKind.TYPE, path, Described(old.type), Described(new.type))]
    if old.keys is not None and new.keys is not None and old.keys != new.keys:
        return [
            Cause.of(CauseKind.CONTAINER, path, *_key_lists(old.keys, new.keys), part=Part.KEYS)
        ]
    if old.length is not None and new.length is not None and old.length != new.length:
        return [Cause.of(CauseKind.CONTAINER, path, old.length, new.length, part=Part.LENGTH)]
    if old.value is not None and new.value is not None and old.value != new.value:
        return [Cause.of(CauseKind.VALUE, path, *_kept(path, old.value, new.value))]
    return []


def _kept(path: Path, old: str, new: str) -> tuple[Value, Value]:
    """Short forms of two reprs, which still differ when the long ones start alike."""
    # A string is judged whole, and a container's items one by one.
    old, new = (
        hidden(each)
        if path.role == Role.ENVIRONMENT or is_secret(each)
        else (conceal if each[:1] in "b'\"" else redact)(each)
        for each in (old, new)
    )
    before, after = shorten(old), shorten(new)
    if before == after:
        differing = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
        start = max(next(differing, min(len(old), len(new))) - 20, 0)
        before, after = shorten("…" + old[start:]), shorten("…" + new[start:])
    return from_repr(before), from_repr(after)


def _key_lists(old: tuple[str, ...], new: tuple[str, ...]) -> tuple[Described, Described]:
    """Long lists are cut down to where they differ."""
    lists = [", ".join(map(short_value, keys)) for keys in (old, new)]
    if max(map(len, lists)) + 2 >= WIDTH:
        if set(old) == set(new):
            return Described("one order"), Described("another")
        shared = f"{len(set(old) & set(new))} others"
        own = ([short_value(key) for key in a if key not in b] for a, b in ((old, new), (new, old)))
        lists = [", ".join([*keys, shared]) for keys in own]
    return Described(shorten(f"[{lists[0]}]")), Described(shorten(f"[{lists[1]}]"))


def membership(path: Path, key: str, was_there: bool, part: Part = Part.MEMBER) -> Cause:
    told = Described(f"having {short_value(key)}"), Described(f"not having {short_value(key)}")
    return Cause.of(CauseKind.CONTAINER, path, *(told if was_there else told[::-1]), part=part)


def aliasing(path: Path, other: str, was_same: bool, what: str = "tensor") -> Cause:
    told = Described(f"the same {what} as {other}"), Described(f"a separate {what}")
    path = path if what == "tensor" else replace(path, role=Role.OBJECT)
    return Cause.of(CauseKind.ALIASING, path, *(told if was_same else told[::-1]))


def described(kind: CauseKind, path: Path, old: str, new: str, **facts: object) -> Cause:
    """A change between two things that can only be described, such as two objects."""
    return Cause.of(kind, path, Described(old), Described(new), **facts)


def setting_changes(old: Settings, new: Settings, guard: str = "") -> list[Cause]:
    return [
        Cause.of(kind, Path(Root.SETTING, name), value, new[kind, name], guard=guard)
        for (kind, name), value in old.items()
        if new.get((kind, name), value) != value
    ]
