"""Records the builds and calls of PyTensor functions on the PyTorch and JAX linkers."""

import traceback
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from pytensor import __version__ as pytensor_version
from pytensor.compile.sharedvalue import SharedVariable

from inspector.linkers import accounts, failures, functions, history
from inspector.linkers.functions import Function
from inspector.linkers.graphs import Graph
from inspector.linkers.portrait import Mark, Path, paint
from inspector.linkers.retelling import Retelling
from inspector.model import Compilation
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private
from inspector.observe.values import error_text

_call = Private("pytensor.compile.executor", "Function.__call__")
_rewrite = Private("pytensor.compile.maker", "FunctionMaker.prepare_fgraph")
_link = Private("pytensor.compile.maker", "FunctionMaker.create")

# By generated function: what shows its graph when torch compiled none of it.
_uncompiled: WeakKeyDictionary[Any, Compilation] = WeakKeyDictionary()


def install(patches: Patches) -> None:
    for journal in hub.journals:
        journal.environment["pytensor"] = str(pytensor_version)
    with hub.contained("Recording PyTensor calls"):
        patches.replace(_call, _recording_calls)
    with hub.contained("Recording failed PyTensor builds"):
        patches.replace(_link, _recording_builds)
    with hub.contained("Following the rewrites of stock PyTensor modes"):
        maker, name = _rewrite.locate()
        # `Patches.replace` would put the static method back as a plain function.
        original = vars(maker)[name]
        patches.callback(setattr, maker, name, original)
        setattr(maker, name, staticmethod(_following_rewrites(_rewrite.get())))


def _following_rewrites(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def prepare_fgraph(
        inputs: Any, outputs: Any, additional_outputs: Any, fgraph: Any, mode: Any, profile: Any
    ) -> None:
        if hub.listening() and functions.target_of(mode.linker):
            history.begin(fgraph)
        try:
            original(inputs, outputs, additional_outputs, fgraph, mode, profile)
        finally:
            history.end(fgraph)

    return prepare_fgraph


def _recording_builds(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def create(maker: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            fn = original(maker, *args, **kwargs)
        except Exception as error:
            if hub.listening() and functions.target_of(maker.linker):
                with hub.contained("Recording a failed PyTensor build"):
                    _failed_build(maker, error)
            raise
        if hub.listening() and functions.target_of(maker.linker) == "jax":
            with hub.contained("Noting copied random generators"):
                if note := accounts.generator_note(fn):
                    hub.note(note)
        return fn

    return create


def _failed_build(maker: Any, error: Exception) -> None:
    fgraph = maker.fgraph
    explicit = [each for each in fgraph.inputs if not isinstance(each, SharedVariable)]
    name = maker.name or functions.nameless(explicit)
    on_torch = functions.target_of(maker.linker) == "torch"
    if isinstance(error, failures.GraphError):
        marks, error.recorded = error.marks, True
    elif on_torch:
        from inspector.linkers.torch_code import convert_alone

        marks = failures.unconvertible(Graph.of(fgraph), convert_alone)
    else:
        from inspector.linkers.jax_linker import convert_alone

        marks = failures.unconvertible(Graph.of(fgraph), convert_alone)
    portrait = paint(fgraph)
    compilation = accounts.graphs_only(name, portrait, marks, error_text(error))
    opened = hub.OpenCall(name)
    opened.failed(compilation)
    hub.log(opened, 0, error_text(error))
    fix = failures.FALLBACK_ADVICE if on_torch else ""
    accounts.report(accounts.findings(name, portrait, marks, compilation.id, fix))


def _recording_calls(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def __call__(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        target = functions.target_of(fn.maker.linker)
        if target is None or not hub.listening():
            return original(fn, *args, **kwargs)
        if target == "jax":
            from inspector.linkers.jax_calls import recorded

            with hub.call(functions.name(fn)) as opened, recorded(fn, args, kwargs, opened):
                return original(fn, *args, **kwargs)
        with hub.call(functions.name(fn), Retelling(fn)) as opened:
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
            _uncompiled[function] = accounts.graphs_only(name, functions.portrait(fn), marks)
        opened.failed(_uncompiled[function])
    if marks:
        _report(fn, marks, opened.compilations[0])


def _failed_call(fn: Function, opened: hub.OpenCall, error: Exception) -> None:
    marks: Mapping[Path, Mark] = {}
    fix = accounts.advice_in(error)
    if isinstance(error, failures.GraphError):
        marks, error.recorded = error.marks, True
    elif not any(f.f_code is fn.vm.__code__ for f, _ in traceback.walk_tb(error.__traceback__)):
        return  # The arguments were refused before the graph ran.
    elif not functions.is_ours(fn):
        from inspector.linkers.torch_stock import find_fault

        if fault := find_fault(fn, [cell[0] for cell in fn.vm.inputs], error):
            marks = {fault.path: Mark("failed", fault.note)}
            fix = failures.FALLBACK_ADVICE if fault.avoidable else ""
    portrait = functions.portrait(fn)
    if not opened.compilations:
        known = functions.fallbacks(fn)
        opened.failed(accounts.graphs_only(functions.name(fn), portrait, known, error_text(error)))
    for compilation in opened.compilations:
        if compilation.function == functions.name(fn):
            if not compilation.generated:
                # Dynamo hands over only the compiles that gave a graph.
                Retelling(fn).adopt(compilation)
            portrait.mark(compilation, marks)
    _report(fn, marks, opened.compilations[-1], fix)


def _report(fn: Function, marks: Mapping[Path, Mark], shown: Compilation, fix: str = "") -> None:
    name, portrait = functions.name(fn), functions.portrait(fn)
    accounts.report(accounts.findings(name, portrait, marks, shown.id, fix))
