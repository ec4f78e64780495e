"""Dynamo's switches, for the parts that compile on their own account."""

from inspector.observe.upstream import Private

patch_config = Private("torch._dynamo.config", "patch")
#: Which sizes dynamo has seen vary. It is keyed by file and line, so a copy of code shares it.
size_history = Private("torch._dynamo.pgo", "_CODE_STATE")
