"""Watches the operations of an eager run, to learn what a rerun has to undo."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol
from unittest.mock import patch

import torch

from inspector import devices
from inspector.compat.torch import distributed, private
from inspector.compat.torch.private import TorchDispatchMode, schema_of
from inspector.ops import writes
from inspector.ops.writes import tensors_in
from inspector.rerun.effects import Refused
from inspector.rerun.runs import Run, Undeclared, fingerprint
from inspector.rerun.tolerance import precision_of

#: A plain Triton launch or NumPy writes past the dispatcher, but first calls one of these.
_GIVE_ADDRESS = ("data_ptr", "numpy", "__dlpack__")


class Undoer(Protocol):
    def note_operands(self, operands: Any, own: set[int | None]) -> None: ...

    def note_write(self, tensor: torch.Tensor, before: Callable[[], torch.Tensor]) -> None: ...

    def note_address(self, tensor: torch.Tensor) -> None: ...


def draws(op: Any, arguments: Mapping[str, Any]) -> bool:
    """Attention is tagged as random, but is so only with dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    rates = [each for each in schema_of(op).arguments if each.name == "dropout_p"]
    return all(arguments.get(each.name, each.default_value) != 0 for each in rates)


def _refuse_replay(graph: object) -> None:
    raise Refused(
        f"it replays a `{type(graph).__name__}`, whose writes cannot be undone. "
        "Pass the function that was captured instead"
    )


class Watcher(TorchDispatchMode):  # type: ignore[misc]
    """Sees each operation of the eager run before it writes."""

    supports_higher_order_operators = True

    def __init__(self, sandbox: Undoer, own: set[int | None], run: Run, fingerprints: bool):
        super().__init__()
        self.sandbox, self.own, self.run, self.fingerprints = sandbox, own, run, fingerprints

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in _GIVE_ADDRESS:
                stack.enter_context(self._in_front_of(torch.Tensor, name, self._addressed))
            for graph in devices.graph_classes():
                stack.enter_context(self._in_front_of(graph, "replay", _refuse_replay))
            with self:
                yield

    def _in_front_of(
        self, holder: type, name: str, first: Callable[[Any], None]
    ) -> AbstractContextManager[object]:
        real = getattr(holder, name)

        def stand_in(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if private.is_in_force(self):
                with private.no_dispatch_modes():
                    first(owner)
            return real(owner, *args, **kwargs)

        private.skip_with_callees(stand_in)
        return patch.object(holder, name, stand_in)

    def _addressed(self, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
        # FSDP frees the memory of tensors that keep their shapes.
        if (
            is_plain
            and (storage := writes.storage_of(tensor))
            and storage not in self.own
            and tensor.untyped_storage().nbytes()
        ):
            if 0 in tensor.stride():  # An expanded tensor cannot be copied into.
                tensor = tensor.detach().as_strided([writes.span_of(tensor)], [1])
            self.sandbox.note_address(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema_of(op) is None:
            return op(*args, **kwargs)
        arguments = writes.bind(op, args, kwargs)
        operands = tensors_in(arguments)
        if any(map(distributed.is_wrapper_subclass, types)):
            self.sandbox.note_operands(arguments, self.own)
            return NotImplemented  # The subclass then runs its operations on plain tensors.
        if any(isinstance(each, private.fake_tensor.get()) for each in operands):
            return op(*args, **kwargs)  # A DTensor is working out the shape of a result.
        is_collective = "c10d" in op.namespace
        written = writes.written_names(op, arguments)
        # The schemas of torch's collectives do not say what they write.
        written = list(arguments) if op.namespace == "c10d" else written
        # A tensor made from Python data enters through `lift_fresh`, and is the call's own.
        if op is torch.ops.aten.lift_fresh.default:
            self.own.update(map(writes.storage_of, operands))
        self.sandbox.note_operands(arguments, self.own)
        targets = tensors_in([arguments.get(name) for name in written])
        for tensor in targets:
            self._wrote(tensor, tensor.detach().clone)
        read_only = [
            (name, tensor, tensor.detach().clone())
            for name, value in arguments.items()
            if op.namespace not in ("aten", "prims", "prim", "fsdp") and not is_collective
            if name not in written
            for tensor in tensors_in(value)
        ]
        self.run.is_random |= draws(op, arguments)
        self._see(operands)
        result = op(*args, **kwargs)
        self._see([*operands, *tensors_in(result)])
        self.run.precisions.update(precision_of(each.dtype) for each in tensors_in(result))
        self.run.operations.add(op.overloadpacket.__name__)
        self.run.uses_tf32 |= devices.uses_tf32(op.overloadpacket.__name__, operands)
        made = {writes.storage_of(each) for each in tensors_in(result)} - {None}
        self.own |= made - {writes.storage_of(each) for each in operands}
        declared = set(map(writes.storage_of, targets))
        may_alias = any(each.alias_info is not None for each in schema_of(op).returns)
        for name, tensor, before in read_only:
            storage = writes.storage_of(tensor)
            if fingerprint(tensor) != fingerprint(before) and storage not in declared:
                self.run.undeclared.append(Undeclared(op, name, "writes"))
                self._wrote(tensor, before.detach)
            elif storage in made and not may_alias:
                self.run.undeclared.append(Undeclared(op, name, "returns an alias of"))
        return result

    def _wrote(self, tensor: torch.Tensor, before: Callable[[], torch.Tensor]) -> None:
        if writes.storage_of(tensor) not in self.own:
            self.sandbox.note_write(tensor, before)

    def _see(self, tensors: list[torch.Tensor]) -> None:
        if self.fingerprints:
            self.run.seen.update(map(fingerprint, tensors))
