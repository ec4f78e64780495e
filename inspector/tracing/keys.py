"""The key of a specialization, and the differences between two keys as causes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from inspector.causes.misses import fold
from inspector.causes.tensors import TensorFacts
from inspector.causes.values import Facts, compare, described
from inspector.compat.torch import private
from inspector.compat.torch.private import pytree
from inspector.errors import InspectorError
from inspector.model import Cause, CauseKind, Described, Part, Path, Root, Use, Value
from inspector.model.values import from_repr, show, show_setting
from inspector.observe.privacy import conceal
from inspector.observe.values import describe, dtype_name, shorten
from inspector.ops.writes import storage_of
from inspector.tracing.arguments import (
    Arguments,
    Nesting,
    own_tensors,
    require_initialized,
    submodules,
)
from inspector.tracing.object_fields import fields_of

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class TensorField(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    #: Whether its values are yet to be conjugated, or negated.
    lazy: tuple[bool, bool]
    #: Where it starts in its memory. None unless the graph depends on that.
    offset: int | None = None


@dataclass(frozen=True, slots=True)
class ValueField:
    kind: type
    token: Any
    value: Any = field(compare=False)


class Setting(NamedTuple):
    kind: CauseKind
    value: Value


class Aliasing(NamedTuple):
    """Each tensor that is, or shares memory with, an earlier one."""

    pairs: frozenset[tuple[str, str, bool]]


#: By the user's name for an argument or a part of one, or by the name of a setting.
Key = dict[str, Any]

_ALIASING = "shared memory"


def tensor_field(name: str, tensor: torch.Tensor) -> TensorField:
    if type(tensor) not in _PLAIN_TENSORS or tensor.layout != torch.strided or tensor.is_nested:
        what = type(tensor).__name__ if type(tensor) not in _PLAIN_TENSORS else "not a dense tensor"
        raise InspectorError(f"jit takes plain dense tensors, but `{name}` is {what}.")
    return TensorField(
        tuple(tensor.shape),
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        (tensor.is_conj(), tensor.is_neg()),
    )


def token(value: Any, depth: int = 8) -> Any:
    """Equality alone would take 1 for 1.0 and 0.0 for -0.0, and would never find a NaN again."""
    kind = type(value)
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)
    if isinstance(value, int | str | None):
        return kind, value
    if isinstance(value, torch.Tensor) or not depth:
        return kind, _Same(value)
    if isinstance(value, tuple | list | dict | set | frozenset):
        parts = (token(e, depth - 1) for e in (value.items() if isinstance(value, dict) else value))
        return kind, (frozenset if isinstance(value, set | frozenset) else tuple)(parts)
    if getattr(kind, "__eq__", None) is object.__eq__ or kind.__hash__ is None:
        return kind, _Same(value)
    # Its own equality may be as loose about what it holds.
    has_state = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
    return kind, value, token(object.__getstate__(value), depth - 1) if has_state else None


class _Same:
    """Equal only for one object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def value_field(name: str, value: Any, static: bool = False) -> ValueField:
    if static and any(isinstance(each, torch.Tensor) for each in pytree.tree_leaves(value)):
        raise InspectorError(
            f"`{name}` is in static_argnums, but holds a tensor. A tensor hashes by identity, so "
            "new data would go unnoticed. Take the argument out of static_argnums."
        )
    try:
        hash(value)
    except TypeError:
        raise InspectorError(
            f"The argument `{name}` is unhashable (its type is {type(value).__name__}), so it "
            "cannot be part of the cache key. Pass a tensor, a tuple or a frozen dataclass."
        ) from None
    return ValueField(type(value), token(value), value)


def module_tensors(modules: Mapping[str, torch.nn.Module]) -> dict[str, torch.Tensor]:
    tensors = {}
    for path, module in submodules(modules):
        if isinstance(module, LazyModuleMixin):
            require_initialized(module)
        tensors.update({f"{path}.{name}": tensor for name, tensor in own_tensors(module)})
    return tensors


def make_key(
    arguments: Arguments,
    static: Collection[str],
    modules: Mapping[str, torch.nn.Module],
    state: Mapping[str, torch.Tensor],
    device: torch.device | None,
) -> Key:
    """`state` holds the tensors of `modules`. With `device`, tensors count as being there."""
    key: Key = {n: replace(c, context=token(c.context)) for n, c in arguments.containers.items()}
    firsts: dict[int | None, str] = {}
    same: dict[int, str] = {}
    pairs = []
    for name, leaf in (*arguments.leaves.items(), *state.items()):
        if name in static or not isinstance(leaf, torch.Tensor):
            key[name] = value_field(name, leaf, name in static)
            continue
        key[name] = tensor_field(name, leaf)
        if device is not None:
            key[name] = key[name]._replace(device=device)
        first = firsts.setdefault(storage_of(leaf), name)
        if same.setdefault(id(leaf), name) != name:
            pairs.append((name, same[id(leaf)], True))
        elif first != name:
            pairs.append((name, first, False))
    for path, module in submodules(modules):
        for name, value in vars(module).items():  # Such as `training`, or dropout's `p`.
            if isinstance(value, int | float | str) and not name.startswith("_"):
                key[f"{path}.{name}"] = value_field(name, value)
    key[_ALIASING] = Aliasing(frozenset(pairs))
    key.update(_settings())
    return key


def with_offsets(key: Key, tensors: Mapping[str, Any]) -> Key:
    """The key of a graph that depends on where its tensors start."""
    return {
        name: part._replace(offset=tensors[name].storage_offset())
        if isinstance(part, TensorField)
        else part
        for name, part in key.items()
    }


def _settings() -> Key:
    casts = [
        f"{kind} {dtype_name(torch.get_autocast_dtype(kind))}"
        for kind in _AUTOCAST_DEVICES
        if torch.is_autocast_enabled(kind)
    ]
    modes = [
        type(mode).__name__ + (f"({mode.device})" if hasattr(mode, "device") else "")
        for mode in private.mode_stack()
    ]
    return {
        "grad mode": Setting(CauseKind.GRAD_MODE, torch.is_grad_enabled()),
        "inference mode": Setting(CauseKind.INFERENCE_MODE, torch.is_inference_mode_enabled()),
        "the autocast state": Setting(CauseKind.AUTOCAST, Described(", ".join(casts) or "off")),
        "the mode stack": Setting(CauseKind.FUNCTION_MODE, Described(", ".join(modes) or "empty")),
        "the default dtype": Setting(
            CauseKind.GLOBAL_STATE, Described(dtype_name(torch.get_default_dtype()))
        ),
    }


def differences(before: Key, after: Key) -> list[Cause]:
    """One cause for each independent change. What a changed container holds is not one."""
    causes: list[Cause] = []
    for name, new in after.items():
        old = before.get(name, new)
        if old != new:
            causes += _changes(name, old, new, before.keys() & after.keys())
    if any(cause.kind == CauseKind.INFERENCE_MODE for cause in causes):
        causes = [cause for cause in causes if cause.kind != CauseKind.GRAD_MODE]
    paths = {name: Path.of(conceal(name)) for name in before.keys() ^ after.keys()}
    for name in filter(paths.__contains__, {**before, **after}):
        if not any(paths[name].is_within(cause.path) for cause in causes):
            was, now = (text_of(key[name]) if name in key else "absent" for key in (before, after))
            causes.append(described(CauseKind.CONTAINER, paths[name], was, now))
    if not causes and before[_ALIASING] != after[_ALIASING]:
        causes += _changes(_ALIASING, before[_ALIASING], after[_ALIASING], {*before, *after})
    return fold(replace(c, use=Use.SPECIALIZED) if c.kind == CauseKind.SHAPE else c for c in causes)


def _changes(name: str, old: Any, new: Any, shared: Collection[str]) -> Iterator[Cause]:
    path = Path.of(conceal(name))
    if isinstance(new, Setting):
        yield Cause.of(new.kind, Path(Root.SETTING, name), old.value, new.value)
    elif isinstance(new, Aliasing):
        changed = sorted({(later, earlier) for later, earlier, _ in old.pairs ^ new.pairs})
        for later, earlier in changed:
            if later in shared and earlier in shared:
                told = (_relation(each, later, earlier) for each in (old, new))
                yield described(
                    CauseKind.ALIASING, Path(Root.OTHER, f"{earlier} and {later}"), *told
                )
    elif _kind(old) is not _kind(new):
        types = (
            _kind(each).__name__ + (f" {text_of(each)}" if isinstance(each, ValueField) else "")
            for each in (old, new)
        )
        yield from compare(path, *(Facts(type=text.removeprefix("NoneType ")) for text in types))
    elif isinstance(new, TensorField):
        yield from compare(path, _facts(old), _facts(new))
    elif isinstance(new, Nesting) and new.kind in (list, tuple):
        yield from compare(path, Facts(length=len(old.labels)), Facts(length=len(new.labels)))
    elif isinstance(new, Nesting):
        yield described(CauseKind.CONTAINER, path, text_of(old), text_of(new), part=Part.KEYS)
    elif fields := _changed_fields(name, old, new):
        yield from fields
    else:
        kind = CauseKind.IDENTITY if new.kind.__eq__ is object.__eq__ else CauseKind.VALUE
        yield Cause.of(kind, path, from_repr(text_of(old)), from_repr(_other(old, new)))


def is_by_value(part: ValueField) -> bool:
    return getattr(part.kind, "__eq__", None) is not object.__eq__ and bool(part.kind.__hash__)


def _changed_fields(name: str, old: ValueField, new: ValueField) -> list[Cause]:
    """For objects that are keyed by value and read alike, the fields in which they differ."""
    if not is_by_value(new) or text_of(old) != text_of(new):
        return []
    was, now = fields_of(name, old.value), fields_of(name, new.value)
    return [
        Cause.of(CauseKind.VALUE, Path.of(conceal(path)), was[path], value)  # type: ignore[arg-type]
        for path, value in now.items()
        # Text stays out, since the function may never read it.
        if {type(was.get(path, "")), type(value)} <= {bool, int, float, type(None)}
        and token(was[path]) != token(value)
    ]


def _other(old: Any, new: Any) -> str:
    return f"another {text_of(new)}" if text_of(old) == text_of(new) else text_of(new)


def _relation(aliasing: Aliasing, later: str, earlier: str) -> str:
    if (later, earlier, True) in aliasing.pairs:
        return "one tensor"
    return "views of one tensor" if (later, earlier, False) in aliasing.pairs else "two tensors"


def _kind(part: Any) -> type:
    kind: type = torch.Tensor if isinstance(part, TensorField) else part.kind
    return kind


def _facts(tensor: TensorField) -> Facts:
    lazy = frozenset(k for k, on in zip(("Conjugate", "Negative"), tensor.lazy, strict=True) if on)
    properties = dtype_name(tensor.dtype), str(tensor.device), tensor.requires_grad
    return Facts(
        TensorFacts(tensor.shape, tensor.stride, *properties, keys=lazy, offset=tensor.offset)
    )


def text_of(part: Any) -> str:
    if isinstance(part, ValueField) and isinstance(part.value, Described):
        return part.value.text
    if isinstance(part, ValueField):
        fields = getattr(part.kind, "__dataclass_fields__", None)
        if fields is None:
            return describe(part.value)
        shown = ", ".join(f"{name}={describe(getattr(part.value, name, None))}" for name in fields)
        return shorten(f"{part.kind.__name__}({shown})", 120)
    if isinstance(part, Nesting):
        if part.kind in (list, tuple):
            return f"{part.kind.__name__} of {len(part.labels)}"
        return shorten(conceal("{" + ", ".join(label.strip("[].") for label in part.labels) + "}"))
    if isinstance(part, Aliasing):
        told = (f"{a} {'is' if same else 'overlaps'} {b}" for a, b, same in sorted(part.pairs))
        return ", ".join(told) or "none"
    if isinstance(part, TensorField):
        return f"{dtype_name(part.dtype)}{list(part.shape)}"
    return show_setting(part.value)


def conditions(key: Key) -> Iterator[tuple[str, str]]:
    """A key as guards: each variable, or `settings`, with what it has to be."""
    for name, part in zip(map(conceal, key), key.values(), strict=True):
        if "." in name and isinstance(part, ValueField) and part.kind in (str, bytes):
            # Every attribute of a module is in the key, even a password that `forward` never reads.
            yield name, "keeps its value"
        elif isinstance(part, TensorField):
            grad = "with" if part.requires_grad else "without"
            layout = f"strides {show(part.stride)}"
            layout += "" if part.offset is None else f", storage offset {part.offset}"
            yield name, f"is {text_of(part)} on {part.device}, {layout}, {grad} requires_grad"
        elif isinstance(part, Setting | Aliasing):
            yield "settings", f"{name}: {text_of(part)}"
        else:
            yield name, f"is {'a ' * isinstance(part, Nesting)}{text_of(part)}"
