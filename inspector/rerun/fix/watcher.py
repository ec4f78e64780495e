"""Writes down what each compiled call returns and changes, and where it is made."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from inspector.compat.torch import callables, frames, private
from inspector.dynamo import calls
from inspector.observe import sources
from inspector.observe.values import describe, dtype_name, error_text
from inspector.rerun import reachable
from inspector.rerun.fix import digests
from inspector.rerun.fix.digests import Digest
from inspector.rerun.fix.edits.arguments import CallSite
from inspector.rerun.fix.steady import LastCall
from inspector.rerun.fix.transcript import CallRecord, Transcript

# These bound the cost of a call that can reach a whole data set.
_MOST_VALUES, _LONGEST_CONTAINER = 200_000, 1000
#: A tensor with more elements is read again only once it has been written.
_LARGE = 100_000


@dataclass
class _Open:
    """The call that a thread is in."""

    roots: dict[str, object]
    before: dict[str, Digest]
    site: CallSite | None
    last: LastCall


@dataclass
class Watcher:
    #: Called as each call begins, with the number of those before it.
    on_call: Callable[[int], None] = lambda number: None
    transcript: Transcript = field(default_factory=Transcript)
    #: By function.
    sites: dict[str, dict[object, CallSite]] = field(default_factory=dict)
    last_calls: dict[str, LastCall] = field(default_factory=dict)
    #: Whether any result takes part in autograd.
    has_gradients: bool = False
    #: What could not be compared. Such a run proves nothing.
    fault: str = ""

    def __post_init__(self) -> None:
        self._open: dict[int, _Open] = {}
        self._large, self._hooked = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._hooks = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with calls.watched_by(self), self._hooks:
            yield

    def began(self, wrapper: FrameType) -> None:
        self.on_call(len(self.transcript.calls))
        with self._reading():
            callee, args, kwargs = frames.call_of(wrapper)
            module = callables.module_behind(callee)
            names = _positional_names(callee if module is None else module.forward, len(args))
            given = dict(zip(names, args, strict=True)) | kwargs
            roots = given | ({"<function>": callee} if module is None else {"self": module})
            last = LastCall.of(frames.compiled_callable(wrapper), args, kwargs)
            site = _site(wrapper, names, given)
            self._open[threading.get_ident()] = _Open(roots, self._read(roots, True), site, last)

    def ended(self, wrapper: FrameType, function: str, error: str) -> None:
        if (call := self._open.pop(threading.get_ident(), None)) is None:
            return
        record = CallRecord(function, error.partition(":")[0])
        self.transcript.calls.append(record)
        tracer, own_tracer = sys.gettrace(), wrapper.f_trace

        # No hook is handed the result, so the wrapper is traced for its last few lines.
        def on_event(frame: FrameType, event: str, result: object) -> Any:
            if event == "return":
                sys.settrace(tracer)
                frame.f_trace = own_tracer
                with self._reading():
                    self._complete(record, call, result)
                return None
            return on_event

        wrapper.f_trace = on_event
        sys.settrace(lambda *_: None)

    def read_variables(self, namespace: Mapping[str, object]) -> None:
        own = {name: value for name, value in namespace.items() if not name.startswith("__")}
        with self._reading():
            self._large.clear()
            held = self._read(own, skips_defaults=True)
            self.transcript.variables = {n: v for n, v in held.items() if not isinstance(v, str)}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault = self.fault or error_text(error, lines=1)

    def _complete(self, record: CallRecord, call: _Open, result: object) -> None:
        record.results, after = self._read({"result": result}), self._read(call.roots)
        for name in call.before | after:
            if not digests.identical(*(pair := (call.before.get(name), after.get(name)))):
                record.mutations[name] = pair
        tensors: Iterator[Any] = (v for _, v in reachable.walk({"": result}, _LONGEST_CONTAINER))
        with private.no_torch_function():
            self.has_gradients |= any(torch.is_tensor(t) and t.requires_grad for t in tensors)
        if not record.raised:
            self.last_calls[record.function] = call.last
        if site := call.site:
            known = self.sites.setdefault(record.function, {})
            earlier = known.get(site.span, site)
            known[site.span] = replace(
                site,
                arrays=site.arrays & earlier.arrays,
                written=earlier.written | (site.arrays & record.mutations.keys()),
            )

    def _read(
        self, roots: Mapping[str, object], hooks: bool = False, skips_defaults: bool = False
    ) -> dict[str, Digest]:
        found: dict[str, Digest] = {}
        skipped: tuple[str, ...] = ()
        for path, value in islice(reachable.walk(roots, _LONGEST_CONTAINER), _MOST_VALUES):
            # An optimizer's defaults share a tensor rate with its groups, and so follow it.
            if skips_defaults and issubclass(type(value), torch.optim.Optimizer):
                skipped += (f"{path}.defaults[",)
            if not path.startswith(skipped) and (digest := self._digest(value)) is not None:
                found.setdefault(path, digest)
            if issubclass(type(value), torch.Tensor):
                self._watch_gradient(path, value, found, hooks)
        return found

    def _watch_gradient(self, path: str, tensor: Any, found: dict[str, Digest], hook: bool) -> None:
        with private.no_torch_function():
            if not tensor.requires_grad:
                return
            # A backward pass inside the call leaves its result here.
            if tensor.is_leaf and tensor.grad is not None:
                found.setdefault(f"{path}.grad", self._tensor(tensor.grad))
            if hook and tensor not in self._hooked and not private.compiled_autograd.get():
                self._hooked[tensor] = True
                name = f"`{path}` from call {len(self.transcript.calls) + 1}"
                handle = tensor.register_hook(torch.compiler.disable(self._noting(name)))
                self._hooks.callback(handle.remove)

    def _noting(self, name: str) -> Callable[[Any], None]:
        def note(gradient: Any) -> None:
            if gradient is not None:
                with self._reading():
                    self.transcript.gradients.setdefault(name, []).append(self._tensor(gradient))

        return note

    def _digest(self, value: Any) -> Digest | None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if issubclass(kind, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return digests.of_array(value, str(value.dtype), value.shape)
        if kind in (bool, float, complex) or (kind is int and abs(value) < 2**63):
            return digests.of_array(value, kind.__name__, None)
        if kind in (str, bytes, int):
            return repr(value)
        if base := next((each for each in reachable.CONTAINERS if issubclass(kind, each)), None):
            return f"a {kind.__name__} of {base.__len__(value)}"
        return None if callable(value) else describe(value)

    def _tensor(self, tensor: Any) -> Digest:
        with private.no_torch_function(), private.no_dispatch_modes():
            if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
                return "a tensor with no data"
            if tensor.numel() <= _LARGE or tensor.is_inference():
                return _of_tensor(tensor)
            version, known = self._large.get(tensor, (None, None))
            if version != private.version_of(tensor):
                known = _of_tensor(tensor)
                self._large[tensor] = private.version_of(tensor), known
            return known  # type: ignore[no-any-return]


def _of_tensor(tensor: Any) -> Digest:
    plain = tensor.detach()
    if plain.is_nested:
        plain = torch.cat([each.flatten() for each in plain.unbind()])
    while hasattr(plain, "__tensor_flatten__"):
        inner = (getattr(plain, name) for name in plain.__tensor_flatten__()[0])
        plain = torch.cat([each.flatten().double() for each in inner if torch.is_tensor(each)])
    plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    is_narrow = plain.is_floating_point() and plain.element_size() < 4
    array = (plain.float() if is_narrow else plain).numpy(force=True)
    return digests.of_array(array, dtype_name(tensor.dtype), tuple(plain.shape))


def _positional_names(function: Any, count: int) -> tuple[str, ...]:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return (*names[:count], *(f"arg{n + 1}" for n in range(len(names), count)))


def _site(wrapper: FrameType, names: tuple[str, ...], given: dict[str, Any]) -> CallSite | None:
    """None where a library makes the call, since the arguments are then not the user's."""
    stack = (f for f in sources.frames(wrapper) if sources.is_users(f.f_code.co_filename))
    frame = next((f for f in stack if _is_callers(f)), None)
    if frame is None or not sources.is_editable(frame.f_code.co_filename):
        return None
    _, line, _, column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    arrays = {name for name, value in given.items() if issubclass(type(value), reachable.ARRAYS)}
    return CallSite((frame.f_code.co_filename, line or 0, column or 0), names, frozenset(arrays))


def _is_callers(frame: FrameType) -> bool:
    """A library's nested function is a decorator's wrapper, which only hands the arguments on."""
    code = frame.f_code
    return sources.is_editable(code.co_filename) or "<locals>" not in code.co_qualname
