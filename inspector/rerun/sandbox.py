"""Runs one call again and again from the same start, and leaves everything as it found it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from inspector.compat.torch import collectives, cudagraphs, distributed, private
from inspector.compat.torch.private import pytree
from inspector.errors import InspectorError
from inspector.observe import hub
from inspector.observe.limits import MIB
from inspector.observe.values import error_text
from inspector.ops import writes
from inspector.ops.writes import tensors_in
from inspector.rerun import effects, lockstep, random_state, reachable, side_effects
from inspector.rerun.copies import Copier, copy_of, static_among
from inspector.rerun.float64 import Float64
from inspector.rerun.jitter import Jitter
from inspector.rerun.operations import Watcher
from inspector.rerun.runs import Run, fingerprint, is_out_of_memory, released
from inspector.rerun.snapshot import Snapshot
from inspector.tracing.arguments import Arguments, ModuleState, Signature, modules_of
from inspector.tracing.keys import module_tensors

#: A larger array may be a whole data set, and is copied only if the call writes into it.
_LARGE_ARRAY_BYTES = 64 * MIB
AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class Sandbox:
    """The first run must be `eager`: it finds what gets written outside the arguments."""

    def __init__(
        self,
        fn: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        tensors_only: bool = False,
        side_effects: bool = False,
        calls: int = 1,
    ) -> None:
        """With `tensors_only`, other arguments are not copied, but put back after each run.

        With `side_effects`, a run's values include all Python state that it changes.
        A run makes so many `calls` in a row.
        """
        self._calls = calls
        self._fn, self._with_side_effects = fn, side_effects
        self._printed: list[str] = []
        self._signature, self._tensors_only = Signature(fn), tensors_only
        self._arguments = Arguments(self._signature, args, kwargs)
        modules = modules_of(fn, self._arguments)
        roots = {"self": fn, **self._arguments.leaves}
        reached = Snapshot(roots, most_bytes=0).modules
        self._sharding = distributed.Sharding(reached)
        if self._sharding.obstacle:
            raise effects.Refused(self._sharding.obstacle)
        if torch.is_grad_enabled():
            collectives.rebuild_buckets(reached)
        parameters = [each for module in reached for each in module.parameters(recurse=False)]
        self._python = Snapshot(roots | {"hooks": private.hooks_on(parameters)}, _LARGE_ARRAY_BYTES)
        given = self._arguments.leaves
        inside = (value for _, value in reachable.walk(given)) if not tensors_only else ()
        #: These are passed as they are, and writes to them are undone as those to a buffer are.
        self._static = static_among([*given.values(), *filter(torch.is_tensor, inside)])
        self._hooks = [(each, private.tensor_hooks(each)) for each in parameters + self._static]
        self._modules = ModuleState()
        for name, module in modules.items():
            self._modules.watch(name, module)
        static = set(map(id, self._static))
        self._names = {id(each): name for name, each in given.items() if id(each) in static}
        #: Tensors that outlive the call and are written in it, with their values before it.
        self._outside: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        #: Those of them whose address was taken, and that no operation was seen to write.
        self._suspects: set[int] = set()
        #: Autograd counts their writes, and a backward pass that is still to come checks the count.
        self._versions: list[tuple[torch.Tensor, int]] = []
        #: Leaves of autograd outside the arguments, with their `.grad` before the call.
        self._leaves = {id(each): (each, each.grad) for each in self._sharding.parameters}
        self._generators: dict[int, tuple[torch.Generator, torch.Tensor]] = {}
        self._optimizers: dict[Any, dict[Any, tuple[dict[str, Any], dict[str, Any]]]] = {}
        self._explored = False
        #: The types of the arguments that could not be copied, and were passed as they are.
        self.uncopied: list[str] = []
        #: The files that the call tried to write.
        self.files: set[str] = set()
        #: The process groups that it communicates in.
        self.groups: dict[Any, None] = {}
        self._learn(modules)

    @property
    def changes_python_state(self) -> bool:
        return self._python.was_changed

    @property
    def writes_weights(self) -> bool:
        written = {writes.storage_of(tensor) for tensor, _ in self._outside.values()}
        # A sharded weight is a `Parameter` only to `isinstance`.
        held = (t for t in self._python.of_type(torch.Tensor) if isinstance(t, torch.nn.Parameter))
        weights = [inner for each in held for inner in distributed.inner_tensors(each)]
        return not written.isdisjoint(map(writes.storage_of, weights))

    @property
    def weights(self) -> list[torch.Tensor]:
        """The leaves of autograd that the call reads, other than its arguments."""
        return [leaf for leaf, _ in self._leaves.values()]

    def eager(
        self, fn: Callable[..., Any], *, fingerprints: bool = False, gradients: bool = True
    ) -> Run:
        run = Run()

        @contextmanager
        def watching(own: set[int | None]) -> Iterator[None]:
            with (
                torch.nn.modules.module.register_module_forward_pre_hook(self._meet),
                register_optimizer_step_pre_hook(self._meet_optimizer),
                effects.iterators_kept(self._python.iterators),
                _read_only(self._python.large_arrays),
                torch.compiler.set_stance("force_eager"),
                Watcher(self, own, run, fingerprints).watching(),
            ):
                yield
            self._clear_suspects()

        try:
            with distributed.Communication(self.groups):
                self._run(fn, run, watching, gradients)
        except ValueError as error:
            if not self._python.large_arrays or "read-only" not in str(error):
                raise
            self._python.keep_large_arrays()
            return self.eager(fn, fingerprints=fingerprints, gradients=gradients)
        self._explored = True
        return run

    def compiled(self, fn: Callable[..., Any], *, gradients: bool = True) -> Run:
        return self._run(fn, Run(), nullcontext, gradients)

    def jittered(self, fn: Callable[..., Any], seed: int) -> Run:
        """An eager run whose sums are disturbed about as another order of rounding would."""
        with torch.compiler.set_stance("force_eager"), self._on_demand():
            return self._run(fn, Run(), lambda _: Jitter(seed), backward=Jitter(~seed))

    def in_float64(self, fn: Callable[..., Any], *, gradients: bool = True) -> Run:
        """An eager run that gives each value as float64 would."""
        mode = Float64()
        with torch.compiler.set_stance("force_eager"), self._on_demand():
            run = self._run(fn, Run(), lambda _: mode, gradients, mode, mode.of)
        run.narrow = list(mode.narrow)
        return run

    @contextmanager
    def trial(self, *, is_repeat: bool = False) -> Iterator[tuple[Any, Any, list[torch.Tensor]]]:
        """Copies of the arguments, and the tensors that have gradients. All is undone after.

        With `is_repeat`, the call is known to change nothing that earlier runs did not.
        """
        copier = Copier(tensors_only=self._tensors_only, kept=self._static)
        args, kwargs = self._arguments.rebuild(copier)
        leaves = [each for each in copier.made if each.requires_grad]
        with self._undone(is_repeat), lockstep.ungated() if is_repeat else nullcontext():
            yield args, kwargs, leaves + self.weights

    def gradients(self, results: list[Any], inputs: list[Any], weights: list[Any]) -> Sequence[Any]:
        """For use inside a run or a trial. An input that the results do not depend on has None."""
        if not self._sharding.parameters:
            return list(torch.autograd.grad(results, inputs, weights, allow_unused=True))
        # FSDP's parameters are not in autograd's graph. It hands them their `.grad` itself.
        for each in inputs:
            if each.is_leaf:
                each.grad = None
            elif each.requires_grad:
                each.retain_grad()
        torch.autograd.backward(results, weights)
        return [each.grad for each in inputs]

    def _on_demand(self) -> AbstractContextManager[None]:
        """For the runs that a comparison asks for only on a rank whose values differ."""
        return nullcontext() if self.groups else lockstep.alone()

    def _meet(self, module: torch.nn.Module, _: Any) -> None:
        if self._modules.path(module) is None:
            name = type(module).__name__.lower()
            self._modules.watch(name, module)
            self._learn({name: module})

    def _learn(self, modules: Mapping[str, torch.nn.Module]) -> None:
        for path, tensor in module_tensors(modules).items():
            self._names.setdefault(id(tensor), path)
            if _is_tracked_leaf(tensor) and not self._sharding.has_gathered(tensor):
                self._leaves.setdefault(id(tensor), (tensor, tensor.grad))

    def _meet_optimizer(self, optimizer: Any, *_: Any) -> None:
        """An optimizer makes its state on its first step."""
        state = {parameter: (held, dict(held)) for parameter, held in optimizer.state.items()}
        self._optimizers.setdefault(optimizer, state)

    def _run(
        self,
        fn: Callable[..., Any],
        run: Run,
        watching: Callable[..., Any],
        gradients: bool = True,
        backward: Any = None,
        read: Callable[[Any], Any] = lambda value: value,
    ) -> Run:
        copier = Copier(tensors_only=self._tensors_only, kept=self._static)
        args, kwargs = self._arguments.rebuild(copier)
        given = Arguments(self._signature, args, kwargs).leaves
        self.uncopied = copier.refused
        with self._undone():
            own = (inner for each in copier.made for inner in distributed.inner_tensors(each))
            roots = {"self": self._fn, **given}
            before = side_effects.state_of(roots)
            self._names |= {
                id(part): path
                for path, t in reversed(before.items())
                if self._with_side_effects and torch.is_tensor(t)
                for part in (t, *distributed.inner_tensors(t))
            }
            versions, began = _versions(copier.made), perf_counter()
            with watching(set(map(writes.storage_of, own))):
                returned = [fn(*args, **kwargs) for _ in range(self._calls)]
            run.seconds, run.printed = perf_counter() - began, "".join(self._printed)
            results = _results(returned)
            after = Arguments(self._signature, args, kwargs).leaves
            run.values, run.results = results | _tangents(results), list(results)
            for name, value in after.items():
                if isinstance(value, torch.Tensor):
                    run.values[f"`{name}` after the call"] = value
            for index, (tensor, _) in enumerate(self._outside.values()):
                name = self._names.get(id(tensor), f"written tensor {index + 1}")
                run.values[f"`{name}` after the call"] = tensor
            if self._with_side_effects:
                changes = side_effects.changes(before, side_effects.state_of(roots))
                run.before = {side_effects.after(path): value for path, value in before.items()}
                run.has_mutations = bool(changes or self._outside)
                run.sharing = side_effects.sharing(results | changes, before)
                run.values |= changes
            else:
                run.has_mutations = bool(self._outside) or versions != _versions(copier.made)
                # FSDP keeps moving its parameters between buffers of its own.
                run.sharing = side_effects.sharing(results, given if self.groups else before)
                for name, tensor in self._modules.rebound().items():
                    if not (self._sharding.parameters and isinstance(tensor, torch.nn.Parameter)):
                        run.values[f"`{name}` after the call"] = tensor
            run.values = {
                name: _frozen(read(value)) if name in results else _frozen_state(value, read)
                for name, value in run.values.items()
            }
            if gradients:
                began = perf_counter()
                # A caller's autocast is for the forward pass alone.
                with backward or nullcontext(), _without_autocast():
                    self._differentiate(run, tensors_in([*results.values()]), given)
                run.seconds += perf_counter() - began
                # A CUDA graph's next replay overwrites its gradients too.
                run.gradients = {name: _frozen(read(each)) for name, each in run.gradients.items()}
        return run

    def _differentiate(self, run: Run, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        results = [distributed.local_part(each) for each in results if each.requires_grad]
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
            inputs = {name: each for name, each in inputs.items() if each.requires_grad}
            with lockstep.together():
                gradients = self.gradients(results, list(inputs.values()), weights)
        except Exception as error:
            run.backward_error = released(error) if is_out_of_memory(error) else error
        else:
            for (name, leaf), each in zip(inputs.items(), gradients, strict=True):
                gradient = torch.zeros_like(leaf) if each is None else each
                run.unreached.update([f"the gradient of `{name}`"] if each is None else [])
                run.gradients[f"the gradient of `{name}`"] = distributed.local_part(gradient)

    def note_operands(self, operands: Any, own: set[int | None]) -> None:
        for each in pytree.tree_leaves(operands):
            if isinstance(each, torch.Generator):
                self._generators.setdefault(private.address_of(each), (each, each.get_state()))
            elif _is_tracked_leaf(each) and not self._sharding.has_gathered(each):
                inner = distributed.inner_tensors(each)
                if own.isdisjoint(map(writes.storage_of, inner)):
                    self._leaves.setdefault(id(each), (each, each.grad))

    def note_write(self, tensor: torch.Tensor, before: Callable[[], torch.Tensor]) -> None:
        self._suspects.discard(id(tensor))
        is_new = id(tensor) not in self._outside and not self._explored
        # FSDP writes gathered parameters into buffers of its own, and frees those again.
        if is_new and not (self._sharding.parameters and distributed.is_in_fsdp()):
            self._outside[id(tensor)] = tensor, before()
            if not tensor.is_inference():
                self._versions.append((tensor, private.version_of(tensor)))

    def note_address(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._outside:
            self.note_write(tensor, tensor.detach().clone)
            self._suspects |= self._outside.keys() & {id(tensor)}

    def _clear_suspects(self) -> None:
        """Most kernels only read the weights that they are given."""
        while self._suspects:
            tensor, before = self._outside[key := self._suspects.pop()]
            if fingerprint(tensor) == fingerprint(before):
                del self._outside[key]

    @contextmanager
    def _undone(self, is_repeat: bool = False) -> Iterator[None]:
        # Guards check which function `open` is, so it is replaced only where it has to be.
        self._printed.clear()
        torch.clear_autocast_cache()
        cudagraphs.begin_step()
        may_write = self.files or not self._explored
        with (
            self._sharding.restored(partial(self._put_back, is_repeat)),
            random_state.restored(),
            effects.silenced(self._python.files, self._printed),
            effects.files_unwritten(self.files) if may_write else nullcontext(),
            # Innermost, since putting FSDP back may communicate.
            lockstep.together(),
        ):
            yield

    def _put_back(self, is_repeat: bool) -> None:
        # Inside a caller's autocast, a weight's cast would be kept for the next run.
        torch.clear_autocast_cache()
        self._python.restore(only_as_before=is_repeat)
        self._modules.restore()
        for optimizer, before in self._optimizers.items():
            optimizer.state.clear()
            for parameter, (state, held) in before.items():
                state.clear()
                state.update(held)
                optimizer.state[parameter] = state
        for parameter, hooks in self._hooks:
            private.keep_tensor_hooks(parameter, hooks)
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
        for tensor, version in reversed(self._versions):
            private.set_versions((tensor,), (version,))


def _results(returned: list[Any]) -> dict[str, Any]:
    """Each value that the calls gave, by its description."""
    return {
        f"`{name}`" + f" of call {number}" * (len(returned) > 1): value
        for number, result in enumerate(returned, 1)
        for name, value in Arguments(Signature(None), (), {"result": result}).leaves.items()
    }


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return [private.version_of(each) for each in tensors if not each.is_inference()]


def _tangents(results: Mapping[str, Any]) -> dict[str, Any]:
    duals = {n: forward_ad.unpack_dual(v) for n, v in results.items() if torch.is_tensor(v)}
    return {f"the tangent of {n}": d.tangent for n, d in duals.items() if d.tangent is not None}


@contextmanager
def _without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def explored(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    refusal: str,
    calls: int = 1,
    gradients: bool = True,
) -> tuple[Sandbox, Run]:
    """A sandbox and its first run. `refusal` begins the error if that cannot be made."""
    try:
        with hub.muted():
            sandbox = Sandbox(fn, args, kwargs, calls=calls)
            return sandbox, sandbox.eager(fn, gradients=gradients)
    except InspectorError as error:
        raise InspectorError(f"{refusal}: {str(error).rstrip('.')}.") from error
    except Exception as error:
        reason = error_text(error, lines=3)
        if is_out_of_memory(error):
            told = f"{refusal}: an eager run on copies ran out of memory, with {reason}"
            raise InspectorError(told) from released(error)
        raise InspectorError(f"{refusal}: it fails in eager mode, with {reason}") from error


def _is_tracked_leaf(value: Any) -> bool:
    # A view taken under `no_grad` claims to be one too.
    is_whole = isinstance(value, torch.Tensor) and not private.is_view(value)
    return bool(is_whole and value.requires_grad and value.is_leaf)


def _frozen(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return distributed.local_part(value.detach()).clone()


def _frozen_state(value: Any, read: Callable[[Any], Any]) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    made = copy_of(value, lambda each: _frozen(read(each)))
    return "overwritten by a CUDA graph" if made is value else made


@contextmanager
def _read_only(arrays: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        # A view cannot be made writeable again before the array that it is of.
        for array in sorted(arrays, key=lambda each: each.base is None):
            array.setflags(write=False)
            stack.callback(array.setflags, write=True)
        yield
