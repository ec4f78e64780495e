"""How two tensors differ in what a compiler specializes on."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from inspector.model import Cause, CauseKind, Described, Part, Path, Role, Sizes, Use

CONJUGATE = Described("a conjugate view")
_KEY_MEANINGS = {
    "Conjugate": CONJUGATE.text,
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
_DEVICE_KEY = re.compile(r"(?!Autocast)\w*?(CPU|CUDA|Meta|MPS|XPU|XLA|HPU|MTIA|PrivateUse1)")


@dataclass(frozen=True, slots=True)
class TensorFacts:
    """A compiler that does not specialize on a property leaves it at its default."""

    sizes: Sizes
    strides: Sizes = ()
    dtype: str = ""
    device: str = ""
    requires_grad: bool = False
    type: str = "Tensor"
    #: Torch's dispatch keys.
    keys: frozenset[str] = frozenset()
    offset: int | None = None


@lru_cache(maxsize=256)
def device_name(keys: frozenset[str], index: int | None) -> str:
    """A guard names a tensor's device only by a dispatch key and an index."""
    kinds = (found[1].lower() for key in sorted(keys) if (found := _DEVICE_KEY.fullmatch(key)))
    return next(kinds, "unknown") + ("" if index is None else f":{index}")


def compare(path: Path, old: TensorFacts, new: TensorFacts) -> list[Cause]:
    """Every independent difference. Strides that only follow from a new shape are none."""
    if old == new:
        return []
    if old.type == new.type == "Parameter":
        path = replace(path, role=Role.PARAMETER)

    def changed(kind: CauseKind, was: object, now: object, **facts: object) -> list[Cause]:
        values = (Described(each) if isinstance(each, str) else each for each in (was, now))
        return [] if was == now else [Cause.of(kind, path, *values, **facts)]  # type: ignore[arg-type]

    return [
        *changed(CauseKind.TYPE, old.type, new.type),
        *_layout_changes(path, old, new),
        *changed(CauseKind.STRIDE, old.offset, new.offset, part=Part.OFFSET),
        *changed(CauseKind.DTYPE, old.dtype, new.dtype),
        *changed(CauseKind.DEVICE, old.device, new.device),
        *changed(CauseKind.REQUIRES_GRAD, old.requires_grad, new.requires_grad),
        *(
            _key_changes(path, old.keys, new.keys)
            if old.type == new.type and old.keys != new.keys
            else ()
        ),
    ]


def _differing(old: Sizes, new: Sizes) -> tuple[int, ...]:
    pairs = enumerate(zip(old, new, strict=False))
    return tuple(i for i, (was, now) in pairs if None not in (was, now) and was != now)


def shape_change(path: Path, old: Sizes, new: Sizes, dims: tuple[int, ...]) -> Cause:
    use = Use.ZERO_OR_ONE if any({old[dim], new[dim]} & {0, 1} for dim in dims) else Use.OTHER
    values = (old[dims[0]], new[dims[0]]) if len(dims) == 1 else (old, new)
    return Cause.of(CauseKind.SHAPE, path, *values, dims=dims, use=use)


def _layout_changes(path: Path, old: TensorFacts, new: TensorFacts) -> list[Cause]:
    if len(old.sizes) != len(new.sizes):
        return [Cause.of(CauseKind.RANK, path, old.sizes, new.sizes)]
    dims = _differing(old.sizes, new.sizes)
    causes = [shape_change(path, old.sizes, new.sizes, dims)] if dims else []
    if _differing(old.strides, new.strides) and not (dims and _same_layout(old, new)):
        part = _layout_part(old, new)
        causes.append(Cause.of(CauseKind.STRIDE, path, old.strides, new.strides, part=part))
    return causes


def _layout_part(old: TensorFacts, new: TensorFacts) -> Part:
    order = list(range(len(old.sizes)))
    if _is_packed(old, order) and _is_packed(new, order):
        return Part.UNIT_STRIDES
    for tensor in (old, new) if len(order) in (4, 5) else ():
        if _is_packed(tensor, [0, *order[2:], 1]) and not _is_packed(tensor, order):
            return Part.CHANNELS_LAST if len(order) == 4 else Part.CHANNELS_LAST_3D
    return Part.OTHER


def _is_packed(tensor: TensorFacts, order: list[int]) -> bool:
    """Whether the elements lie without gaps, with the dimensions nested in this order."""
    expected: int | None = 1
    for index in reversed(order):
        size, stride = tensor.sizes[index], tensor.strides[index : index + 1]
        if size != 1 and stride != (expected,):
            return False
        expected = None if expected is None or size is None else expected * size
    return True


def _same_layout(before: TensorFacts, after: TensorFacts) -> bool:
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


def _key_changes(path: Path, before: frozenset[str], after: frozenset[str]) -> list[Cause]:
    """The keys for the device and for autocast are left out, since they have other causes."""
    causes = []
    if (was := _autograd_level(before)) != (now := _autograd_level(after)):
        told = Described("a normal tensor"), Described("an inference tensor")
        causes.append(
            Cause.of(CauseKind.INFERENCE_MODE, path, *(told if now < was else told[::-1]))
        )
    old, new = (
        " and ".join(text for key, text in _KEY_MEANINGS.items() if _has(keys, key))
        for keys in (before, after)
    )
    if old != new:
        told = Described(old or "a plain tensor"), Described(new or "a plain tensor")
        causes.append(Cause.of(CauseKind.TYPE, path, *told, aspect=""))
    return causes


def peculiarities(keys: frozenset[str]) -> list[str]:
    """What dispatch keys say of a tensor, apart from its device and autocast."""
    found = [text for key, text in _KEY_MEANINGS.items() if _has(keys, key)]
    return found + [["made in inference mode"], ["in inference mode"], []][_autograd_level(keys)]


def _has(keys: frozenset[str], prefix: str) -> bool:
    return any(key.startswith(prefix) and key != "PythonDispatcher" for key in keys)


def _autograd_level(keys: frozenset[str]) -> int:
    """Inference mode and an inference tensor each take one key away."""
    return _has(keys, "Autograd") + ("ADInplaceOrView" in keys)
