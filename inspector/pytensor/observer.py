"""Records the builds and calls of PyTensor functions."""

import time
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from pytensor import __version__ as pytensor_version
from pytensor.compile.sharedvalue import SharedVariable

from inspector.analysis.remedies.base import Remedy
from inspector.analysis.remedies.others import AllowFallback, BypassConversion, FallBackOnTorch
from inspector.compat import pytensor as private
from inspector.model import Compilation
from inspector.model.compilation import Span
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.observe.values import error_text
from inspector.pytensor import failures, functions, history, lineage, reporting, samplers
from inspector.pytensor.functions import Function
from inspector.pytensor.graphs import Graph
from inspector.pytensor.native import calls as native
from inspector.pytensor.source_map import Mark, Path, map_source
from inspector.pytensor.translation import Translator

# By generated function: what shows its graph when torch compiled none of it.
_uncompiled: WeakKeyDictionary[Any, Compilation] = WeakKeyDictionary()
# By graph: when it was rewritten, until it is linked.
_rewrites: WeakKeyDictionary[Any, Span] = WeakKeyDictionary()


def install(patches: Patches) -> None:
    for journal in hub.journals:
        journal.environment["pytensor"] = str(pytensor_version)
    lineage.install(patches)
    native.install(patches)
    patches.when_imported("pymc", lambda: samplers.install(patches))
    with hub.contained("Recording PyTensor calls"):
        patches.replace(private.call, _recording_calls)
        patches.when_imported("torch._dynamo", _hide_calls)
    with hub.contained("Recording PyTensor builds"):
        patches.replace(private.link, _recording_builds)
    with hub.contained("Following the rewrites of stock PyTensor modes"):
        maker, name = private.rewrite.locate()
        # `Patches.replace` would put the static method back as a plain function.
        original = vars(maker)[name]
        patches.callback(setattr, maker, name, original)
        setattr(maker, name, staticmethod(_following_rewrites(private.rewrite.get())))


def _hide_calls() -> None:
    from inspector.compat.torch.private import pass_over

    with hub.contained("Hiding inspector's hook from dynamo"):
        stand_in = private.call.get()
        pass_over(stand_in, stand_in.__wrapped__)


def _following_rewrites(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def prepare_fgraph(
        inputs: Any, outputs: Any, additional_outputs: Any, fgraph: Any, mode: Any, profile: Any
    ) -> None:
        if hub.listening() and (functions.target_of(mode.linker) or native.is_outermost()):
            history.begin(fgraph)
        started = time.time()
        try:
            with native.building():
                original(inputs, outputs, additional_outputs, fgraph, mode, profile)
            _rewrites[fgraph] = Span("rewrite", started, time.time() - started)
        finally:
            history.end(fgraph)

    return prepare_fgraph


def _recording_builds(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def create(maker: Any, *args: Any, **kwargs: Any) -> Any:
        started = time.time()
        try:
            with native.building() as c_compiles:
                fn = original(maker, *args, **kwargs)
        except Exception as error:
            if hub.listening() and functions.target_of(maker.linker):
                with hub.contained("Recording a failed PyTensor build"):
                    _failed_build(maker, error)
            raise
        link = Span("link", started, time.time() - started)
        if hub.listening():
            with hub.contained("Recording a PyTensor build"):
                functions.note_purpose(fn)
                target = functions.target_of(maker.linker)
                if target == "jax" and (note := reporting.generator_note(fn)):
                    hub.note(note)
                elif target is None and native.is_outermost():
                    phases = filter(None, [_rewrites.pop(maker.fgraph, None), link])
                    native.built(fn, list(phases), c_compiles)
        return fn

    return create


def _failed_build(maker: Any, error: Exception) -> None:
    fgraph = maker.fgraph
    explicit = [each for each in fgraph.inputs if not isinstance(each, SharedVariable)]
    name = functions.given_name(maker) or functions.nameless(explicit)
    on_torch = functions.target_of(maker.linker) == "torch"
    if isinstance(error, failures.GraphError):
        marks, error.recorded = error.marks, True
    elif on_torch:
        from inspector.pytensor.torch.code import stock_conversion

        marks = failures.unconvertible(Graph.of(fgraph), stock_conversion)
    else:
        from inspector.pytensor.jax.linker import convert_alone

        marks = failures.unconvertible(Graph.of(fgraph), convert_alone)
    source_map = map_source(fgraph)
    compilation = reporting.graphs_only(name, source_map, marks, error_text(error))
    opened = hub.OpenCall(name)
    opened.failed(compilation)
    hub.log(opened, time.perf_counter_ns(), 0, error_text(error))
    fix = (AllowFallback if on_torch else FallBackOnTorch)(name)
    reporting.report(reporting.findings(name, source_map, marks, compilation.id, fix))


def _recording_calls(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def __call__(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        state = hub.local.state
        # Inside a compiled call, dynamo would compile any function of ours that ran here.
        if state.wrapper is not None or state.muted or not hub.journals:
            return original(fn, *args, **kwargs)
        target = functions.target_of(fn.maker.linker)
        if target is None and not native.is_outermost():
            return original(fn, *args, **kwargs)
        if target is None:
            return native.call(original, fn, args, kwargs)
        if target == "jax":
            from inspector.pytensor.jax.calls import recorded

            with hub.call(functions.name(fn)) as opened, recorded(fn, args, kwargs, opened):
                return original(fn, *args, **kwargs)
        with hub.call(functions.name(fn), Translator(fn)) as opened:
            try:
                result = original(fn, *args, **kwargs)
            except Exception as error:
                with hub.contained("Explaining a failed PyTensor call"):
                    _failed_call(fn, opened, error)
                raise
            if not opened.compilations or functions.fallbacks(fn):
                with hub.contained("Recording a PyTensor call"):
                    _finished_call(fn, opened)
            return result

    return __call__


def _finished_call(fn: Function, opened: hub.OpenCall) -> None:
    name, marks = functions.name(fn), functions.fallbacks(fn)
    if not opened.compilations:
        function = functions.source_function(fn)
        if function not in _uncompiled or _uncompiled[function].dropped:
            _uncompiled[function] = reporting.graphs_only(name, functions.source_map(fn), marks)
        opened.failed(_uncompiled[function])
    if marks:
        _report(fn, marks, opened.compilations[0])


def _failed_call(fn: Function, opened: hub.OpenCall, error: Exception) -> None:
    marks: Mapping[Path, Mark] = {}
    fix: Remedy | None = None
    if isinstance(error, failures.GraphError):
        marks, fix, error.recorded = error.marks, error.remedy, True
    elif sources.lines_of(fn.vm.__code__).isdisjoint(sources.passed_through(error)):
        return  # The arguments were refused before the graph ran.
    elif not functions.is_ours(fn):
        from inspector.pytensor.torch.stock import find_fault

        if fault := find_fault(fn, [cell[0] for cell in fn.vm.inputs], error):
            marks = {fault.path: Mark("failed", fault.note)}
            fix = BypassConversion(functions.name(fn)) if fault.avoidable else None
    source_map = functions.source_map(fn)
    if not opened.compilations:
        known = functions.fallbacks(fn)
        opened.failed(
            reporting.graphs_only(functions.name(fn), source_map, known, error_text(error))
        )
    for compilation in opened.compilations:
        if compilation.function == functions.name(fn):
            if not compilation.generated:
                # Dynamo hands over only the compiles that gave a graph.
                Translator(fn).adopt(compilation)
            source_map.mark(compilation, marks)
    _report(fn, marks, opened.compilations[-1], fix)


def _report(
    fn: Function, marks: Mapping[Path, Mark], shown: Compilation, fix: Remedy | None = None
) -> None:
    name, source_map = functions.name(fn), functions.source_map(fn)
    reporting.report(reporting.findings(name, source_map, marks, shown.id, fix))
