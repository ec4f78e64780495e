"""Steps in before each collective, and holds back the end of a job's process groups."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch

from inspector.compat.torch import private
from inspector.observe.upstream import Private

#: Is given a collective in words, and what starts it. It gives the result of that.
Gate = Callable[[str, Callable[[], Any]], Any]
_OF_ONE_SIZE = ("allreduce", "broadcast", "allgather_base", "reduce_scatter_base")
_default_store = Private("torch.distributed.distributed_c10d", "_get_default_store")
_keys_after = Private("torch._C", "_dispatch_keyset_full_after")
_operator_names = Private("torch._C", "_dispatch_get_all_op_names")
_scoped_library = Private("torch.library", "_scoped_library")


def store() -> Any:
    """The job's key-value store, through which ranks can talk without a collective."""
    return _default_store()


def are_wrapped(modules: Iterable[Any]) -> bool:
    """Whether one of the modules is under DDP or FSDP."""
    kinds: list[type] = [torch.nn.parallel.DistributedDataParallel]
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        kinds += [fsdp.FSDPModule, fsdp.FullyShardedDataParallel]
    if composable := sys.modules.get("torch.distributed._composable.replicate"):
        kinds.append(composable.DDP)
    return any(isinstance(each, tuple(kinds)) for each in modules)


def rebuild_buckets(modules: Iterable[Any]) -> None:
    """Does now what DDP's next forward pass would, since that cannot be undone. A collective."""
    for each in modules:
        is_ddp = isinstance(each, torch.nn.parallel.DistributedDataParallel)
        if is_ddp and hasattr(each, "reducer") and each.reducer._rebuild_buckets():
            each._has_rebuilt_buckets = True


def is_inside_fsdp(modules: Iterable[Any]) -> bool:
    """Whether FSDP2's forward pass is under way in a model that one of the modules is part of."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (each for each in modules if fsdp and isinstance(each, fsdp.FSDPModule))
    return any(each._get_fsdp_state()._state_ctx.iter_forward_root is not None for each in sharded)


@contextmanager
def gated(gate: Gate) -> Iterator[None]:
    """Every collective ends in an operator of `c10d`, whether Python, DDP or a graph starts it.

    A dispatch mode would keep dynamo from compiling, so this is a kernel in front of the device's.
    """
    keys = torch.DispatchKey
    below = _keys_after(keys.BackendSelect)

    def kernel(op: Any, at: int, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        start = partial(op.redispatch, keyset & below, *args, **kwargs)
        if keyset.has(keys.Meta):
            return start()
        size = torch.distributed.ProcessGroup.unbox(args[at]).size()
        return gate(_described(op, args, size), start) if size > 1 else start()

    private.skip_with_callees(kernel)
    with _scoped_library("c10d", "IMPL") as library:
        for name in _operator_names():
            if name.startswith("c10d::") and "." not in name:
                op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                names = [each.name for each in private.schema_of(op).arguments]
                if "process_group" in names:
                    own = partial(kernel, op, names.index("process_group"))
                    library.impl(op, own, "BackendSelect", with_keyset=True)
        yield


def _described(op: Any, args: Any, ranks: int) -> str:
    """The same on all ranks whose collectives fit together."""
    name = op.__name__.partition(".")[0].strip("_")
    if name.startswith(("send", "recv")):
        return "a send or a receive"
    # Gloo aborts the process where these differ in size. Another group may have other sizes.
    if name in _OF_ONE_SIZE and ranks == torch.distributed.get_world_size():
        size = sum(each.nbytes for each in private.pytree.tree_leaves(args[0]))
        return f"`{name}` of {size:,} bytes"
    return f"`{name}`"


@contextmanager
def groups_kept() -> Iterator[None]:
    """`destroy_process_group` takes effect when the block ends, or before a new job begins."""
    module = torch.distributed
    if not module.is_available():
        yield
        return
    destroy, begin = module.destroy_process_group, module.init_process_group
    pending: dict[Any, None] = {}

    def catch_up() -> None:
        for group in pending:
            if module.is_initialized():
                destroy(group)
        pending.clear()

    @wraps(destroy)
    def destroy_later(group: Any = None) -> None:
        pending[group] = None

    @wraps(begin)
    def begin_anew(*args: Any, **kwargs: Any) -> None:
        catch_up()
        begin(*args, **kwargs)

    with ExitStack() as stack:
        stack.callback(catch_up)
        stack.enter_context(patch.object(module, "destroy_process_group", destroy_later))
        stack.enter_context(patch.object(module, "init_process_group", begin_anew))
        yield
