"""Accelerate's private state, read without importing the package or making one of its objects."""

import sys

from inspector.observe.upstream import Private

_shared_state = Private("accelerate.state", "AcceleratorState._shared_state", optional=True)


def compiles_models() -> bool:
    """Whether an `Accelerator` has a dynamo backend, so that `prepare` calls `torch.compile`."""
    if _shared_state.module not in sys.modules or not _shared_state.exists():
        return False
    plugin = _shared_state.get().get("dynamo_plugin")
    return plugin is not None and plugin.backend != "NO"
