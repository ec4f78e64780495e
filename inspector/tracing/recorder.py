"""Runs a callable on fake tensors under `make_fx`. No real tensor is read or written."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from inspector.compat.torch import private
from inspector.compat.torch.private import pytree
from inspector.devices import move
from inspector.errors import InspectorError
from inspector.observe import sources
from inspector.observe.privacy import conceal
from inspector.observe.values import error_text
from inspector.tracing import custom_functions
from inspector.tracing.annotator import Annotator, mark_of, set_mark
from inspector.tracing.arguments import (
    Arguments,
    ModuleState,
    Signature,
    function_name,
    modules_of,
    own_tensors,
    require_initialized,
)
from inspector.tracing.effects import Effects
from inspector.tracing.keys import token
from inspector.tracing.state import GENERATORS

_NEEDS_DATA = (
    "GuardOnDataDependentSymNode",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

#: `make_fx` patches classes while it runs, so there is one trace at a time.
lock = threading.RLock()


@dataclass
class Traced:
    """A graph whose inputs are the tensor arguments and then the tensors that were captured."""

    module: torch.fx.GraphModule
    #: The user's name for each input of the graph.
    names: list[str]
    captured: list[torch.Tensor]
    #: The leaves of the result, with `COMPUTED` for each output of the graph, and its nesting.
    results: list[Any]
    spec: Any
    #: The names of the captured tensors that are buffers of modules.
    buffers: frozenset[str] = frozenset()
    #: True if the code asked where a tensor starts in its memory. The answer is in the graph.
    reads_offsets: bool = False
    #: For a graph that is to be run: what the code did in Python, and the real tensors it met.
    effects: Effects | None = None
    used: frozenset[int] = frozenset()

    @property
    def inputs(self) -> list[torch.fx.Node]:
        return [node for node in self.module.graph.nodes if node.op == "placeholder"]

    def result(self, outputs: Sequence[Any]) -> Any:
        computed = iter(outputs)
        return self.spec.unflatten([next(computed) if e is COMPUTED else e for e in self.results])


COMPUTED = object()


def is_tracing() -> bool:
    """Whether a tracer or a `torch.func` transform wants to see the operations themselves."""
    return private.in_transform() or private.detect_fake_mode() is not None


def distinct_tensors(arguments: Arguments) -> dict[str, torch.Tensor]:
    """Each tensor among the arguments, under the first of its names."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, leaf in arguments.leaves.items():
        if isinstance(leaf, torch.Tensor):
            first.setdefault(id(leaf), (name, leaf))
    return dict(first.values())


def record(
    fn: Callable[..., Any],
    arguments: Arguments,
    *,
    symbolic: bool = False,
    to_run: bool = False,
    device: torch.device | None = None,
) -> Traced:
    """Traces a call. With `to_run`, it refuses what running the graph would silently leave out."""
    with lock, _recorded(fn, arguments, symbolic, to_run, device) as traced:
        effects = traced.effects
        if effects is None:
            return traced
        refusal = f"jit cannot compile {function_name(fn)}"
        if effects.drawn:
            raise InspectorError(
                f"{refusal}: it draws from `{effects.drawn[0]}`, and a graph would repeat that one "
                "draw. Use torch's random functions, or pass the value in."
            )
        unsteady = [
            n for n, each in effects.walk.unsteady.items() if not isinstance(each, GENERATORS)
        ]
        if (effects.changed or unsteady) and not _repeats(traced, fn, arguments, device):
            problem = (
                f"reads `{unsteady[0]}`, which gives a different value each time"
                if unsteady
                else ""
            )
            if effects.changed:
                problem = f"changes `{effects.changed[0]}`, and its next call would read that"
            raise InspectorError(
                f"{refusal}: it {problem}, which a graph cannot follow. Update a tensor in place, "
                "or pass the value in and return the new one. If it is a cache, fill it with one "
                "plain call first."
            )
        return traced


def _repeats(first: Traced, fn: Any, arguments: Arguments, device: torch.device | None) -> bool:
    """Whether the next call, which finds what the first has left, does just the same."""
    with suppress(Exception), _recorded(fn, arguments, False, True, device) as second:
        assert second.effects is not None
        graphs = [
            (t.module.code, [*map(id, t.captured)], token(t.results)) for t in (first, second)
        ]
        return graphs[0] == graphs[1] and second.effects.only_renewed_tensors()
    return False


@contextmanager
def _recorded(
    fn: Any, arguments: Arguments, symbolic: bool, to_run: bool, device: torch.device | None
) -> Iterator[Traced]:
    """What the code changed in Python stays so until the block ends."""
    recorder = _Recorder(fn, arguments, to_run, device)
    tensors = distinct_tensors(arguments)
    # An explicit table keeps `make_fx` from turning the user's `detach` into `alias`.
    tracer = private.make_fx(
        lambda *fakes: recorder.run(dict(zip(map(id, tensors.values()), fakes, strict=True))),
        decomposition_table={},
        tracing_mode="symbolic" if symbolic else "fake",
        _allow_non_fake_inputs=True,
    )
    with ExitStack() as stack:
        stack.callback(recorder.undo)
        try:
            # A compiled callee is traced through, as the function that it wraps.
            nested = private.patch_dynamo(error_on_nested_fx_trace=False)
            with nested, torch.compiler.set_stance("force_eager"):
                module = tracer(*(move(t, device) if device else t for t in tensors.values()))
        except Exception as error:
            if explained := _explain(error, function_name(fn)):
                raise explained from error
            raise
        if to_run:
            _assert_assumptions(module)
        yield recorder.finish(module, list(tensors))


def _assert_assumptions(module: torch.fx.GraphModule) -> None:
    """Has the graph check what tracing assumed of data, such as the condition of a `_check`."""
    values = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    values += [size for each in values if isinstance(each, torch.Tensor) for size in each.shape]
    if symbols := [each for each in values if isinstance(each, _SYMBOLS)]:
        traced = set(module.graph.nodes)
        private.insert_asserts(module, symbols[0].node.shape_env, "jit", export=True)
        for node in module.graph.nodes:
            if node not in traced:
                set_mark(node, mark_of(node.prev))


def _explain(error: Exception, function: str) -> InspectorError | None:
    passed = reversed(sources.passed_through(error))
    frame = next((each for each in passed if sources.is_users(each[0])), None)
    where = ""
    if location := frame and sources.locate(*frame):
        where = f" at {location}" + (f", `{location.code}`" if location.code else "")
    if type(error).__name__ in _NEEDS_DATA or isinstance(error, _NeedsData):
        return InspectorError(
            f"Cannot trace {function}{where}: what runs next depends on a tensor's data, and "
            "tracing knows only shapes. For a branch, use torch.where or torch.cond."
        )
    if isinstance(error, _Unsupported):
        return InspectorError(f"jit cannot compile {function}{where}: {error}")
    if type(error).__name__ == "UnsupportedOperatorException" or "no fake impl" in str(error):
        return InspectorError(
            f"Cannot trace {function}{where}: an operator does not say what shapes it returns. "
            f"Give it torch.library.register_fake. {error_text(error, lines=1)}"
        )
    return None


class _NeedsData(Exception):
    """The traced code asked for a tensor's memory."""


class _Unsupported(Exception):
    """The traced code has an effect that a graph cannot hold."""


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Sees the user's own calls of torch, above autograd, where `make_fx` does not look."""

    annotator: Annotator

    def __init__(
        self, fn: Any, arguments: Arguments, to_run: bool, device: torch.device | None
    ) -> None:
        super().__init__()
        self.fn, self.arguments, self.to_run, self.device = fn, arguments, to_run, device
        self.modules = ModuleState()
        self.names: dict[int, str] = {}
        self.stand_ins: dict[int, torch.Tensor] = {}
        self.captured: dict[Any, torch.Tensor] = {}
        self.detaches: set[Any] = set()
        self.busy = self.reads_offsets = False
        self.thread = threading.get_ident()
        # Around the call, and as the traced code last set it.
        self.outer_grad = self.grad = torch.is_grad_enabled()
        self.gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self.results: list[Any] = []
        self.spec = None
        self.effects = Effects({"self": fn, **arguments.leaves}) if to_run else None
        for name, module in modules_of(fn, arguments).items():
            self._learn(name, module)

    def undo(self) -> None:
        if self.effects is not None:
            self.effects.undo()
        self.modules.restore()
        # Backward reaches a real leaf that was handed straight to an `autograd.Function`.
        for leaf, gradient in self.gradients:
            leaf.grad = gradient

    def run(self, fakes: dict[int, torch.Tensor]) -> list[Any]:
        args, kwargs = self.arguments.rebuild(lambda leaf: fakes.get(id(leaf), leaf))
        before = Arguments(Signature(self.fn), args, kwargs)
        self.annotator = Annotator(self.modules.path)
        with ExitStack() as stack:
            stack.callback(self.annotator.close)
            stack.callback(
                torch.nn.modules.module.register_module_forward_pre_hook(self._meet).remove
            )
            # Autocast would keep the fake casts of weights, and hand them to later eager calls.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            if self.to_run:
                stack.enter_context(custom_functions.intercepting(self._forward))
                # MKL-DNN's recurrent layers cannot be differentiated again from a trace.
                mkldnn = torch.backends.mkldnn
                stack.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
                mkldnn.enabled = False
            if self.device is not None:
                stack.enter_context(self.device)
            with self.effects.watching() if self.effects else nullcontext(), self:
                result = self.fn(*args, **kwargs)
            leaves, self.spec = pytree.tree_flatten(result, is_leaf=_is_fixed_size)
            leaves = [self._stand_in(leaf) for leaf in leaves]
        computed = [isinstance(leaf, (torch.Tensor, *_SYMBOLS)) for leaf in leaves]
        self.results = [COMPUTED if c else leaf for c, leaf in zip(computed, leaves, strict=True)]
        if self.to_run:
            self._refuse_lost_effects(before, Arguments(Signature(self.fn), args, kwargs))
        return [leaf for c, leaf in zip(computed, leaves, strict=True) if c]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + ("=" if name == "__set__" else "")
        if name in ("numpy", "__array__"):
            raise _NeedsData
        self.reads_offsets |= name == "storage_offset"
        reads_gradient = name == "grad" and func is not torch.autograd.grad
        if self.to_run and (reads_gradient or name in ("backward", "register_hook", "grad=")):
            raise _Unsupported(
                "a graph holds neither hooks nor .grad. Call backward() on the result outside "
                "the function, or use torch.func.grad inside it."
            )
        if self.to_run and name == "data=":
            raise _Unsupported("assigning to .data cannot be traced. Use .copy_() instead.")
        args, kwargs = pytree.tree_map(self._stand_in, (args, kwargs or {}))
        grad = torch.is_grad_enabled() and (self.outer_grad or not private.in_transform())
        if func is torch.autograd.grad:
            grad = self.outer_grad and bool(kwargs.get("create_graph"))
        busy, self.busy = self.busy, True
        if not busy:
            self.annotator.grad = grad
        start = self.annotator.last_node()
        try:
            result = func(*args, **kwargs)
        finally:
            self.busy = busy
        if name == private.set_grad_enabled.path and not busy:
            self.grad = torch.is_grad_enabled()
        if name in ("detach", "data") and self.annotator.last_node() is not start:
            self.detaches.add(self.annotator.last_node())
        return result

    def _forward(self, cls: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the `forward` of every `autograd.Function`."""
        if (
            self.busy
            or not self.grad
            or threading.get_ident() != self.thread
            or private.in_transform()
        ):
            return forward(*args, **kwargs)
        args, kwargs = pytree.tree_map(self._stand_in, (args, kwargs))
        self.annotator.grad = self.busy = True
        try:
            return custom_functions.record_whole(self.annotator, cls, forward, args, kwargs)
        finally:
            self.busy = False

    def _stand_in(self, value: Any) -> Any:
        """A real tensor that the code reaches on its own becomes one more input of the graph."""
        if not isinstance(value, torch.Tensor) or isinstance(value, private.fake_tensor.get()):
            return value
        if private.is_transformed(value) or value.layout != torch.strided:
            return value
        if id(value) not in self.stand_ins:
            self._find_name(value)
            with private.no_torch_function(), private.no_transforms():
                fake, node = self.annotator.add_input(lambda: self._fake(value))
                if value.is_leaf and value.requires_grad:
                    self.gradients.append((value, value.grad))
            self.stand_ins[id(value)], self.captured[node] = fake, value
        return self.stand_ins[id(value)]

    def _fake(self, real: torch.Tensor) -> torch.Tensor:
        fake = torch.empty_strided(
            real.shape, real.stride(), dtype=real.dtype, device=self.device or real.device
        )
        if offset := real.storage_offset():
            memory = fake.new_empty(real.untyped_storage().nbytes() // real.element_size())
            fake = memory.as_strided(real.shape, real.stride(), offset).detach()
        fake.requires_grad = real.requires_grad
        if not real.is_leaf:
            with torch.enable_grad():
                return fake.clone()
        return fake

    def _meet(self, module: torch.nn.Module, _: Any) -> None:
        if threading.get_ident() != self.thread:
            return
        require_initialized(module)
        if self.modules.path(module) is None:
            self._find_name(module)
            if self.modules.path(module) is None:
                self._learn(type(module).__name__.lower(), module)

    def _learn(self, name: str, value: Any, depth: int = 2) -> None:
        if isinstance(value, torch.Tensor):
            if not isinstance(value, private.fake_tensor.get()):
                self.names.setdefault(id(value), name)
        elif isinstance(value, torch.nn.Module):
            if self.modules.path(value) is None:
                self.modules.watch(name, value)
                for path, module in value.named_modules(prefix=name):
                    for attribute, tensor in own_tensors(module):
                        self._learn(f"{path}.{attribute}", tensor)
        elif depth and type(value) in (list, tuple, dict) and len(value) < 1000:
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(key, int | str):
                    self._learn(f"{name}[{key!r}]", each, depth - 1)

    def _find_name(self, value: Any) -> None:
        """Looks through the variables that the running functions use, outermost first."""
        if id(value) in self.names:
            return
        for frame in reversed(list(self.annotator.frames())):
            code = frame.f_code
            if sources.is_users(code.co_filename):
                for name in code.co_names:
                    self._learn(name, frame.f_globals.get(name))
                for name, each in list(frame.f_locals.items()):
                    self._learn(name, each)

    def _refuse_lost_effects(self, before: Arguments, after: Arguments) -> None:
        function = function_name(self.fn)
        changed = [n for n, kind in before.containers.items() if after.containers.get(n) != kind]
        changed += [n for n, leaf in before.leaves.items() if after.leaves.get(n) is not leaf]
        if changed := [*changed, *self.modules.rebound()]:
            raise InspectorError(
                f"jit cannot compile {function}: it rebinds or resizes `{changed[0]}`, and a "
                "graph can only write into tensors. Update the tensor in place, or return it."
            )
        for leaf in self.results:
            attributes = [getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())]
            attributes += getattr(leaf, "__dict__", {}).values()
            held = pytree.tree_leaves(attributes)
            if any(isinstance(each, private.fake_tensor.get()) for each in held):
                raise InspectorError(
                    f"jit cannot compile {function}: it returns tensors inside a "
                    f"{type(leaf).__name__}. Return tuples, lists or dicts, or register the class "
                    "as a pytree node."
                )

    def finish(self, module: torch.fx.GraphModule, names: list[str]) -> Traced:
        graph = module.graph
        inputs = [n for n in graph.nodes if n.op == "placeholder" and n not in self.captured]
        for node in list(graph.nodes):
            if node.target is torch.ops.aten.detach.default and node not in self.detaches:
                # Autograd's own, around what it saves. They would cut off second derivatives.
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
            elif node.op == "get_attr":
                self._lift(node, getattr(module, node.target, None))
        used = {node: tensor for node, tensor in self.captured.items() if node.users}
        labels = [self.names.get(id(t), f"constant{i}") for i, t in enumerate(used.values())]
        buffers = frozenset(self.modules.buffers())
        traced = Traced(module, names + labels, [*used.values()], self.results, self.spec, buffers)
        traced.reads_offsets, traced.effects = self.reads_offsets, self.effects
        traced.used = frozenset([*self.stand_ins, *map(id, traced.captured)])
        return with_graph(traced, module, inputs + list(used))

    def _lift(self, node: torch.fx.Node, value: Any) -> None:
        """Takes up a real tensor that reached an operation without passing this mode."""
        literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if not isinstance(value, torch.Tensor) or literal:
            return
        if not isinstance(value, private.fake_tensor.get()):
            known = next((n for n, each in self.captured.items() if each is value), None)
            if known is None:
                self.captured[node] = value
            else:
                node.replace_all_uses_with(known)
        elif self.to_run:
            frame = mark_of(next(iter(node.users))).frame
            raise InspectorError(
                f"jit cannot compile {function_name(self.fn)}: the operation at "
                f"{sources.locate(*frame[:2]) if frame else 'an unknown line'} uses a tensor that "
                "the graph does not compute, such as one left over from an earlier trace."
            )


def _is_fixed_size(value: Any) -> bool:
    return isinstance(value, torch.Size) and all(isinstance(each, int) for each in value)


def with_graph(
    traced: Traced, module: torch.fx.GraphModule, inputs: Sequence[torch.fx.Node]
) -> Traced:
    """`traced` with a copy of `module`'s graph, whose `inputs` come first and are well named."""
    graph = torch.fx.Graph()
    copies = {}
    for node, name in zip(inputs, traced.names, strict=True):
        name = conceal(name.removeprefix("self."))
        identifier = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        copy = copies[node] = graph.placeholder(
            identifier if identifier not in ("", "self") else "input"
        )
        copy.target = copy.name
        copy.meta = dict(node.meta)
    for node in module.graph.nodes:
        unused = node.op == "get_attr" and not node.users
        if node.op == "output":
            graph.output(tuple(pytree.tree_leaves(torch.fx.map_arg(node.args, copies.__getitem__))))
        elif node not in copies and node.op != "placeholder" and not unused:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return replace(traced, module=torch.fx.GraphModule(module, graph))
