"""Accelerate's private state, read without importing the package or making one of its objects."""

import sys


def compiles_models() -> bool:
    """Whether an `Accelerator` has a dynamo backend, so that `prepare` calls `torch.compile`."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    plugin = getattr(state, "_shared_state", {}).get("dynamo_plugin")
    return plugin is not None and plugin.backend != "NO"
