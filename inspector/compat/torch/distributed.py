"""What running a call again must know of FSDP, DTensors and process groups."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.observe import sources

_FSDP = "torch.distributed.fsdp"
# What a first forward pass decides, and what one that raises leaves half done.
_OF_STATE = ("_is_root", "_training_state")
_OF_GROUP = ("_training_state", "post_forward_mesh_info", "_module_fqn")
_OF_CONTEXT = ("iter_forward_root", "post_backward_final_callback_queued")


def is_wrapper_subclass(kind: type) -> bool:
    """Such a tensor, as a DTensor, keeps its values in plain tensors inside it."""
    return hasattr(kind, "__tensor_flatten__")


def inner_tensors(tensor: Any) -> list[Any]:
    """The plain tensors that hold a tensor's values on this rank."""
    if not is_wrapper_subclass(type(tensor)):
        return [tensor]
    held = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [leaf for each in held if isinstance(each, torch.Tensor) for leaf in inner_tensors(each)]


def local_part(value: Any) -> Any:
    """A DTensor's shard, with any pending sum done. Gradients flow through it."""
    if type(value).__name__ == "AsyncCollectiveTensor":
        return value + 0
    if type(value).__name__ != "DTensor":
        return value
    is_partial = any(each.is_partial() for each in value.placements)
    return local_part(value.full_tensor() if is_partial else value.to_local())


class Communication(private.TorchDispatchMode):  # type: ignore[misc]
    """Adds to `groups` each process group of several ranks that an operation communicates in."""

    supports_higher_order_operators = True

    def __init__(self, groups: dict[Any, None]) -> None:
        super().__init__()
        self._groups = groups

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = private.schema_of(op)
        if schema is not None and any(map(is_wrapper_subclass, types)):
            return NotImplemented  # The subclass then runs its operations on plain tensors.
        if schema is not None and "c10d" in op.namespace:
            named = dict(zip((each.name for each in schema.arguments), args, strict=False))
            group = named.get("process_group", named.get("group_name"))
            if isinstance(group, str):
                group = torch.distributed.distributed_c10d._resolve_process_group(group)
            elif isinstance(group, torch.ScriptObject):
                group = torch.distributed.ProcessGroup.unbox(group)
            if group is not None and group.size() > 1:
                self._groups[group] = None
        return op(*args, **kwargs or {})


def is_in_fsdp() -> bool:
    """Whether FSDP itself is running, and not a layer that it wraps."""
    names = (each.f_globals.get("__name__") or "" for each in sources.frames(sys._getframe()))
    return any(name.startswith(_FSDP) for name in names)


def has_gathered_weights(modules: Iterable[Any]) -> bool:
    """Whether some hold a weight that FSDP2 has gathered, though none of them would gather it."""
    fsdp, modules = sys.modules.get(_FSDP), list(modules)
    if fsdp is None:
        return False
    roots = [each for each in modules if isinstance(each, fsdp.FSDPModule)]
    is_inside = any(each._get_fsdp_state()._training_state.name == "FORWARD" for each in roots)
    owned = {module for root in roots for module in root.modules()}
    managed = (each for each in modules if vars(each).get("_is_fsdp_managed_module"))
    weights = (w for each in managed if each not in owned for w in each.parameters(recurse=False))
    return is_inside or any(type(each) is torch.nn.Parameter for each in weights)


class Sharding:
    """The modules under FSDP2 among some. It swaps their parameters, and must swap them back."""

    def __init__(self, modules: Iterable[Any]) -> None:
        fsdp, modules = sys.modules.get(_FSDP), list(modules)
        self._modules = [each for each in modules if fsdp and isinstance(each, fsdp.FSDPModule)]
        self._states = list(dict.fromkeys(each._get_fsdp_state() for each in self._modules))
        self._groups = [group for state in self._states for group in _groups_in(state)]
        self.parameters = [each.sharded_param for g in self._groups for each in g.fsdp_params]
        #: Why no call can be undone, as a clause.
        self.obstacle = ""
        if fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in modules):
            self.obstacle = "it uses FullyShardedDataParallel, whose state cannot be restored"
        elif any(map(_is_accumulating, self._groups)):
            self.obstacle = (
                "FSDP is accumulating gradients unsynchronized, and would add those of the extra "
                "runs"
            )
        # FSDP adds these in its first forward pass, which is undone.
        for group in self._groups:
            group._register_state_dict_hooks()

    def reshard(self) -> None:
        """Frees the whole parameters that a forward pass without a backward pass has left."""
        for module in self._modules:
            module.reshard()

    def has_gathered(self, tensor: Any) -> bool:
        """Whether a tensor is the whole of a sharded parameter, which exists only for a while."""
        held = (each for group in self._groups for each in group.fsdp_params)
        return any(vars(each).get("_unsharded_param") is tensor for each in held)

    @contextmanager
    def restored(self, put_back: Callable[[], None]) -> Iterator[None]:
        """`put_back` undoes the rest of the block, and is called while all is sharded."""
        contexts = [state._state_ctx for state in self._states]
        kinds = (self._states, _OF_STATE), (self._groups, _OF_GROUP), (contexts, _OF_CONTEXT)
        held = [(e, n, getattr(e, n)) for things, names in kinds for e in things for n in names]
        members = [(context, list(context.all_states)) for context in contexts]
        unsharded = [group for group in self._groups if group.is_unsharded]
        gradients = [(each, each.grad) for each in self.parameters]
        # FSDP adds into a gradient that is there, unseen by whoever watches for writes.
        for parameter, gradient in gradients:
            parameter.grad = None if gradient is None else gradient.clone()
        try:
            yield
        finally:
            for thing, name, value in held:
                setattr(thing, name, value)
            for context, states in members:
                context.all_states[:] = states
            for parameter, gradient in gradients:
                parameter.grad = gradient
            for group in self._groups:
                group.wait_for_unshard()
                group._to_sharded()
            put_back()
            for group in unsharded:
                group.unshard()
                group.wait_for_unshard()


def _groups_in(state: Any) -> list[Any]:
    # Torch 2.11 has at most one.
    groups = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
    return [each for each in groups if each is not None]


def _is_accumulating(group: Any) -> bool:
    held = (
        (each.unsharded_accumulated_grad, getattr(vars(each).get("_unsharded_param"), "grad", None))
        for each in group.fsdp_params
    )
    is_synchronized = group.reduce_grads and group.all_reduce_grads
    return not is_synchronized or any(each is not None for pair in held for each in pair)
