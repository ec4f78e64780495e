"""Records `torch.export` and AOTInductor, each run as one call that compiles."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import count
from typing import Any

from inspector.compat.torch import exports, graphs
from inspector.dynamo import capture
from inspector.model import Compilation, Span
from inspector.model.compilation import AOT_INDUCTOR, EXPORT
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.events import Event
from inspector.torch_trace.exports import PROGRAM, Export

_FEATURE = "Recording exports"
_serials = count()


def install_export(patches: Patches) -> None:
    patches.replace(exports.export, _recording_export)


def install_aot(patches: Patches) -> None:
    patches.replace(exports.aot_compile, _recording_aot)


def _recording_export(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def export(mod: Any, args: Any, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        if not hub.listening():
            return original(mod, args, kwargs, *more, **options)
        with _recorded(f"export({type(mod).__name__})", EXPORT) as run:
            with hub.contained(_FEATURE):
                run.artifacts.aliases = exports.input_aliases(mod, args, kwargs)
            program = original(mod, args, kwargs, *more, **options)
            with hub.contained(_FEATURE):
                run.take(Event(PROGRAM, None, str(program), time.time()))
                graphs.snapshot(run.artifacts, "dynamo", program.graph_module)
        return program

    return export


def _recording_aot(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def compile_fx_aot(model_: Any, *args: Any, **kwargs: Any) -> Any:
        if not hub.listening():
            return original(model_, *args, **kwargs)
        with _recorded("AOTInductor", AOT_INDUCTOR) as run:
            with hub.contained(_FEATURE):
                graphs.snapshot(run.artifacts, "dynamo", model_)
            return original(model_, *args, **kwargs)

    return compile_fx_aot


@contextmanager
def _recorded(function: str, backend: str) -> Iterator[Export]:
    """What dynamo compiles inside is part of the export, and so is muted."""
    compilation = Compilation(f"{backend}/{next(_serials)}", function, backend=backend)
    compilation.started, compilation.dispatches_unseen = time.time(), True
    run, thread = Export(compilation, Artifacts(), exports.file_of), threading.get_ident()
    capture.add_live_steps(run.compile)

    def receive(event: Event) -> None:
        if threading.get_ident() == thread:
            run.take(event)
            capture.snapshot(run.compile, event)

    with hub.call(function) as call:
        try:
            with hub.compiling(function), hub.muted(), ExitStack() as listening:
                with hub.contained(_FEATURE):
                    listening.enter_context(capture.listen(receive))
                yield run
        except BaseException as error:
            with hub.contained(_FEATURE):
                _fail(run, error)
            raise
        finally:
            with hub.contained(_FEATURE):
                _finish(run)
                call.built(compilation)


def _fail(run: Export, error: BaseException) -> None:
    line = sources.editable_frame(sources.passed_through(error))
    at = sources.locate(*line) if line and sources.is_users(line[0]) else None
    run.fail(type(error).__name__, str(error), "".join(traceback.format_exception(error)), at)


def _finish(run: Export) -> None:
    compilation = run.compilation
    run.finish(time.time())
    compilation.spans.append(Span(compilation.backend, compilation.started, compilation.seconds))
    if compilation.failure and compilation.failure.location:
        run.artifacts.keep_sources({compilation.failure.location.file})
