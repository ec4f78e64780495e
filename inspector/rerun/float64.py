"""Runs eager code, and works out each of its values in float64 beside it.

The program itself keeps its own values, so it takes the same branches and draws the same numbers.
"""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from inspector.compat.torch.distributed import is_wrapper_subclass
from inspector.compat.torch.private import TorchDispatchMode, pytree, schema_of
from inspector.ops import writes
from inspector.rerun.operations import draws
from inspector.rerun.runs import is_out_of_memory

# A cast to float8 is meant to round, so it is left to do that.
_WIDE = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDE |= dict.fromkeys((torch.complex32, torch.complex64), torch.complex128)
#: On CUDA, a fused optimizer's kernel reads these as float32 whatever their type is.
_READ_AS_FLOAT32 = ("state_steps", "lr", "grad_scale", "found_inf")


class Float64(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        #: The operations that have no float64 form. Their results stand as eager gave them.
        self.narrow: dict[str, None] = {}
        #: By storage, so that views see each other's writes: its wide values, and the narrow
        #: ones that they stand for.
        self._twins = WeakIdKeyDictionary()

    def of(self, value: Any) -> Any:
        """The float64 counterpart of a tensor or a dtype. Anything else stays as it is."""
        if isinstance(value, torch.dtype):
            return _WIDE.get(value, value)
        if not is_plain(value):
            return value
        value = value.detach()
        if not self._has_twin(value):
            return value.to(self.of(value.dtype))
        wide, seen = self._views(value)
        # NumPy, a Triton kernel or a custom operator may have written where no mode sees it.
        if (is_stale := (seen != value) & ~(seen.isnan() & value.isnan())).any():
            self._store(value, torch.where(is_stale, value.to(wide.dtype), wide))
        return wide

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema_of(op) is None:
            self.narrow[op.name()] = None
            return op(*args, **kwargs)
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented  # The subclass then runs its operations on plain tensors.
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        arguments = writes.bind(op, args, kwargs)
        operands = writes.tensors_in(arguments)
        names = list(arguments) if op.namespace == "c10d" else writes.written_names(op, arguments)
        written = list(filter(is_plain, writes.tensors_in([arguments.get(n) for n in names])))
        for each in written:
            self._add_twin(each)
        wide = None if draws(op, arguments) else self._widely(op, arguments, operands)
        result = op(*args, **kwargs)
        given = set(map(writes.storage_of, operands))
        for each in written:
            is_computed = wide is not None and self._has_twin(each)
            self._store(each, self._views(each)[0].clone() if is_computed else each)
        for narrow, twin in zip(writes.tensors_in(result), wide or (), strict=False):
            if writes.storage_of(narrow) not in given and is_plain(narrow):
                self._store(narrow, twin)
        return result

    def _widely(self, op: Any, arguments: dict[str, Any], operands: list[Any]) -> list[Any] | None:
        # Another library's operator may do more than compute, and must not run twice.
        if op.namespace in ("aten", "prims") and all(map(is_plain, operands)):
            try:
                kept = _READ_AS_FLOAT32 if op.name().startswith("aten::_fused_") else ()
                wide = {
                    name: value if name in kept else pytree.tree_map(self.of, value)
                    for name, value in arguments.items()
                }
                return writes.tensors_in(op(**wide))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
        if "c10d" not in op.namespace and any(each.dtype in _WIDE for each in operands):
            self.narrow[str(op.overloadpacket)] = None
        return None

    def _has_twin(self, tensor: Any) -> bool:
        storage = tensor.untyped_storage()
        _, seen = self._twins.get(storage, (None, None))
        return seen is not None and (seen.dtype, seen.nbytes) == (tensor.dtype, storage.nbytes())

    def _add_twin(self, tensor: Any) -> None:
        if not self._has_twin(tensor):
            whole = tensor.new_empty(0).set_(storage := tensor.untyped_storage())
            self._twins[storage] = whole.to(self.of(tensor.dtype), copy=True), whole.clone()

    def _views(self, tensor: Any) -> list[Any]:
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return [each.as_strided(*layout) for each in self._twins[tensor.untyped_storage()]]

    def _store(self, tensor: Any, values: Any) -> None:
        self._add_twin(tensor)
        if values.shape == tensor.shape:  # A size may depend on the data.
            once = tuple(slice(None) if step else slice(1) for step in tensor.stride())
            for kept, new in zip(self._views(tensor), (values, tensor), strict=True):
                kept[once].copy_(new.detach()[once])


def is_plain(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return False
    is_lazy = value.is_conj() or value.is_neg()
    return not (value.is_meta or value.is_nested or value.is_quantized or is_lazy)
