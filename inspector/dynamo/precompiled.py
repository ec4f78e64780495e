"""Calls of a function from `aot_compile`, which has one graph and never passes through dynamo."""

from collections.abc import Callable
from itertools import count
from typing import Any

from inspector.analysis.remedies.errors import PrecompileForInputs
from inspector.compat.torch import precompiled, private
from inspector.model import Compilation
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.torch_trace.parsers.reasons import parse_reason

FEATURE = "Recording precompiled functions"
_serials = count()


def install(patches: Patches) -> None:
    patches.when_imported(precompiled.MODULE, lambda: _install(patches))


def _install(patches: Patches) -> None:
    with hub.contained(FEATURE):
        patches.replace(precompiled.call, _recording)


def _recording(original: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[object, Compilation] = {}

    def __call__(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not hub.listening() or hub.current():
            return original(function, *args, **kwargs)
        code = precompiled.code_of(function)
        if id(code) not in known:
            known[id(code)] = Compilation(
                f"precompiled/{next(_serials)}",
                code.co_qualname.rpartition("<locals>.")[2],
                location=sources.locate(code.co_filename, code.co_firstlineno),
                dispatches_unseen=True,
            )
        compilation = known[id(code)]
        with hub.call(compilation.function) as call:
            try:
                result = original(function, *args, **kwargs)
            except RuntimeError as error:
                with hub.contained(FEATURE):
                    _explain(error, call, compilation)
                raise
            call.ran(compilation)
            return result

    private.skip_code(__call__.__code__)
    return __call__


def _explain(error: RuntimeError, call: hub.OpenCall, compilation: Compilation) -> None:
    if reason := precompiled.failed_guard(error):
        call.blame([cause := parse_reason(reason)])
        message = f"`{call.function}` is precompiled, and refused a call: {cause.sentence}."
        hub.report(PrecompileForInputs(None).finding("error", message, 0.0, compilation.location))
