"""The key of a specialization, and the differences between two keys as causes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils import _pytree as pytree

from inspector.dynamo import ambient
from inspector.errors import InspectorError
from inspector.fx.arguments import Arguments, Nesting, own_tensors, require_initialized, submodules
from inspector.fx.writes import storage_of
from inspector.model import Cause, CauseKind
from inspector.observe.values import describe, shorten
from inspector.parsing import changes
from inspector.parsing.guard_text import TensorFacts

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
    value: str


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


def _token(value: Any) -> Any:
    """Equality alone would take 1 for 1.0 and 0.0 for -0.0, and would never find a NaN again."""
    if isinstance(value, float | complex) or type(value).__module__ == "numpy":
        return type(value), repr(value)
    if type(value) in (tuple, frozenset):
        return type(value)(map(_token, value))
    return type(value), value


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
    return ValueField(type(value), _token(value), value)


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
    key: Key = dict(arguments.containers)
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
        f"{kind} {_short(torch.get_autocast_dtype(kind))}"
        for kind in _AUTOCAST_DEVICES
        if torch.is_autocast_enabled(kind)
    ]
    modes = [
        type(mode).__name__ + (f"({mode.device})" if hasattr(mode, "device") else "")
        for mode in ambient.mode_stack()
    ]
    inference = torch.is_inference_mode_enabled()
    return {
        "grad mode": Setting(CauseKind.GRAD_MODE, changes.switch_text(torch.is_grad_enabled())),
        "inference mode": Setting(CauseKind.INFERENCE_MODE, changes.switch_text(inference)),
        "the autocast state": Setting(CauseKind.AUTOCAST, ", ".join(casts) or "off"),
        "the mode stack": Setting(CauseKind.FUNCTION_MODE, ", ".join(modes) or "empty"),
        "the default dtype": Setting(CauseKind.GLOBAL_STATE, _short(torch.get_default_dtype())),
    }


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def differences(before: Key, after: Key) -> list[Cause]:
    """One cause for each independent change. What a changed container holds is not one."""
    causes: list[Cause] = []
    for name, new in after.items():
        old = before.get(name, new)
        if old != new:
            causes += _changes(name, old, new, before.keys() & after.keys())
    if any(cause.kind == CauseKind.INFERENCE_MODE for cause in causes):
        causes = [cause for cause in causes if cause.kind != CauseKind.GRAD_MODE]
    blamed = tuple(c.name + follower for c in causes for follower in "[.")
    for name in {**before, **after}:
        if (name in before) != (name in after) and not name.startswith(blamed):
            was, now = (_text(key[name]) if name in key else "absent" for key in (before, after))
            causes.append(Cause(CauseKind.CONTAINER, name, was, now))
            blamed += (name + "[", name + ".")
    if not causes and before[_ALIASING] != after[_ALIASING]:
        causes += _changes(_ALIASING, before[_ALIASING], after[_ALIASING], {*before, *after})
    # The fixes for a shape under torch.compile do not apply.
    causes = [replace(c, detail="jit") if c.kind == CauseKind.SHAPE else c for c in causes]
    return changes.fold(causes)


def _changes(name: str, old: Any, new: Any, shared: Collection[str]) -> Iterator[Cause]:
    if isinstance(new, Setting):
        yield Cause(new.kind, name, old.value, new.value, detail="setting")
    elif isinstance(new, Aliasing):
        changed = sorted({(later, earlier) for later, earlier, _ in old.pairs ^ new.pairs})
        for later, earlier in changed:
            if later in shared and earlier in shared:
                was, now = (_relation(each, later, earlier) for each in (old, new))
                yield Cause(CauseKind.ALIASING, f"{earlier} and {later}", was, now)
    elif _kind(old) is not _kind(new):
        was, now = (
            _kind(each).__name__ + (f" {_text(each)}" if isinstance(each, ValueField) else "")
            for each in (old, new)
        )
        was, now = (text.removeprefix("NoneType ") for text in (was, now))
        yield Cause(CauseKind.TYPE, name, was, now, aspect="type")
    elif isinstance(new, TensorField):
        yield from changes.tensor_changes(name, _facts(old), _facts(new))
        if old.device != new.device:
            yield Cause(CauseKind.DEVICE, name, str(old.device), str(new.device), aspect="device")
        if old.offset != new.offset:
            offsets = str(old.offset), str(new.offset)
            yield Cause(CauseKind.STRIDE, name, *offsets, aspect="storage offset")
    elif isinstance(new, Nesting):
        if new.kind in (list, tuple):
            lengths = str(len(old.labels)), str(len(new.labels))
            yield Cause(CauseKind.CONTAINER, name, *lengths, aspect="length")
        else:
            yield Cause(CauseKind.CONTAINER, name, _text(old), _text(new), aspect="keys")
    elif new.kind.__eq__ is object.__eq__:
        yield Cause(CauseKind.IDENTITY, name, _text(old), _other(old, new))
    else:
        yield Cause(CauseKind.VALUE, name, _text(old), _other(old, new))


def _other(old: Any, new: Any) -> str:
    return f"another {_text(new)}" if _text(old) == _text(new) else _text(new)


def _relation(aliasing: Aliasing, later: str, earlier: str) -> str:
    if (later, earlier, True) in aliasing.pairs:
        return "one tensor"
    return "views of one tensor" if (later, earlier, False) in aliasing.pairs else "two tensors"


def _kind(part: Any) -> type:
    kind: type = torch.Tensor if isinstance(part, TensorField) else part.kind
    return kind


def _facts(tensor: TensorField) -> TensorFacts:
    lazy = frozenset(k for k, on in zip(("Conjugate", "Negative"), tensor.lazy, strict=True) if on)
    dtype = _short(tensor.dtype)
    return TensorFacts(
        "Tensor", lazy, dtype, None, tensor.requires_grad, tensor.shape, tensor.stride
    )


def _text(part: Any) -> str:
    if isinstance(part, ValueField):
        fields = getattr(part.kind, "__dataclass_fields__", None)
        if fields is None:
            return describe(part.value)
        shown = ", ".join(f"{name}={describe(getattr(part.value, name, None))}" for name in fields)
        return shorten(f"{part.kind.__name__}({shown})", 120)
    if isinstance(part, Nesting):
        if part.kind in (list, tuple):
            return f"{part.kind.__name__} of {len(part.labels)}"
        return shorten("{" + ", ".join(label.strip("[].") for label in part.labels) + "}")
    if isinstance(part, Aliasing):
        told = (f"{a} {'is' if same else 'overlaps'} {b}" for a, b, same in sorted(part.pairs))
        return ", ".join(told) or "none"
    if isinstance(part, TensorField):
        return f"{_short(part.dtype)}{list(part.shape)}"
    return str(part.value)


def columns(key: Key) -> dict[str, str]:
    """A key as the cells of its row in the cache table."""
    cells = {}
    for name, part in key.items():
        if isinstance(part, TensorField):
            cells[f"{name}.shape"] = changes.sizes_text(part.shape)
            cells[f"{name}.stride"] = changes.sizes_text(part.stride)
            cells[f"{name}.dtype"] = _short(part.dtype) + " (lazy view)" * any(part.lazy)
            cells[f"{name}.device"] = str(part.device)
            cells[f"{name}.requires_grad"] = str(part.requires_grad)
            if part.offset is not None:
                cells[f"{name}.storage_offset"] = str(part.offset)
        else:
            cells[name.removeprefix("the ")] = _text(part)
    return cells


def conditions(key: Key) -> Iterator[tuple[str, str]]:
    """A key as guards: each variable, or `settings`, with what it has to be."""
    for name, part in key.items():
        if isinstance(part, TensorField):
            grad = "with" if part.requires_grad else "without"
            layout = f"strides {changes.sizes_text(part.stride)}"
            layout += "" if part.offset is None else f", storage offset {part.offset}"
            yield name, f"is {_text(part)} on {part.device}, {layout}, {grad} requires_grad"
        elif isinstance(part, Setting | Aliasing):
            yield "settings", f"{name}: {_text(part)}"
        else:
            yield name, f"is {'a ' * isinstance(part, Nesting)}{_text(part)}"
