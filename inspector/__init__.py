"""See what torch.compile and PyTensor's linkers did, from source line to kernel.

The names in `__all__` are the whole public API. They load on first use, so that importing
the package imports no compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from inspector.display import Displayable

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from inspector.api import check, peek, profile, tune, would_recompile
    from inspector.errors import InspectorError
    from inspector.explorer import explore
    from inspector.model.calls import Call
    from inspector.model.causes import Cause
    from inspector.model.checks import Check
    from inspector.model.comparison import Comparison
    from inspector.model.compilation import Compilation
    from inspector.model.fixes import Proof
    from inspector.model.graph import Node, Stage
    from inspector.model.profiles import Profile, Timing
    from inspector.model.records import Break, Dispatch, Finding, Mutation
    from inspector.model.results import OpSchema
    from inspector.model.source import Location
    from inspector.model.tunings import Trial, Tuning
    from inspector.ops.functional_op import register_functional_op
    from inspector.ops.schemas import schema
    from inspector.pytensor.modes import mode
    from inspector.recording import Recording, compare, last, load, record
    from inspector.tracing.specialize import jit
    from inspector.tracing.tracer import trace

# By the module that defines them.
_PUBLIC = {
    "api": ("check", "peek", "profile", "tune", "would_recompile"),
    "errors": ("InspectorError",),
    "explorer": ("explore",),
    "model.calls": ("Call",),
    "model.causes": ("Cause",),
    "model.checks": ("Check",),
    "model.comparison": ("Comparison",),
    "model.compilation": ("Compilation",),
    "model.fixes": ("Proof",),
    "model.graph": ("Node", "Stage"),
    "model.profiles": ("Profile", "Timing"),
    "model.records": ("Break", "Dispatch", "Finding", "Mutation"),
    "model.results": ("OpSchema",),
    "model.source": ("Location",),
    "model.tunings": ("Trial", "Tuning"),
    "ops.functional_op": ("register_functional_op",),
    "ops.schemas": ("schema",),
    "pytensor.modes": ("mode",),
    "recording": ("Recording", "compare", "last", "load", "record"),
    "tracing.specialize": ("jit",),
    "tracing.tracer": ("trace",),
}
__all__ = sorted(name for names in _PUBLIC.values() for name in names)

Displayable.render = lambda record: import_module("inspector.views.display").mimebundle(record)


def __getattr__(name: str) -> Any:
    for module, names in _PUBLIC.items():
        if name in names:
            return getattr(import_module(f"inspector.{module}"), name)
    raise AttributeError(f"module 'inspector' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Called by `%load_ext inspector`."""
    from inspector.magics import register

    register(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    """Called by `%unload_ext inspector` and `%reload_ext inspector`."""
    from inspector.magics import unregister

    unregister(shell)
