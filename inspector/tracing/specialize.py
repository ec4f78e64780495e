"""`jit`: trace, compile, and cache under a key that can be read."""

import itertools
import time
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, update_wrapper
from types import MethodType
from typing import Any

import torch

from inspector import devices
from inspector.causes.misses import Miss, nearest
from inspector.compat.torch import private
from inspector.errors import InspectorError
from inspector.model import Cause, CauseKind, Compilation, Described, Journal
from inspector.model.cache_keys import HeldCache, HeldEntry, Key, numbered
from inspector.model.cache_table import CacheRow, CacheTable
from inspector.observe import held_caches, hub
from inspector.observe.privacy import environment_read_once
from inspector.observe.values import describe, error_text
from inspector.ops.writes import storage_of
from inspector.settings import settings
from inspector.tracing import backends, key_cells, keys, recorder
from inspector.tracing.arguments import (
    Arguments,
    Signature,
    function_name,
    modules_of,
    require_callable,
)
from inspector.tracing.jit_records import (
    add_guards,
    describe_trace,
    loop_nest,
    new_compilation,
    observing,
)
from inspector.tracing.reads import Reads
from inspector.tracing.recorder import Traced
from inspector.tracing.transforms import as_traced, decomposition_table, transform, written_inputs

#: How many specializations a function keeps. The one unused for longest goes first.
CACHE_SIZE = 64

_functions = itertools.count()


class SpecializationWarning(UserWarning):
    """A `jit` function compiled again."""


def jit(
    fn: Callable[..., Any],
    /,
    *,
    static_argnums: int | Iterable[int] | None = (),
    skip_specialization: bool = False,
    decompose: bool | Mapping[Any, Callable[..., Any]] = False,
    backend: str | backends.Backend = "inductor",
    device: "str | torch.device | None" = None,
) -> "Specialized":
    """Traces and compiles a function behind a cache whose keys you can read.

    The function is compiled once for each combination of shapes, dtypes and other argument values,
    and again if a global or an attribute that it read changes.

    Args:
        fn: The function or module.
        static_argnums: The positions of arguments that are compared whole, by hash and equality,
            and never flattened. They cannot be tensors.
        skip_specialization: Run the first cache entry for every call, without a lookup. A call that
            would have missed the cache then gives a wrong result or reads out of bounds.
        decompose: As for `trace`.
        backend: A name from `torch.compiler.list_backends()`, or a backend function.
        device: Copy the inputs to this device, and copy writes back. Results stay on the device.
            The default is `%config Inspector.device`; if that is not set, nothing moves.

    Returns:
        The compiled function. `peek`, `would_recompile` and `check` accept it.
    """
    require_callable(fn, "jit")
    fn = private.uncompiled_module(fn)
    signature = Signature(fn)
    placed = device is not None or settings.device
    options = Options(
        _static_names(static_argnums, signature),
        bool(skip_specialization),
        decomposition_table(decompose),
        backends.find(backend),
        backend if isinstance(backend, str) else function_name(backend),
        devices.resolve(device) if placed else None,
    )
    return Specialized(fn, options)


def _static_names(numbers: Any, signature: Signature) -> frozenset[str]:
    names = set()
    count = len(signature.positional)
    for number in (
        numbers if isinstance(numbers, Iterable) else [] if numbers is None else [numbers]
    ):
        if type(number) is not int:
            raise InspectorError(f"static_argnums takes positions, but got {describe(number)}.")
        if not -count <= number < count and (number < 0 or signature.rest is None):
            raise InspectorError(
                f"static_argnums has {number}, but the function has {count} positional parameters."
            )
        names.add(signature.name(number + count if number < 0 else number))
    return frozenset(names)


@dataclass(frozen=True, slots=True)
class Options:
    static: frozenset[str]
    skip_specialization: bool
    table: dict[Any, Callable[..., Any]]
    backend: backends.Backend
    backend_name: str
    device: torch.device | None


@dataclass(eq=False)
class _Entry:
    key: keys.Key
    traced: Traced
    compiled: Callable[..., Any]
    compilation: Compilation
    code: Callable[[], str]
    number: int
    #: For each input: its name in a call, what finds it where the code read it, or else itself.
    sources: list[str | Callable[[], Any] | torch.Tensor]
    reads: Reads
    #: What the tensors among `sources` were like.
    captured: keys.Key
    written: list[int]
    keys_offsets: bool
    hits: int = 0
    #: The key as it is shown, and as a recording may keep it.
    cells: Key = field(default_factory=Key)
    recorded: Key = field(default_factory=Key)

    @cached_property
    def token(self) -> object:
        return frozenset(self.key.items())

    def captured_now(self) -> keys.Key:
        held = zip(self.traced.names, self.sources, strict=True)
        return {n: keys.tensor_field(n, t) for n, t in held if isinstance(t, torch.Tensor)}

    def differences(self, key: keys.Key, named: Mapping[str, Any]) -> list[Cause]:
        key = keys.with_offsets(key, named) if self.keys_offsets else key
        was, now = self.reads.changes()
        return keys.differences(was | self.captured | self.key, now | self.captured_now() | key)

    def serves(self, tokens: Collection[object]) -> bool:
        return self.token in tokens and self.reads.hold() and self.captured == self.captured_now()


_every: "weakref.WeakSet[Specialized]" = weakref.WeakSet()


@contextmanager
def caches_set_aside() -> Iterator[None]:
    """Inside, no `jit` function has an entry. Those that it gains are dropped at the end."""
    held = {each: each._entries for each in list(_every)}
    try:
        for each in held:
            each._entries = OrderedDict()
        yield
    finally:
        for each in list(_every):
            each._entries = held.get(each, OrderedDict())


@held_caches.reader
def _held(compilations: list[Compilation]) -> Iterator[HeldCache]:
    recorded: dict[str, list[str]] = {}
    for each in compilations:
        if not each.error:
            recorded.setdefault(each.id.partition("/")[0], []).append(each.id)
    for function in list(_every):
        if seen := recorded.get(f"jit{function._id}"):
            held = {
                each.compilation.id: each for each in reversed(list(function._entries.values()))
            }
            entries = [
                HeldEntry(name, is_recorded=True)
                if name in seen
                else HeldEntry(name, key=e.recorded)
                for name, e in held.items()
            ]
            gone = [name for name in seen if name not in held]
            yield HeldCache(entries, gone, len(held), CACHE_SIZE, len(held))


class Specialized:
    """What `jit` returns. The cache is this object's own, and goes when it does."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        update_wrapper(self, fn, updated=())
        self._fn = fn
        self._options = options
        self._name = function_name(fn)
        self._signature = Signature(fn)
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._id = next(_functions)
        self._numbers = itertools.count()
        _every.add(self)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return repr(self._cache_table())

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return self._cache_table()._repr_mimebundle_(**options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or recorder.is_tracing():
            return self._fn(*args, **kwargs)
        with hub.call(self._name) as call:
            arguments = Arguments(self._signature, args, kwargs, self._options.static)
            # The modes on the stack are in the key, and what they do is in the graph.
            with private.no_torch_function():
                state, key, entry = self._look_up(arguments)
            if entry is None:
                entry = self._build(key, arguments, state, call)
            else:
                entry.hits += 1
                if not self._options.skip_specialization:
                    with recorder.lock:
                        self._keep(entry)
                call.ran(entry.compilation)
            with as_traced():
                return self._run(entry, {**state, **arguments.leaves})

    def _look_up(
        self, arguments: Arguments
    ) -> tuple[dict[str, torch.Tensor], keys.Key, _Entry | None]:
        """The tensors of the call's modules, its key, and the entry that fits it."""
        modules = modules_of(self._fn, arguments)
        state = keys.module_tensors(modules)
        if self._options.skip_specialization and self._entries:
            return state, {}, next(iter(self._entries.values()))
        key = keys.make_key(arguments, self._options.static, modules, state, self._options.device)
        # Leaving out an argument is the same call as passing its default.
        for name, default in self._signature.defaults.items():
            if name not in arguments.given and isinstance(default, int | float | str | None):
                key[name] = keys.value_field(name, default)
        order = tuple(name for name in arguments.keywords if not self._signature.declares(name))
        if len(order) > 1:
            key["the order of keywords"] = keys.Setting(
                CauseKind.CONTAINER, Described(", ".join(order))
            )
        recent, tokens = list(reversed(self._entries.values())), {frozenset(key.items())}
        if any(each.keys_offsets for each in recent):
            tokens.add(frozenset(keys.with_offsets(key, {**state, **arguments.leaves}).items()))
        return state, key, next((each for each in recent if each.serves(tokens)), None)

    def _keep(self, entry: _Entry) -> None:
        self._entries[entry.number] = entry
        self._entries.move_to_end(entry.number)
        if len(self._entries) > CACHE_SIZE:
            self._entries.popitem(last=False)

    def _nearest(self, key: keys.Key, named: Mapping[str, Any]) -> Miss[_Entry] | None:
        recent = reversed(list(self._entries.values()))
        return nearest(Miss(entry, entry.differences(key, named)) for entry in recent)

    def _build(
        self, key: keys.Key, arguments: Arguments, state: Mapping[str, Any], call: hub.OpenCall
    ) -> _Entry:
        number = next(self._numbers)
        compilation = new_compilation(f"jit{self._id}/{number}", self._fn)
        compilation.backend = self._options.backend_name
        if miss := self._nearest(key, {**state, **arguments.leaves}):
            compilation.previous, compilation.causes = miss.entry.compilation.id, (*miss.causes,)
            told = "; ".join(map(str, miss.causes))
            warnings.warn(f"{self._name} is specialized again: {told}", SpecializationWarning, 3)
        began, compilation.started = time.perf_counter(), time.time()
        try:
            with hub.compiling(self._name), recorder.lock:
                entry = self._compile(key, arguments, state, compilation, number)
                self._keep(entry)
        except Exception as error:
            compilation.error = error_text(error)
            call.failed(compilation)
            raise
        finally:
            compilation.seconds = time.perf_counter() - began
        call.built(compilation)
        return entry

    def _compile(
        self,
        key: keys.Key,
        arguments: Arguments,
        state: Mapping[str, Any],
        compilation: Compilation,
        number: int,
    ) -> _Entry:
        options = self._options
        began = time.perf_counter()
        with hub.muted():
            traced = recorder.record(self._fn, arguments, to_run=True, device=options.device)
            assert traced.effects is not None
            with private.no_torch_function():
                reads = Reads(traced.effects, traced.used, set(map(id, state.values())))
            traced.effects, written = None, list(written_inputs(traced))
            if options.table:
                traced = transform(traced, options.table, functionalize=False)
        traced = backends.runnable(traced)
        compilation.timings["tracing"] = time.perf_counter() - began
        owned = {id(tensor): name for name, tensor in reversed(list(state.items()))}
        sources: list[Any] = list(recorder.distinct_tensors(arguments))
        found = reads.finders | owned
        sources += [found.get(id(each), each) for each in traced.captured]
        compiled, note = traced.module.forward, ""
        with as_traced():
            given = _gather(sources, {**state, **arguments.leaves})
            inputs = self._place(given, written, traced.names)
            compilation.device = ", ".join(sorted({str(each.device) for each in inputs}))
            if "meta" in (compilation.device, str(options.device)):
                note = "On the meta device there is no data, so no code is generated."
            elif _overlap(inputs, written) is not None:
                note = "A written tensor shares memory with another, so this graph runs as traced."
            elif reason := backends.why_not_compiled(traced, inputs):
                note = f"{reason}, so this graph runs as traced."
            with observing(compilation, traced.module) as artifacts:
                describe_trace(compilation, artifacts, traced, note)
                if not note:
                    with hub.muted(keeps_passes=True):
                        compiled = backends.compile_graph(options.backend, traced, inputs)
        compilation.timings["backend"] = (
            time.perf_counter() - began - compilation.timings["tracing"]
        )
        # A module's tensors are looked up at each call, and must be free to go when replaced.
        traced = replace(traced, captured=[])
        code = partial(loop_nest, artifacts)
        offsets = traced.reads_offsets or backends.addresses_storage(traced)
        if offsets:
            key = keys.with_offsets(key, {**state, **arguments.leaves})
        entry = _Entry(
            key, traced, compiled, compilation, code, number, sources, reads, {}, written, offsets
        )
        entry.captured = entry.captured_now()
        with hub.contained("Describing a key"), private.no_torch_function():
            self._describe(entry, arguments)
        return entry

    def _describe(self, entry: _Entry, arguments: Arguments) -> None:
        with environment_read_once():
            cells = key_cells.described(entry.key, arguments.leaves)
            read = entry.reads.fields(cells.cells)
            earlier = (each.cells for each in self._oldest_first())
            cells = key_cells.steadied(cells, entry.key, earlier, read)
            entry.cells = key_cells.labelled(cells, entry.key, read)
            cells.cache, cells.is_unchecked = f"jit{self._id}", self._options.skip_specialization
            entry.recorded = key_cells.for_recording(cells, entry.key, read)
        add_guards(entry.compilation, entry.key, entry.recorded)

    def _place(
        self, given: list[torch.Tensor], written: Sequence[int], names: Sequence[str]
    ) -> list[torch.Tensor]:
        device = self._options.device
        if device is None or all(each.device == device for each in given):
            return given
        shared = _overlap(given, [index for index in written if given[index].device != device])
        if shared is not None and device.type != "meta":
            raise InspectorError(
                f"{self._name} writes `{names[shared]}`, which shares memory with another tensor; "
                f"their copies on {device} would not. Move them to {device} before the call."
            )
        return [devices.move(each, device) for each in given]

    def _run(self, entry: _Entry, named: Mapping[str, Any]) -> Any:
        given = _gather(entry.sources, named)
        inputs = self._place(given, entry.written, entry.traced.names)
        # A backend takes its inputs to be apart. The traced graph is right however they overlap.
        apart = _overlap(inputs, entry.written) is None
        outputs = (entry.compiled if apart else entry.traced.module.forward)(*inputs)
        for index in entry.written:
            original, moved = given[index], inputs[index]
            if moved is not original and not moved.is_meta:
                tracked = torch.is_grad_enabled() and not (
                    original.is_leaf and original.requires_grad
                )
                with torch.set_grad_enabled(tracked):
                    original.copy_(moved)
        return entry.traced.result(outputs)

    def _oldest_first(self) -> list[_Entry]:
        return sorted(self._entries.values(), key=lambda entry: entry.number)

    def _peek(self) -> Journal:
        compilations = [entry.compilation for entry in self._oldest_first()]
        return Journal(compilations=compilations, origin="peek")

    def _cache_table(self) -> CacheTable:
        held = self._oldest_first()
        changed = {name for each in held for key in each.reads.changes() for name in key}
        reads = (key_cells.described(each.reads.fields(changed)) for each in held)
        cells = numbered(
            [
                Key("", read.cells | each.cells.cells, read.identities | each.cells.identities)
                for read, each in zip(reads, held, strict=True)
            ]
        )
        rows = [CacheRow(row, e.hits, e.code()) for row, e in zip(cells, held, strict=True)]
        return CacheTable(self._name, rows)

    def _cached_only(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call that leaves the cache as it is: a miss runs eagerly."""
        arguments = Arguments(self._signature, args, kwargs, self._options.static)
        state, _, entry = self._look_up(arguments)
        if entry is None:
            return self._fn(*args, **kwargs)
        with as_traced():
            return self._run(entry, {**state, **arguments.leaves})

    def _would_recompile(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Cause]:
        arguments = Arguments(self._signature, args, kwargs, self._options.static)
        with private.no_torch_function():
            state, key, entry = self._look_up(arguments)
            if entry is not None:
                return []
            miss = self._nearest(key, {**state, **arguments.leaves})
            return (miss and miss.causes) or [Cause.unknown(self._name, "nothing is compiled yet")]


def _gather(sources: Sequence[Any], named: Mapping[str, Any]) -> list[torch.Tensor]:
    tensors = [named.get(e) if isinstance(e, str) else e() if callable(e) else e for e in sources]
    for source, tensor in zip(sources, tensors, strict=True):
        if not isinstance(tensor, torch.Tensor):
            raise InspectorError(
                f"With skip_specialization, `{source}` must be a tensor, as in the first call."
            )
    return tensors


def _overlap(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> int | None:
    """The position of a written tensor that shares memory with another one."""
    storages = [storage_of(each) for each in tensors] if written else []
    return next((index for index in written if storages.count(storages[index]) > 1), None)
