"""Errors in a compiled backward pass, which runs after the call that it belongs to has ended."""

import sys
from collections.abc import Callable
from typing import Any

from inspector.analysis.remedies.errors import for_backward
from inspector.compat.torch import frames, private
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.observe.values import error_text

FEATURE = "Detecting errors in backward passes"


def install(patches: Patches) -> None:
    patches.replace(private.run_backward, _reporting)


def _reporting(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            _report(error)
            raise

    private.skip_code(run_backward.__code__)
    private.skip_with_callees(_report)
    return run_backward


def _report(error: Exception) -> None:
    with hub.contained(FEATURE):
        compile_id = frames.backward_graph_in(error) if hub.listening() else None
        if compile_id is None:
            return
        stack = sources.frames(sys._getframe())
        at = sources.caller_of((f.f_code.co_filename, f.f_lineno, "") for f in stack).location
        line = f" at {at} (`{at.code}`)" if at and at.code else ""
        told = error_text(error, lines=1)
        for journal in hub.journals:
            # An id that comes again after a reset has a suffix.
            own = [c for c in journal.compilations if c.id.partition(".")[0] == compile_id][-1:]
            whose = f"`{own[0].function}`" if own else "a compiled function"
            message = f"The backward pass of {whose} raised{line}: {told.rstrip('.')}."
            remedy = for_backward(str(error))(at)
            journal.report(remedy.finding("error", message, 0.0, at, own[0].id if own else ""))
