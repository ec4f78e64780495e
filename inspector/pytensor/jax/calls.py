"""Calls of a PyTensor function on JAX: whether each compiled, why, and into what."""

import inspect
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import jax

from inspector.compat.jax import cache_size
from inspector.errors import InspectorError
from inspector.model import Cause, Compilation, Stage
from inspector.model.cache_keys import HeldCache, HeldEntry, Key
from inspector.model.compilation import Detail
from inspector.observe import held_caches, hub
from inspector.observe.functions import closure_of
from inspector.observe.values import error_text
from inspector.pytensor import failures, functions, reporting
from inspector.pytensor.functions import Function
from inspector.pytensor.jax import signatures
from inspector.pytensor.jax import stages as jax_stages
from inspector.pytensor.jax.linker import way_round
from inspector.pytensor.jax.signatures import Signature
from inspector.pytensor.source_map import Mark

_UNREAD = "This text could not be read as nodes."
_PHASES = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "xla",
}

# By a function's `vm`: the compilation for each key that was seen while recording.
_entries: WeakKeyDictionary[Any, dict[Signature, Compilation]] = WeakKeyDictionary()
# By the same: a name for its cache, and the result of `jax.jit`, which knows the cache's size.
_caches: WeakKeyDictionary[Any, tuple[str, "weakref.ref[Any]"]] = WeakKeyDictionary()
_keys: WeakKeyDictionary[Compilation, Key] = WeakKeyDictionary()


@held_caches.reader
def _held(compilations: list[Compilation]) -> Iterator[HeldCache]:
    for vm, (name, function) in list(_caches.items()):
        seen = [each.id for each in compilations if each in _keys and _keys[each].cache == name]
        if seen and (alive := function()) is not None:
            size = cache_size(alive)
            known = list(_entries[vm].values()) if size else []
            entries = [
                HeldEntry(e.id, is_recorded=True) if e.id in seen else HeldEntry(e.id, key=_keys[e])
                for e in known
            ]
            present = {each.id for each in known}
            yield HeldCache(entries, [each for each in seen if each not in present], size)


def jitted(fn: Function) -> Any:
    """The result of `jax.jit`. If sizes are compiled in, the linker wraps it in a closure."""
    runner = getattr(fn.vm.jit_fn, "fn", fn.vm.jit_fn)
    enclosed = closure_of(runner).values() if inspect.isfunction(runner) else ()
    return next(each for each in (runner, *enclosed) if hasattr(each, "trace"))


def key_of(fn: Function, inputs: Sequence[Any]) -> Signature:
    return signatures.signature(inputs, fn.maker.linker.scalar_shape_inputs)


def known_keys(fn: Function) -> list[Signature]:
    """Our linker knows every key. Of a stock function, only those that were recorded are known."""
    return list(getattr(fn.vm.jit_fn, "seen", None) or _entries.get(fn.vm, ()))


def has_unseen_entries(fn: Function) -> bool:
    return not hasattr(fn.vm.jit_fn, "seen") and cache_size(jitted(fn)) > len(known_keys(fn))


def is_empty(fn: Function) -> bool:
    return not cache_size(jitted(fn))


def compilation_for(fn: Function, key: Signature) -> Compilation:
    entries = _entries.setdefault(fn.vm, {})
    if key not in entries or entries[key].dropped:
        entries[key] = _read(fn, key)
    return entries[key]


def _read(fn: Function, key: Signature) -> Compilation:
    """Tracing and lowering again come from JAX's caches, and compile nothing."""
    device = getattr(fn.vm.jit_fn, "device", None)
    platform = (device or jax.devices()[0]).platform
    name = functions.name(fn)
    compilation = Compilation(reporting.new_id("jax"), name, backend="jax", device=platform)
    compilation.generated = True
    source_map = functions.source_map(fn)
    source_map.add_to(compilation, {})
    guards = signatures.guards(key, source_map.inputs)
    compilation._add_step(lambda detail: detail.guards.extend(guards))
    cache, _ = _caches.setdefault(fn.vm, (compilation.id, weakref.ref(jitted(fn))))
    cells = signatures.described_key(key, source_map.inputs, cache)
    compilation._add_step(lambda detail: setattr(detail, "key", cells))
    _keys[compilation] = cells
    with hub.contained("JAX's stages"), jax.default_device(device) if device else nullcontext():
        traced = jitted(fn).trace(*signatures.stand_ins(key))
        sources = [
            node
            for argument, node in zip(key, source_map.inputs, strict=True)
            for _ in argument.arrays
        ]
        jaxpr = jax_stages.jaxpr_stage(traced.jaxpr, source_map, sources)
        text = jax_stages.without_data(traced.lower().as_text(debug_info=True), source_map)

        def add_stages(detail: Detail) -> None:
            detail.stages["jaxpr"] = jaxpr
            detail.stages["stablehlo"] = Stage("stablehlo", text, [], "mlir", note=_UNREAD)
            detail.stages["stablehlo"] = jax_stages.stablehlo_stage(text, jaxpr, source_map)

        hub.defer(compilation, "Reading StableHLO", add_stages)
    return compilation


@contextmanager
def _timings() -> Iterator[dict[str, float]]:
    """The compile phases that end on this thread. The outermost of each ends last."""
    timings: dict[str, float] = {}
    thread = threading.get_ident()

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event in _PHASES and threading.get_ident() == thread:
            timings[_PHASES[event]] = duration_secs

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield timings
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextmanager
def recorded(
    fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any], opened: hub.OpenCall
) -> Iterator[None]:
    """Fills in `opened` from the call that runs in the block."""
    key = None
    with ExitStack() as stack:
        with hub.contained("Recording JAX calls"):
            if candidate := _key_of_call(fn, args, kwargs):
                earlier, unseen = known_keys(fn), has_unseen_entries(fn)
                timings = stack.enter_context(_timings())
                texts: list[str] = []
                if candidate[0] not in earlier:
                    stack.enter_context(hub.compiling(functions.name(fn)))
                    if unseen:
                        texts = stack.enter_context(signatures.explanations())
                key = candidate[0]
        try:
            yield
        except Exception as error:
            if key is not None:
                with hub.contained("Explaining a failed JAX call"):
                    _failed(fn, opened, error)
            raise
    if key is None:
        return
    with hub.contained("Recording JAX calls"):
        if "xla" in timings:
            opened.built(_built(fn, key, earlier, texts if unseen else None, timings))
        else:
            opened.ran(compilation_for(fn, key))
        if note := reporting.generator_note(fn):
            hub.note(note)


def _key_of_call(fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Signature]:
    """Nothing if the arguments are wrong: the call itself is about to say so."""
    try:
        return [key_of(fn, functions.bind(fn, args, kwargs))]
    except (InspectorError, TypeError):
        return []


def _built(
    fn: Function,
    key: Signature,
    earlier: list[Signature],
    explanations: list[str] | None,
    timings: dict[str, float],
) -> Compilation:
    entries = _entries.setdefault(fn.vm, {})
    source_map = functions.source_map(fn)
    miss = signatures.nearest(key, earlier, source_map.inputs)
    previous, causes = (miss.entry, miss.causes) if miss else (None, [])
    if not earlier and explanations is not None:
        generated_name = functions.source_function(fn).__name__
        causes = signatures.explained(explanations, generated_name, source_map.variables)
    if not causes and (earlier or explanations is not None):
        reason = (
            "JAX's settings changed, or its caches were cleared"
            if earlier
            else "the entries that JAX compiled before this recording could not be read"
        )
        causes = [Cause.other(functions.name(fn), reason)]
    compilation = _read(fn, key)
    compilation.causes, compilation.timings = tuple(causes), dict(timings)
    compilation.seconds = sum(timings.values())
    compilation.started = time.time() - compilation.seconds
    compilation.previous = entries[previous].id if previous in entries else None
    entries[key] = compilation
    return compilation


def _failed(fn: Function, opened: hub.OpenCall, error: Exception) -> None:
    source_map, name = functions.source_map(fn), functions.name(fn)
    if isinstance(error, failures.GraphError):
        marks, fix, error.recorded = error.marks, error.remedy, True
    elif path := failures.raised_in(source_map, error):
        marks = {path: Mark("failed", failures.raises(error))}
        fix = way_round(source_map.applies[path], error)
    else:
        marks, fix = {}, None
    compilation = reporting.graphs_only(name, source_map, marks, error_text(error))
    opened.failed(compilation)
    reporting.report(reporting.findings(name, source_map, marks, compilation.id, fix))
