"""Calls that leave no trace, of a callable with and without its compiler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from inspector import devices
from inspector.compat.torch import callables, cudagraphs, private
from inspector.compat.torch.distributed import local_part
from inspector.errors import InspectorError
from inspector.model import Journal, Location, Profile
from inspector.observe import hub
from inspector.observe.functions import closure_of
from inspector.observe.values import error_text
from inspector.rerun import lockstep
from inspector.rerun.isolation import Target, apart
from inspector.rerun.runs import freeing
from inspector.rerun.sandbox import Sandbox, explored
from inspector.rerun.timing import Call, Timer, Trial
from inspector.tracing.arguments import Arguments, Signature, modules_of, require_callable
from inspector.tracing.specialize import Specialized


@dataclass
class Trials:
    name: str
    compiled: Trial
    eager: Trial
    timer: Timer
    #: For generated code, the user's line behind each of its own. Else the lines are the user's.
    lines: Mapping[tuple[str, int], Location | None] | None = None
    #: The name that dynamo's graph has for each module, by the module's `id`.
    modules: Mapping[int, str] | None = None
    #: The class of the module that has each of those names.
    kinds: Mapping[str, str] = field(default_factory=dict)
    uses_torch: bool = True
    #: Adds what only this kind of callable has to a measured profile.
    finish: Callable[[Profile, Journal], None] = lambda profile, journal: None


@contextmanager
def of_torch(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], backward: bool
) -> Iterator[Trials]:
    require_callable(fn, "profile")
    is_compiled = isinstance(fn, Specialized) or callables.is_compiled(fn)
    plain = fn._fn if isinstance(fn, Specialized) else Target.of(fn).fn
    # A replay of the user's own CUDA graph would overwrite the results that the user holds.
    is_shared = is_compiled and not cudagraphs.are_used_by(Target.of(fn).backend)
    caches = nullcontext() if is_shared else apart(with_sizes_seen=is_compiled)
    with freeing(), lockstep.session(), caches:
        yield _trials(plain, fn if is_compiled else torch.compile(fn), args, kwargs, backward)


def _trials(
    plain: Any, compiled: Any, args: Sequence[Any], kwargs: Mapping[str, Any], backward: bool
) -> Trials:
    name = callables.display_name(plain)
    sandbox, first = explored(plain, args, kwargs, f"{name} cannot be timed")
    if sandbox.files:
        raise InspectorError(
            f"profile runs {name} many times, but it writes the file {min(sandbox.files)}. "
            "Profile the part that does not, or use `record(profile=True)`."
        )
    if sandbox.uncopied:
        raise InspectorError(
            f"profile runs {name} many times on copies of its arguments, but an argument of type "
            f"`{sandbox.uncopied[0]}` cannot be copied."
        )
    if backward and not first.gradients:
        why = first.backward_error and error_text(first.backward_error, lines=1)
        why = why or "none of its results requires a gradient"
        raise InspectorError(f"{name} has no backward pass to time: {why}.")

    tried: set[str] = set()

    @contextmanager
    def trial(callee: Any, stance: str) -> Iterator[Call]:
        with (
            sandbox.trial(is_repeat=stance in tried) as (own_args, own_kwargs, leaves),
            torch.compiler.set_stance(stance),
        ):
            tried.add(stance)
            forward = cudagraphs.as_step(lambda: callee(*own_args, **own_kwargs))
            yield _WithBackward(forward, leaves, sandbox) if backward else forward

    arguments = Arguments(Signature(plain), args, kwargs)
    given = list(arguments.leaves.values())
    tensors = [each for each in (*given, *first.values.values()) if isinstance(each, torch.Tensor)]
    device = devices.doing_the_work(each.device for each in tensors)
    if device == "meta":
        raise InspectorError(
            f"{name} runs on `meta`, where nothing is computed, so there is nothing to time."
        )
    modules = _named_modules(plain, modules_of(plain, arguments))
    repeats = _leaves_arguments_alone(sandbox, plain, given) and not sandbox.changes_python_state
    return Trials(
        name,
        lambda: trial(compiled, "default"),
        lambda: trial(plain, "force_eager"),
        Timer(device, repeats, lockstep.largest),
        modules={id(each): path for path, each in reversed(modules)},
        kinds={path: type(each).__name__ for path, each in modules},
    )


@dataclass
class _WithBackward:
    forward: Call
    leaves: list[torch.Tensor]
    sandbox: Sandbox
    #: Called between the two passes.
    between: Callable[[list[torch.Tensor]], object] = len

    def __call__(self) -> Any:
        given = Arguments(Signature(None), (self.forward(),), {}).leaves.values()
        results = [local_part(t) for t in given if isinstance(t, torch.Tensor) and t.requires_grad]
        del given
        self.between(results)
        # Where there is a loss beside other results, it is what a training step differentiates.
        results = [each for each in results if not each.dim()] or results
        ones = [each.new_ones(()).expand_as(each) for each in results]
        return self.sandbox.gradients(results, self.leaves, ones)


def between_passes(call: Call, action: Callable[[list[torch.Tensor]], object]) -> None:
    if isinstance(call, _WithBackward):
        call.between = action


def _leaves_arguments_alone(sandbox: Sandbox, fn: Any, given: list[Any]) -> bool:
    if not all(isinstance(each, torch.Tensor | int | float | str | None) for each in given):
        return False

    def state(arguments: object) -> list[object]:
        leaves = private.pytree.tree_leaves(arguments)
        tracked = (isinstance(each, torch.Tensor) and not each.is_inference() for each in leaves)
        return [
            is_tracked and private.version_of(t)
            for t, is_tracked in zip(leaves, tracked, strict=True)
        ]

    with (
        hub.muted(),
        sandbox.trial() as (args, kwargs, _),
        torch.compiler.set_stance("force_eager"),
    ):
        before = state((args, kwargs))
        fn(*args, **kwargs)
        return state((args, kwargs)) == before and not torch.is_inference_mode_enabled()


def _named_modules(fn: Any, roots: Mapping[str, torch.nn.Module]) -> list[tuple[str, Any]]:
    """As the code reaches them: from `self`, an argument, or a variable that it names."""
    code = getattr(fn, "__code__", None)
    seen = {name: fn.__globals__.get(name) for name in code.co_names} if code else {}
    seen |= closure_of(fn) if code else {}
    named: list[tuple[str, Any]] = []
    for root, module in (*seen.items(), *roots.items()):
        if isinstance(module, torch.nn.Module):
            prefix = "" if module is getattr(fn, "__self__", fn) else root
            named += private.uncompiled_module(module).named_modules(prefix=prefix)
    return named
