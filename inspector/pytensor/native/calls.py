"""Records builds and calls. A sampler makes millions of calls, so a repeated hit is kept cheap."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from importlib import import_module
from typing import Any

from inspector.compat import pytensor as private
from inspector.errors import InspectorError
from inspector.model.compilation import Span
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.values import error_text
from inspector.pytensor import functions, reporting
from inspector.pytensor.functions import Function
from inspector.pytensor.native import entries, numba, recorded_lines
from inspector.pytensor.native.entries import Entries
from inspector.pytensor.native.numba import Signature


class _Thread(threading.local):
    #: True in a build or a call, where Ops such as `Scan` build and call functions of their own.
    is_inside = False
    #: Each run of the C compiler in the build that is under way.
    c_compiles: list[Span] | None = None
    #: The seconds that Numba has spent compiling or loading.
    numba_seconds = 0.0


_thread = _Thread()


def install(patches: Patches) -> None:
    with hub.contained("Timing PyTensor's C compiler"):
        patches.replace(private.compile_c, _timing_c)

    def time_numba() -> None:
        with hub.contained("Timing Numba"):
            patches.enter_context(_timing_numba())

    patches.when_imported("numba", time_numba)


def _timing_c(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def compile_cmodule(*args: Any, **kwargs: Any) -> Any:
        started = time.time()
        try:
            return original(*args, **kwargs)
        finally:
            if _thread.c_compiles is not None:
                _thread.c_compiles.append(Span("C compiler", started, time.time() - started))

    return compile_cmodule


def _timing_numba() -> Any:
    event = import_module("numba.core.event")

    class Listener(event.Listener):  # type: ignore[name-defined, misc]
        """Numba holds this lock, which is reentrant, while it compiles or reads its cache."""

        held = threading.local()

        def on_start(self, _: object) -> None:
            vars(self.held).setdefault("starts", []).append(time.perf_counter())

        def on_end(self, _: object) -> None:
            starts = vars(self.held).get("starts")
            if starts and (began := starts.pop()) and not starts:
                _thread.numba_seconds += time.perf_counter() - began

    return event.install_listener("numba:compiler_lock", Listener())


def is_outermost() -> bool:
    state = hub.local.state
    return not (_thread.is_inside or state.call or state.wrapper)


@contextmanager
def building() -> Iterator[list[Span]]:
    """Gives the runs of the C compiler in the block."""
    before = _thread.is_inside, _thread.c_compiles
    _thread.is_inside = True
    _thread.c_compiles = [] if _thread.c_compiles is None else _thread.c_compiles
    try:
        yield _thread.c_compiles
    finally:
        _thread.is_inside, _thread.c_compiles = before


def built(fn: Function, phases: list[Span], c_compiles: list[Span]) -> None:
    """It is kept at once, since its calls may all be made in other processes."""
    known = entries.of(fn)
    compilation = known.unused = entries.new_compilation(fn, functions.name_at_build(fn))
    for phase in phases:
        entries.add_phase(compilation, phase)
    if c_compiles:
        compilation.spans += c_compiles
        compilation.timings["C compiler"] = sum(each.seconds for each in c_compiles)
        compilation.timings["link"] -= compilation.timings["C compiler"]
    if known.backend == "c":
        compilation.disk_cache = "miss" if c_compiles else "hit"
    hub.keep(compilation)
    reporting.report(entries.findings(fn, compilation.id))


def call(original: Callable[..., Any], fn: Function, args: Any, kwargs: Any) -> Any:
    try:
        known = entries.of(fn)
        overloads = fn.vm.jit_fn.overloads if known.backend == "numba" else _ONLY
        count, expected = len(overloads), _expected(fn, overloads, args, kwargs)
    except Exception:
        with hub.contained("Recording a PyTensor call"):
            raise
        return original(fn, *args, **kwargs)
    thread, error = _thread, ""
    compiling = thread.numba_seconds
    thread.is_inside = True
    started, began = time.time(), time.perf_counter_ns()
    try:
        if count:
            return original(fn, *args, **kwargs)
        with hub.compiling(functions.name(fn)):
            return original(fn, *args, **kwargs)
    except BaseException as raised:
        error = error_text(raised)
        raise
    finally:
        took, thread.is_inside = time.perf_counter_ns() - began, False
        is_alike = (
            not error and len(overloads) == count and known.last_hit == (hub.journals, expected)
        )
        if is_alike and all(run.open for _, run in known.runs):
            for log, run in known.runs:
                log.repeat(run, took, int(started * 1e6))
        else:
            with hub.contained("Recording a PyTensor call"):
                jit = Span("numba", started, thread.numba_seconds - compiling)
                built = jit if len(overloads) > count else None
                _log(fn, known, expected, built, began, took, error)
                if not error:
                    recorded_lines.keep(fn, args, kwargs)


_ONLY: dict[Signature, None] = {(): None}


def _expected(
    fn: Function, overloads: dict[Signature, Any], args: Any, kwargs: Any
) -> Signature | None:
    """The signature that the call runs unless it compiles."""
    if len(overloads) < 2:
        return next(iter(overloads), None)
    # If the arguments are wrong, the call itself is about to say so.
    with suppress(InspectorError, ValueError):
        return numba.signature_of(functions.bind(fn, args, kwargs))
    return None


def _log(
    fn: Function,
    known: Entries,
    expected: Signature | None,
    jit: Span | None,
    began: int,
    took: int,
    error: str,
) -> None:
    opened, is_first = hub.OpenCall(functions.name(fn)), known.unused is not None
    earlier = entries.signatures(fn)
    signature = earlier.pop() if jit else expected and numba.unpacked(expected)
    if signature is not None:
        compilation = entries.compilation_for(fn, signature)
        if jit:
            entries.add_phase(compilation, jit)
            compilation.disk_cache = numba.disk_cache(fn, signature)
            if miss := numba.nearest(signature, earlier, functions.source_map(fn).inputs):
                compilation.causes = tuple(miss.causes)
                previous = known.by_signature.get(miss.entry)
                compilation.previous = previous.id if previous else None
        is_built_here = is_first and not hub.journals[-1].is_earlier(compilation)
        opened.built(compilation) if jit or is_built_here else opened.ran(compilation)
        reporting.report(entries.findings(fn, compilation.id))
    known.runs = [(journal.calls, run) for journal, run in hub.log(opened, began, took, error)]
    known.last_hit = None if error or signature is None else (hub.journals, signature)
