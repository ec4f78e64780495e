"""See what torch.compile and PyTensor's linkers did, from source line to kernel.

The names in `__all__` are the whole public API. They load on first use, so that importing
the package imports no compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from inspector.api import check, peek, would_recompile
    from inspector.errors import InspectorError
    from inspector.explorer import explore
    from inspector.fx.functional_op import register_functional_op
    from inspector.fx.schemas import schema
    from inspector.fx.specialize import jit
    from inspector.fx.tracer import trace
    from inspector.linkers.modes import mode
    from inspector.model import (
        Break,
        Call,
        Cause,
        Check,
        Compilation,
        Dispatch,
        Finding,
        Location,
        Mutation,
        Node,
        OpSchema,
        Stage,
    )
    from inspector.recording import Recording, load, record

__all__ = [
    "Break",
    "Call",
    "Cause",
    "Check",
    "Compilation",
    "Dispatch",
    "Finding",
    "InspectorError",
    "Location",
    "Mutation",
    "Node",
    "OpSchema",
    "Recording",
    "Stage",
    "check",
    "explore",
    "jit",
    "load",
    "mode",
    "peek",
    "record",
    "register_functional_op",
    "schema",
    "trace",
    "would_recompile",
]

_HOMES = {
    "InspectorError": "errors",
    "Recording": "recording",
    "check": "api",
    "explore": "explorer",
    "jit": "fx.specialize",
    "load": "recording",
    "mode": "linkers.modes",
    "peek": "api",
    "record": "recording",
    "register_functional_op": "fx.functional_op",
    "schema": "fx.schemas",
    "trace": "fx.tracer",
    "would_recompile": "api",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'inspector' has no attribute {name!r}")
    return getattr(import_module(f"inspector.{_HOMES.get(name, 'model')}"), name)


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
