"""Keeps the compiled calls of a real run, so that they can be made again after it."""

import gc
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from inspector.compat.torch import callables, distributed, frames, private
from inspector.compat.torch.private import pytree
from inspector.dynamo import calls
from inspector.errors import InspectorError
from inspector.observe import hub, sources
from inspector.observe.limits import MIB
from inspector.observe.patches import Patches
from inspector.observe.values import error_text
from inspector.ops import writes
from inspector.rerun.copies import Copier, static_among
from inspector.rerun.past import PastState
from inspector.rerun.runs import is_out_of_memory
from inspector.rerun.sandbox import AUTOCAST_DEVICES

#: The cap on what all captured calls hold together. Hits are kept up to half of it.
MOST_BYTES = 1024 * MIB
#: Of each function, the first calls are kept whatever they cost, and then so many hits.
_FIRST_CALLS, _MOST_HITS = 3, 12
#: The replays of a hit cost about so many calls, and all that may take this share of the run.
_REPLAYS, _SHARE_OF_RUN = 25, 0.1
_NO_MEMORY = "there was no memory for copies of its calls"

#: A file, and the line and the byte of it at which a call ends.
Position = tuple[str, int, int]


@dataclass(frozen=True)
class Settings:
    """The state around a call that every graph is guarded on."""

    has_grad: bool
    is_inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    default_dtype: torch.dtype

    @classmethod
    def now(cls) -> "Settings":
        devices = filter(torch.is_autocast_enabled, AUTOCAST_DEVICES)
        autocast = tuple((each, torch.get_autocast_dtype(each)) for each in devices)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(*modes, autocast, torch.get_default_dtype())

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            yield


@dataclass(eq=False)
class CapturedCall:
    #: What the program called, and what that calls in turn.
    compiled: Callable[..., Any]
    callee: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: Settings
    state: PastState
    #: None where a library makes the call, since the arguments are then not the user's.
    position: Position | None
    function: str = ""
    #: Its place among all compiled calls of the program, and among those of its function.
    number: tuple[int, int] = 0, 0
    #: The calls that it stands for, itself included.
    count: int = 1
    has_backward: bool = False
    has_raised: bool = False
    #: The gradients, by their descriptions, that the program's own call did not ask for.
    added_gradients: set[str] = field(default_factory=set)
    #: For each tensor argument, by its copy's `id`: the functions that the same object went to.
    receivers: dict[int, set[str]] = field(default_factory=dict)

    @property
    def target(self) -> Any:
        """The module or the function that was compiled."""
        module = callables.module_behind(self.callee)
        return inspect.unwrap(self.callee, stop=_is_no_shim) if module is None else module

    @property
    def backend(self) -> Any:
        """Each use of `torch.compile` makes one such object."""
        return callables.options_of(self.compiled)[0]

    @property
    def device(self) -> str:
        """The type of the accelerator that it uses, or else `cpu`."""
        given = filter(torch.is_tensor, pytree.tree_leaves((self.args, self.kwargs)))
        types = {each.device.type for each in (*given, *self.state.of_type(torch.Tensor))}
        return str(min(types - {"cpu", "meta"}, default="cpu"))

    @property
    def positional(self) -> tuple[str, ...]:
        """The name of each argument that was given by position."""
        target, names = self.target, []
        with suppress(TypeError, ValueError):
            signature = inspect.signature(getattr(target, "forward", target))
            parameters = signature.parameters.values()
            names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        count = len(self.args)
        return (*names[:count], *(f"arg{n + 1}" for n in range(len(names), count)))

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.positional, self.args, strict=True)) | self.kwargs


def _is_no_shim(function: Any) -> bool:
    return not (inspect.isfunction(function) and callables.is_torchs_shim(function.__code__))


@dataclass
class _Begun:
    key: object
    outline: object
    began: float
    captured: CapturedCall | None = None
    problem: str = ""


class Capture:
    """Keeps each call that compiles, and a sample of the hits with their counts."""

    def __init__(self, on_call: Callable[[int], None] = lambda number: None) -> None:
        """`on_call` is told, as each call begins, how many came before it."""
        self.calls: list[CapturedCall] = []
        #: By function, why its calls cannot be replayed.
        self.refused: dict[str, str] = {}
        #: By the `id` of a backend: itself, and the line that called `torch.compile`.
        self.compiled_at: dict[int, tuple[Any, str, int]] = {}
        self.count = self.bytes = 0
        self._on_call = on_call
        self._open: dict[int, _Begun] = {}
        self._by_key: dict[object, CapturedCall] = {}
        self._latest: dict[str, CapturedCall] = {}
        self._seen: Counter[str] = Counter()
        self._ended: Counter[str] = Counter()
        self._hits: Counter[str] = Counter()
        self._past_limit: set[str] = set()
        self._awaiting_backward: list[CapturedCall] = []
        self._receivers, self._gradients = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._storages: set[int | None] = set()
        self._began, self._cost = perf_counter(), 0.0
        self._has_given_up = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For use inside a recording."""
        with Patches() as patches, calls.watched_by(self):
            patches.replace(private.make_compiler, self._noting_place)
            patches.replace(private.before_backward, self._noting_backward)
            yield

    def _noting_place(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def optimize(*args: Any, **kwargs: Any) -> Any:
            frame = users_caller(sys._getframe(1))
            if frame and (backend := kwargs.get("backend")):
                self.compiled_at[id(backend)] = backend, frame.f_code.co_filename, frame.f_lineno
            return original(*args, **kwargs)

        private.skip_with_callees(optimize)
        return optimize

    def _noting_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def before_backward(*args: Any, **kwargs: Any) -> Any:
            # The compiler runs backward passes too, to trace them.
            if not any(each.compiling for each in hub.journals):
                self._before_backward()
            return original(*args, **kwargs)

        private.skip_code(before_backward.__code__)
        private.skip_with_callees(type(self)._before_backward)
        return before_backward

    def _before_backward(self) -> None:
        while self._awaiting_backward:
            self._awaiting_backward.pop().has_backward = True

    def began(self, wrapper: FrameType) -> None:
        if callables.tracing_operator(sources.frames(wrapper.f_back)):
            return
        self._on_call(self.count)
        self.count += 1
        callee, args, kwargs = frames.call_of(wrapper)
        name = callables.display_name(callee)
        self._seen[name] += 1
        outline = outline_of(args, kwargs)
        begun = _Begun((id(callee), position_of(wrapper), outline), outline, perf_counter())
        self._open[threading.get_ident()] = begun
        number = self._seen[name]
        is_power_of_four = number.bit_count() == 1 and number.bit_length() % 2
        is_wanted = (begun.key not in self._by_key or is_power_of_four) and self._affords(name)
        if number <= _FIRST_CALLS or is_wanted:
            self._capture(begun, wrapper)

    def _affords(self, name: str) -> bool:
        has_time = self._cost * _REPLAYS < 2 + _SHARE_OF_RUN * (perf_counter() - self._began)
        return has_time and self._hits[name] < _MOST_HITS and self.bytes < MOST_BYTES / 2

    def ended(self, wrapper: FrameType, call: hub.OpenCall, error: str) -> None:
        if (begun := self._open.pop(threading.get_ident(), None)) is None:
            return
        function = call.function
        self._ended[function] += 1
        is_first_miss = call.causes and not call.compilations and function not in self._past_limit
        is_needed = call.compilations or is_first_miss or function not in self._latest
        self._past_limit.update([function] if is_first_miss else [])
        if is_needed and not (begun.captured or begun.problem or function in self.refused):
            # Nothing foretold this compile. The state after the call is as new as that before.
            self._capture(begun, wrapper)
        if captured := begun.captured:
            captured.function, captured.has_raised = function, bool(error)
            captured.number = self.count, self._ended[function]
            self.calls.append(captured)
            self._by_key[begun.key] = self._latest[function] = captured
            if not is_needed:
                self._hits[callables.display_name(captured.callee)] += 1
                self._cost += perf_counter() - begun.began
        elif is_needed:
            self.refused.setdefault(function, begun.problem)
        else:
            (self._by_key.get(begun.key) or self._latest[function]).count += 1

    def closed(self, wrapper: FrameType, call: hub.OpenCall) -> None:
        """Replays wait until the run is over."""

    def _capture(self, begun: _Begun, wrapper: FrameType) -> None:
        if self._has_given_up:
            begun.problem = _NO_MEMORY
            return
        before = self.bytes
        try:
            with private.no_dispatch_modes():
                compiled, position = frames.compiled_callable(wrapper), position_of(wrapper)
                begun.captured = self.copy_call(compiled, *frames.call_of(wrapper), position)
        except Exception as error:
            self.bytes = before
            is_ours = isinstance(error, InspectorError)
            reason = f"a call cannot be copied: {error_text(error, lines=1)}"
            begun.problem = str(error) if is_ours else reason
            if is_out_of_memory(error):
                begun.problem = _NO_MEMORY
                self._give_up()
        else:
            if begun.captured.settings.has_grad:
                self._awaiting_backward.append(begun.captured)

    def _give_up(self) -> None:
        """Frees all copies, since the program needs the memory more than we do."""
        self._has_given_up, self.bytes = True, 0
        self.refused |= dict.fromkeys((each.function for each in self.calls), _NO_MEMORY)
        for held in (self.calls, self._by_key, self._latest, self._awaiting_backward):
            held.clear()
        self._gradients.clear()
        gc.collect()

    def copy_call(
        self, compiled: Any, callee: Any, args: Any, kwargs: Any, position: Position | None = None
    ) -> CapturedCall:
        """Raises `InspectorError` for a call that could not be made again."""
        copier = Copier(tensors_only=True, on_copy=self._take, kept=static_among((args, kwargs)))
        receivers = {}

        def copy(tensor: Any, gradient_of: Any = None) -> Any:
            if gradient_of is None:
                return tensor if isinstance(tensor, torch.nn.Parameter) else copier(tensor)
            # One gradient for each weight serves all calls.
            if gradient_of not in self._gradients:
                self._gradients[gradient_of] = copier(tensor)
            return self._gradients[gradient_of]

        def copy_argument(tensor: Any) -> Any:
            receivers[id(made := copy(tensor))] = self._receivers.setdefault(tensor, set())
            self._receivers[tensor].add(callables.display_name(callee))
            return made

        args, kwargs = pytree.tree_map_only(torch.Tensor, copy_argument, (args, kwargs))
        target = callables.module_behind(callee)
        state = PastState(
            {"self": callee if target is None else target, "args": args, **kwargs}, copy
        )
        if iterator := state.iterator_in_reach():
            raise InspectorError(f"it may take from the iterator `{iterator}`, which cannot rewind")
        if distributed.has_gathered_weights(state.modules):
            raise InspectorError(
                "it runs between FSDP's hooks, on weights that are freed after it. "
                "Compile the sharded module itself, with `module.compile()`"
            )
        self._take_replaced(state, copier, callables.display_name(callee))
        return CapturedCall(
            compiled, callee, args, kwargs, Settings.now(), state, position, receivers=receivers
        )

    def _take_replaced(self, state: PastState, copier: Copier, name: str) -> None:
        """Counts the tensors that were new since the first call, which the program may let go."""
        self._storages.update(map(writes.storage_of, copier.made))
        for tensor in state.of_type(torch.Tensor):
            if (storage := writes.storage_of(tensor)) not in self._storages:
                self._storages.add(storage)
                if self._seen[name] > 1 and not isinstance(tensor, torch.nn.Parameter):
                    self._take(tensor.numel() * tensor.element_size())
        large = set(map(id, state.large_arrays))
        self._take(sum(a.nbytes for a in state.of_type(np.ndarray) if id(a) not in large))

    def _take(self, size: int) -> None:
        self.bytes += size
        if self.bytes > MOST_BYTES:
            raise InspectorError(
                f"its calls would take more than {MOST_BYTES // MIB:,} MiB to keep"
            )


def outline_of(args: Any, kwargs: Any) -> object:
    """Equal for calls that are likely to run the same graph and take as long."""
    leaves = islice(pytree.tree_iter((args, kwargs)), 32)
    with private.no_torch_function():
        tensors = (t for t in leaves if issubclass(type(t), torch.Tensor) and not t.is_nested)
        return torch.is_grad_enabled(), *((each.shape, each.dtype) for each in tensors)


def position_of(wrapper: FrameType) -> Position | None:
    frame = users_caller(wrapper)
    if frame is None or not sources.is_editable(frame.f_code.co_filename):
        return None
    return _position_in(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@lru_cache(maxsize=256)
def _position_in(code: CodeType, file: str, offset: int) -> Position:
    _, line, _, column = next(islice(code.co_positions(), offset // 2, None))
    return file, line or 0, column or 0


def users_caller(inner: FrameType) -> FrameType | None:
    """A library's nested function is a decorator's wrapper, which only hands the arguments on."""
    for frame in sources.frames(inner):
        file, name = frame.f_code.co_filename, frame.f_code.co_qualname
        if sources.is_users(file) and (sources.is_editable(file) or "<locals>" not in name):
            return frame
    return None
