"""Tracing a gradient or a log-density back to the line and the model variable that it is for.

PyTensor remembers only the few frames that made a variable, which for such nodes are its own.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from inspector.compat import pytensor as private
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.pytensor import graphs
from inspector.pytensor.graphs import Origin, Variable


def install(patches: Patches) -> None:
    with hub.contained("Tracing derived nodes to their lines"):
        patches.replace(private.new_variable, _noting_origins)


def _noting_origins(original: Callable[..., Any]) -> Callable[..., Any]:
    """This returns before PyTensor takes its own trace, which a frame of ours would cut short."""

    @wraps(original)
    def make_variable(*args: Any, **kwargs: Any) -> Variable:
        variable = original(*args, **kwargs)
        with hub.contained("Tracing derived nodes to their lines"):
            if (origin := _origin_on_stack()) is not None:
                # Clones share the tag's values, and a plain tuple can be pickled without us.
                setattr(variable.tag, graphs.ORIGIN, origin)
        return variable

    return make_variable


def _origin_on_stack() -> Origin | None:
    """None where the user's own line is what makes the variable."""
    for frame in sources.frames(sys._getframe(2)):
        if (source := private.derived_from(frame)) is not None:
            return _origin_of(source)
        if private.assembles_model(frame):
            return None, ""
        if graphs.is_users(frame.f_code.co_filename):
            break
    return None


def _origin_of(source: Any) -> Origin:
    variables = [*source.outputs, *source.inputs] if hasattr(source, "op") else [source]
    frames = [(graphs.users_frame(each), each) for each in variables]
    frame, variable = next((pair for pair in frames if pair[0]), (None, variables[0]))
    # The logp of a random variable is derived from the node that draws it.
    is_draw = hasattr(getattr(source, "op", None), "ndim_supp")
    named = source.outputs if is_draw else [source]
    names = [*(getattr(each, "name", "") for each in named), graphs.model_variable(variable)]
    return frame, str(next(filter(None, names), ""))
