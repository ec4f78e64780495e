"""What torch.compile does without a word: compiling a re-run cell, and ignoring a hook."""

import re
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

import torch

from inspector.analysis.remedies.others import DefineInOwnCell, GuardHooks
from inspector.compat.torch import entries
from inspector.compat.torch.callables import is_torchs_shim
from inspector.compat.torch.entries import find_entry, is_resume
from inspector.compat.torch.private import HOOKS
from inspector.dynamo.captured import recall
from inspector.dynamo.guards.evaluate import Scope
from inspector.model import Compilation
from inspector.observe import hub, sources
from inspector.observe.functions import instructions, is_copy
from inspector.torch_trace.parsers.names import user_name

# The old code may be freed as soon as its name is bound again, so its text is remembered.
_definitions: dict[int, tuple[int, int] | None] = {}


def report_redefinition(code: CodeType, compilation: Compilation) -> None:
    """Running a `def` again makes new code, and dynamo's cache hangs on the old."""
    if is_resume(code) or is_torchs_shim(code) or is_copy(code) or code.co_name == "<lambda>":
        return
    key = hash((code.co_qualname, instructions(code)))
    earlier, _definitions[key] = _definitions.get(key), entries.sighting_of(code)
    twins = (
        other
        for other in entries.compiled_codes()
        if other is not code and other.co_qualname == code.co_qualname and not is_copy(other)
    )
    is_held = any(instructions(e) == instructions(code) and entries.count_entries(e) for e in twins)
    if is_held or (earlier and entries.was_freed_since_reset(earlier)):
        name = compilation.function
        message = (
            f"`{name}` was defined again, unchanged, as when its cell is re-run. The new function "
            "cannot use the old one's cache, so it was compiled from scratch."
        )
        place = compilation.seconds, compilation.location, compilation.id
        hub.report(DefineInOwnCell(name).finding("redefined", message, *place))


def report_ignored_hooks(
    transformed: CodeType, compilation: Compilation, values: Callable[[], dict[str, Any]]
) -> bool:
    """A hook that was there at compile time is guarded; one with no guard never runs.

    Returns whether the entry calls any module.
    """
    found = find_entry(transformed)
    if found is None or (captured := recall(*found)) is None:
        return False
    tree = captured.guard_tree
    if not (modules := _called_modules(tree)):
        return False
    scope = Scope(values(), found[1].globals)
    for source in modules:
        module = scope.get(source)
        for registry, kind in HOOKS.items() if isinstance(module, torch.nn.Module) else ():
            hooks = vars(module).get(registry)
            if hooks and f"{source}.{registry}" not in tree:
                code = getattr(next(iter(hooks.values())), "__code__", None)
                where = sources.locate(code.co_filename, code.co_firstlineno) if code else None
                name = user_name(source, captured.aliases)
                message = (
                    f"The {kind} on `{name}` never runs: `{compilation.function}` was compiled "
                    "without it, and cache hits ignore hooks that are added later."
                )
                hub.report(GuardHooks(name).finding("ignored_hook", message, 0.0, where))
    return True


@lru_cache(maxsize=16)
def _called_modules(guard_tree: str) -> list[str]:
    return sorted(set(re.findall(r"___dict_contains\('forward', (.+?)\.__dict__\)", guard_tree)))
