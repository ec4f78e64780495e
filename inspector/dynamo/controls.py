"""Dynamo's switches, for the parts that compile on their own account."""

import inspect
from typing import Any

import torch

from inspector.observe.upstream import Private

patch_config = Private("torch._dynamo.config", "patch")
#: Which sizes dynamo has seen vary. It is keyed by file and line, so a copy of code shares it.
size_history = Private("torch._dynamo.pgo", "_CODE_STATE")


def isolation() -> dict[str, Any]:
    """The option of `torch.compile` that keeps a compile's entries apart, where torch has it."""
    known = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if known else {}
