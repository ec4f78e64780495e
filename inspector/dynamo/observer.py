"""Puts the hooks on torch.compile in place."""

import inspect

import torch

from inspector.compat.torch import (
    dispatch,
    fusion_verdicts,
    node_stacks,
    private,
    statements,
    traced_calls,
)
from inspector.dynamo import backward, precompiled
from inspector.dynamo.calls import Calls
from inspector.dynamo.capture import listen, skip_unread_records
from inspector.dynamo.compiles import Compiles
from inspector.observe import hub
from inspector.observe.patches import ImportWatcher, Patches


def install(patches: Patches) -> None:
    options = inspect.signature(torch.compile).parameters
    keyword = next((each for each in ("shapes_spec", "dynamic_shapes") if each in options), "")
    for journal in hub.journals:
        journal.environment["torch"] = str(torch.__version__)
        if keyword:
            journal.environment["shapes_keyword"] = keyword
        with hub.contained("Noting the recompile limit"):
            journal.environment["recompile_limit"] = str(private.recompile_limit.get())
    with hub.contained("Hiding inspector's hook from dynamo"):
        private.skip_with_callees(ImportWatcher.find_spec)
    compiles = Compiles()
    patches.callback(compiles.triton.read)
    with hub.contained("Recording compiles and calls"):
        patches.enter_context(listen(compiles.receive))
        skip_unread_records(patches)
        with hub.contained("Recording calls"):
            Calls(compiles).install(patches)
    with hub.contained("Recording __torch_function__ dispatch"):
        dispatch.install(patches, compiles.add_dispatch)
    with hub.contained(backward.FEATURE):
        backward.install(patches)
    with hub.contained(precompiled.FEATURE):
        precompiled.install(patches)
    with hub.contained(node_stacks.FEATURE):
        node_stacks.install(patches)
    statements.install(patches)
    fusion_verdicts.install(patches)
    with hub.contained(traced_calls.FEATURE):
        traced_calls.install(patches, compiles.add_traced_call)
