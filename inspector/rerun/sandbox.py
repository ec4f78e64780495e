"""Runs one call again and again from the same start, and leaves everything as it found it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from inspector.compat.torch import private
from inspector.compat.torch.private import TorchDispatchMode, pytree, schema_of
from inspector.ops import writes
from inspector.ops.writes import tensors_in
from inspector.rerun import random_state
from inspector.tracing.arguments import Arguments, ModuleState, Signature, modules_of
from inspector.tracing.keys import module_tensors


@dataclass
class Undeclared:
    """An operator did something to an argument that its schema does not allow."""

    op: Any
    argument: str
    #: `writes`, or `returns an alias of`.
    deed: str


@dataclass
class Run:
    #: Each result, and each tensor's state after the call, by its description.
    values: dict[str, Any] = field(default_factory=dict)
    #: The descriptions of the results, among `values`.
    results: list[str] = field(default_factory=list)
    #: The gradient of each input and parameter, by its description, or what backward raised.
    gradients: dict[str, Any] = field(default_factory=dict)
    backward_error: Exception | None = None
    undeclared: list[Undeclared] = field(default_factory=list)
    #: The `fingerprint` of each tensor that an eager operation took or gave, if asked for.
    seen: set[object] = field(default_factory=set)
    #: Whether the call drew from one of torch's generators.
    is_random: bool = False


def fingerprint(tensor: torch.Tensor) -> object:
    """Equal for tensors that hold the same bits. None where they cannot be read."""
    with suppress(RuntimeError, TypeError), private.no_torch_function():
        dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        dense.view(tensor.shape).copy_(tensor.detach())
        return tensor.dtype, tuple(tensor.shape), hash(dense.view(torch.uint8).numpy().tobytes())
    return None


class Sandbox:
    """The first run must be `eager`: it finds what gets written outside the arguments."""

    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._signature = Signature(fn)
        self._arguments = Arguments(self._signature, args, kwargs)
        self._modules = ModuleState()
        modules = modules_of(fn, self._arguments)
        for name, module in modules.items():
            self._modules.watch(name, module)
        self._names: dict[int, str] = {}
        #: Tensors that outlive the call and are written in it, with their values before it.
        self._outside: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        #: Leaves of autograd outside the arguments, with their `.grad` before the call.
        self._leaves: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._generators: dict[int, tuple[torch.Generator, torch.Tensor]] = {}
        self._optimizers: dict[Any, dict[Any, dict[str, Any]]] = {}
        self._explored = False
        #: The types of the arguments that could not be copied, and were passed as they are.
        self.uncopied: list[str] = []
        self._learn(modules)

    def eager(self, fn: Callable[..., Any], *, fingerprints: bool = False) -> Run:
        run = Run()

        @contextmanager
        def watching(own: set[int | None]) -> Iterator[None]:
            meet = torch.nn.modules.module.register_module_forward_pre_hook(self._meet)
            step = register_optimizer_step_pre_hook(self._meet_optimizer)
            watcher = _Watcher(self, own, run, fingerprints)
            with meet, step, torch.compiler.set_stance("force_eager"), watcher:
                yield

        self._run(fn, run, watching)
        self._explored = True
        return run

    def compiled(self, fn: Callable[..., Any], *, gradients: bool = True) -> Run:
        return self._run(fn, Run(), nullcontext, gradients)

    @contextmanager
    def trial(self) -> Iterator[tuple[Any, Any, list[torch.Tensor]]]:
        """Copies of the arguments, and the tensors that have gradients. All is undone after."""
        copier = _Copier()
        args, kwargs = self._arguments.rebuild(copier)
        leaves = [each for each in copier.made if each.requires_grad]
        with self._undone():
            yield args, kwargs, leaves + [leaf for leaf, _ in self._leaves.values()]

    def _meet(self, module: torch.nn.Module, _: Any) -> None:
        if self._modules.path(module) is None:
            name = type(module).__name__.lower()
            self._modules.watch(name, module)
            self._learn({name: module})

    def _learn(self, modules: Mapping[str, torch.nn.Module]) -> None:
        for path, tensor in module_tensors(modules).items():
            self._names.setdefault(id(tensor), path)
            if _is_tracked_leaf(tensor):
                self._leaves.setdefault(id(tensor), (tensor, tensor.grad))

    def _meet_optimizer(self, optimizer: Any, *_: Any) -> None:
        """An optimizer makes its state on its first step."""
        state = {parameter: dict(held) for parameter, held in optimizer.state.items()}
        self._optimizers.setdefault(optimizer, state)

    def _run(
        self, fn: Callable[..., Any], run: Run, watching: Callable[..., Any], gradients: bool = True
    ) -> Run:
        copier = _Copier()
        args, kwargs = self._arguments.rebuild(copier)
        given = Arguments(self._signature, args, kwargs).leaves
        self.uncopied = copier.refused
        with self._undone():
            with watching({writes.storage_of(each) for each in copier.made}):
                result = fn(*args, **kwargs)
            results = Arguments(Signature(None), (), {"result": result})
            after = Arguments(self._signature, args, kwargs).leaves
            for name, value in results.leaves.items():
                run.values[f"`{name}`"] = value
            run.results = list(run.values)
            for name, value in after.items():
                if isinstance(value, torch.Tensor):
                    run.values[f"`{name}` after the call"] = value
            for index, (tensor, _) in enumerate(self._outside.values()):
                name = self._names.get(id(tensor), f"written tensor {index + 1}")
                run.values[f"`{name}` after the call"] = tensor
            for name, tensor in self._modules.rebound().items():
                run.values[f"`{name}` after the call"] = tensor
            run.values = {name: _frozen(value) for name, value in run.values.items()}
            if gradients:
                self._differentiate(run, tensors_in([*results.leaves.values()]), given)
        return run

    def _differentiate(self, run: Run, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        results = [each for each in results if each.requires_grad]
        inputs = {n: t for n, t in given.items() if isinstance(t, torch.Tensor) and t.requires_grad}
        for index, (leaf, _) in enumerate(self._leaves.values()):
            inputs[self._names.get(id(leaf), f"parameter {index + 1}")] = leaf
        if not results or not inputs:
            return
        # Unequal weights, since a plain sum has no gradient after a softmax or a normalization.
        weights = [
            torch.linspace(0.5, 1.5, each.numel(), device=each.device).view(each.shape).to(each)
            for each in results
        ]
        try:
            gradients = torch.autograd.grad(
                results, list(inputs.values()), weights, materialize_grads=True
            )
        except Exception as error:
            run.backward_error = error
        else:
            named = zip(inputs, gradients, strict=True)
            run.gradients = {f"the gradient of `{name}`": each for name, each in named}

    def note_operands(self, operands: Any, own: set[int | None]) -> None:
        for each in pytree.tree_leaves(operands):
            if isinstance(each, torch.Generator):
                self._generators.setdefault(private.address_of(each), (each, each.get_state()))
            elif _is_tracked_leaf(each) and writes.storage_of(each) not in own:
                self._leaves.setdefault(id(each), (each, each.grad))

    def note_write(self, tensor: torch.Tensor, before: Callable[[], torch.Tensor]) -> None:
        if id(tensor) not in self._outside and not self._explored:
            self._outside[id(tensor)] = tensor, before()

    @contextmanager
    def _undone(self) -> Iterator[None]:
        try:
            with random_state.restored():
                yield
        finally:
            self._modules.restore()
            for optimizer, before in self._optimizers.items():
                optimizer.state.clear()
                optimizer.state.update({key: dict(held) for key, held in before.items()})
            for generator, state in self._generators.values():
                generator.set_state(state)
            for leaf, gradient in self._leaves.values():
                leaf.grad = gradient
            # Latest first, since a later snapshot may hold an earlier write to the same memory.
            for tensor, value in reversed(self._outside.values()):
                with torch.inference_mode(tensor.is_inference()):
                    if tensor.shape == value.shape:
                        tensor.data.copy_(value)
                    else:
                        tensor.data = value.clone()


def _is_tracked_leaf(value: Any) -> bool:
    # A view taken under `no_grad` claims to be one too.
    is_whole = isinstance(value, torch.Tensor) and not private.is_view(value)
    return bool(is_whole and value.requires_grad and value.is_leaf)


def _frozen(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class _Copier:
    """Copies arguments so that strides, shared memory and `requires_grad` stay as they are."""

    def __init__(self) -> None:
        self.made: list[torch.Tensor] = []
        self.refused: list[str] = []
        self._memo: dict[int, Any] = {}
        self._storages: dict[int | None, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._memo:
                self._memo[id(value)] = self._tensor(value)
                self.made.append(self._memo[id(value)])
            return self._memo[id(value)]
        if callable(value) or type(value) is object or isinstance(value, torch.optim.Optimizer):
            return value
        for held in pytree.tree_leaves(getattr(value, "__dict__", None)):
            if isinstance(held, torch.Tensor):
                self(held)
        try:
            return copy.deepcopy(value, self._memo)
        except Exception:
            self.refused.append(type(value).__name__)
            return value

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
        storage = writes.storage_of(tensor)
        if plain and storage and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested):
            if storage not in self._storages:
                self._storages[storage] = tensor.untyped_storage().clone()
            made = tensor.new_empty(0).set_(
                self._storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride()
            )
        else:
            made = tensor.detach().clone()
        if isinstance(tensor, torch.nn.Parameter):
            made = torch.nn.Parameter(made, tensor.requires_grad)
        elif tensor.requires_grad:
            made.requires_grad_()
            with torch.enable_grad():
                made = made if tensor.is_leaf else made.clone()
        for name, value in vars(tensor).items():  # Such as the marks of `mark_dynamic`.
            vars(made).setdefault(name, value)
        return made


class _Watcher(TorchDispatchMode):  # type: ignore[misc]
    """Sees each operation of the eager run before it writes."""

    supports_higher_order_operators = True

    def __init__(self, sandbox: Sandbox, own: set[int | None], run: Run, fingerprints: bool):
        super().__init__()
        self.sandbox, self.own, self.run, self.fingerprints = sandbox, own, run, fingerprints

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema_of(op) is None:
            return op(*args, **kwargs)
        arguments = writes.bind(op, args, kwargs)
        operands = tensors_in(arguments)
        written = writes.written_names(op, arguments)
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
            if op.namespace not in ("aten", "prims", "prim") and name not in written
            for tensor in tensors_in(value)
        ]
        if torch.Tag.nondeterministic_seeded in op.tags and arguments.get("dropout_p") != 0:
            self.run.is_random = True
        self._see(operands)
        result = op(*args, **kwargs)
        self._see([*operands, *tensors_in(result)])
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
