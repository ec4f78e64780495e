"""Comparing what a guard expected with what came, as causes. Live and log readers share it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from inspector.model import Cause, CauseKind
from inspector.observe.privacy import hidden, is_environment, is_secret, redact, shorten
from inspector.parsing.guard_text import Sizes, TensorFacts

# The numbers that torch's C++ side gives to floating dtypes.
_DTYPES = {5: "float16", 6: "float32", 7: "float64", 15: "bfloat16"}
_SETTING_NAMES = {
    "allow_tf32": "TF32 matmul",
    "allow_bf16_reduce": "the bfloat16 reduction setting",
    "allow_fp16_reduce": "the float16 reduction setting",
    "default_dtype": "the default dtype",
    "deterministic_algorithms": "deterministic algorithms",
    "deterministic_algorithms_warn_only": "warn-only determinism",
    "num_threads": "the number of threads",
    "torch_function": "__torch_function__ dispatch",
    "torch_function_all_disabled": "the switch that disables __torch_function__",
}
_KEY_MEANINGS = {
    "Conjugate": "a conjugate view",
    "Negative": "a negated view",
    "ZeroTensor": "a zero tensor",
    "Named": "a named tensor",
    "Python": "dispatched to Python",
    "FuncTorchBatched": "batched by vmap",
    "FuncTorchGradWrapper": "tracked by torch.func",
    "Functionalize": "functionalized",
    "Sparse": "sparse",
    "Mkldnn": "in MKL-DNN layout",
    "Nested": "nested",
    "Quantized": "quantized",
}


def sizes_text(sizes: Sizes) -> str:
    return "(" + ", ".join("any" if size is None else str(size) for size in sizes) + ")"


def contrast(source: str, before: str, after: str) -> tuple[str, str]:
    """Short forms of two reprs, which still differ when the long ones start alike."""
    # A container's items are redacted one by one.
    before, after = (each if each[:1] in "b'\"" else redact(each) for each in (before, after))
    old, new = (
        hidden(each) if is_environment(source) or is_secret(each) else shorten(each)
        for each in (before, after)
    )
    if old == new and before != after:
        differing = (i for i, (a, b) in enumerate(zip(before, after, strict=False)) if a != b)
        start = max(next(differing, min(len(before), len(after))) - 20, 0)
        return shorten("…" + before[start:]), shorten("…" + after[start:])
    return old, new


def switch_text(value: object) -> str:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else str(value)


def named_settings(state: Mapping[str, Any]) -> dict[tuple[CauseKind, str], str]:
    """The state in a `GLOBAL_STATE` guard, by kind of cause and name."""
    named = {}
    for key, value in state.items():
        if key == "grad_mode":
            named[CauseKind.GRAD_MODE, "grad mode"] = switch_text(value)
        elif key == "autocast_state" and isinstance(value, dict):
            pairs = zip(value.get("enabled", ()), value.get("dtype", ()), strict=False)
            active = sorted({_DTYPES.get(dtype, str(dtype)) for on, dtype in pairs if on})
            text = f"on ({', '.join(active)})" if active else "off"
            uncached = "" if value.get("cached_enabled", True) else ", uncached"
            named[CauseKind.AUTOCAST, "autocast"] = text + uncached
        else:
            shown = _DTYPES.get(value, value) if key == "default_dtype" else value
            named[CauseKind.GLOBAL_STATE, _SETTING_NAMES.get(key, key)] = switch_text(shown)
    return named


def state_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Cause]:
    old, new = named_settings(before), named_settings(after)
    return [
        Cause(kind, name, value, new[kind, name])
        for (kind, name), value in old.items()
        if new.get((kind, name), value) != value
    ]


def tensor_changes(name: str, before: TensorFacts, after: TensorFacts) -> list[Cause]:
    """Every independent difference. Strides that only follow from a new shape are none."""
    if before.type != after.type:
        causes = [Cause(CauseKind.TYPE, name, before.type, after.type, aspect="type")]
    else:
        causes = []
    causes += _layout_changes(name, before, after)
    for kind, aspect, old, new in (
        (CauseKind.DTYPE, "dtype", before.dtype, after.dtype),
        (CauseKind.DEVICE, "device", before.device, after.device),
        (CauseKind.REQUIRES_GRAD, "requires_grad flag", before.requires_grad, after.requires_grad),
    ):
        if old != new:
            causes.append(Cause(kind, name, str(old), str(new), aspect=aspect))
    if before.type == after.type:
        causes += _key_changes(name, before.keys, after.keys)
    if before.type == after.type == "Parameter":
        causes = [replace(cause, detail=cause.detail or "parameter") for cause in causes]
    return causes


def _differing(before: Sizes, after: Sizes) -> tuple[int, ...]:
    pairs = enumerate(zip(before, after, strict=False))
    return tuple(i for i, (old, new) in pairs if None not in (old, new) and old != new)


def shape_change(name: str, before: Sizes, after: Sizes, dims: tuple[int, ...]) -> Cause:
    trivial = any({before[dim], after[dim]} & {0, 1} for dim in dims)
    cause = Cause(CauseKind.SHAPE, name, sizes_text(before), sizes_text(after), aspect="shape")
    if len(dims) == 1:
        old, new = before[dims[0]], after[dims[0]]
        cause = replace(cause, before=str(old), after=str(new), aspect=f"dimension {dims[0]}")
    return replace(cause, dims=dims, detail="zero_one" if trivial else "")


def _layout_changes(name: str, before: TensorFacts, after: TensorFacts) -> list[Cause]:
    if len(before.sizes) != len(after.sizes):
        old, new = (f"{len(t.sizes)} (shape {sizes_text(t.sizes)})" for t in (before, after))
        return [Cause(CauseKind.RANK, name, old, new, aspect="rank")]
    dims = _differing(before.sizes, after.sizes)
    causes = [shape_change(name, before.sizes, after.sizes, dims)] if dims else []
    if _differing(before.strides, after.strides) and not (dims and same_layout(before, after)):
        old, new = sizes_text(before.strides), sizes_text(after.strides)
        causes.append(Cause(CauseKind.STRIDE, name, old, new, aspect="strides"))
    return causes


def same_layout(before: TensorFacts, after: TensorFacts) -> bool:
    """Whether two tensors of different shapes order and pack their elements alike."""
    if len(before.strides) != len(before.sizes) or len(after.strides) != len(after.sizes):
        return True
    dims = [
        i
        for i, pair in enumerate(zip(before.sizes, after.sizes, strict=True))
        if not {0, 1} & set(pair)
    ]
    if not _differing(*(tuple(t.strides[i] for i in dims) for t in (before, after))):
        return True

    def order(tensor: TensorFacts) -> list[int]:
        # A symbolic stride is a product of sizes, so it is larger than the fixed ones.
        return sorted(dims, key=lambda i: -(1 << 62 if (s := tensor.strides[i]) is None else s))

    def dense(tensor: TensorFacts) -> bool:
        expected: int | None = 1
        for i in reversed(order(tensor)):
            size, stride = tensor.sizes[i], tensor.strides[i]
            if None not in (expected, stride) and stride != expected:
                return False
            expected = None if expected is None or size is None else expected * size
        return True

    if len(dims) < len(before.sizes):
        return order(before) == order(after)
    return order(before) == order(after) and dense(before) == dense(after)


def _key_changes(name: str, before: frozenset[str], after: frozenset[str]) -> list[Cause]:
    """Dispatch keys in English. Those for the device and autocast have causes of their own."""
    causes = []
    if (was := _autograd_level(before)) != (now := _autograd_level(after)):
        told = ("a normal tensor", "an inference tensor")
        causes.append(Cause(CauseKind.INFERENCE_MODE, name, *(told if now < was else told[::-1])))
    old, new = (
        " and ".join(text for key, text in _KEY_MEANINGS.items() if _has(keys, key))
        for keys in (before, after)
    )
    if old != new:
        causes.append(Cause(CauseKind.TYPE, name, old or "a plain tensor", new or "a plain tensor"))
    return causes


def _has(keys: frozenset[str], prefix: str) -> bool:
    return any(key.startswith(prefix) and key != "PythonDispatcher" for key in keys)


def _autograd_level(keys: frozenset[str]) -> int:
    """Inference mode and an inference tensor each take one key away."""
    return _has(keys, "Autograd") + ("ADInplaceOrView" in keys)


def fold(causes: Iterable[Cause]) -> list[Cause]:
    """Drops repeats, and makes one cause of the same change to many attributes of one object."""
    groups: dict[object, list[Cause]] = {}
    causes = list(causes)
    told_whole = {c.name for c in causes if c.kind == CauseKind.CONTAINER and c.detail != "member"}
    for cause in causes:
        if cause.detail == "member" and cause.name in told_whole:
            continue
        group = groups.setdefault(_family(cause), [])
        if all(known.name != cause.name for known in group):
            group.append(cause)
    folded = []
    for group in groups.values():
        if len(group) < 3 and not group[0].name.endswith(".training"):
            folded += group
        else:
            first = min(group, key=lambda cause: cause.name.count("."))
            folded.append(replace(first, also=tuple(c.name for c in group if c is not first)))
    return folded


def _family(cause: Cause) -> object:
    change = (cause.kind, cause.aspect, cause.before, cause.after)
    if cause.name.endswith(".training"):
        return change, "training"
    root = re.match(r"[^.\[]*", cause.name)
    if root and root[0] != cause.name and cause.kind != CauseKind.OTHER:
        # Flags that happen to flip together are still separate decisions.
        leaf = re.sub(r"\[\d+\]", "", cause.name).rpartition(".")[2]
        return change, root[0], leaf if cause.kind == CauseKind.VALUE else ""
    return change, cause.name, cause.guard if cause.kind == CauseKind.OTHER else ""
