"""What torch.compile does without a word: compiling a re-run cell, and ignoring a hook."""

import re
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

import torch

from inspector.dynamo.captured import recall
from inspector.dynamo.entries import cache_entries, compiled_codes, find_entry, is_torchs_shim
from inspector.dynamo.evaluate import Scope
from inspector.dynamo.naming import resumed_code
from inspector.model import Compilation, Finding
from inspector.observe import hub, sources
from inspector.parsing.names import user_name

_HOOKS = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "backward pre-hook",
    "_backward_hooks": "backward hook",
}


def report_redefinition(code: CodeType, compilation: Compilation) -> None:
    """Running a `def` again makes new code, and dynamo's cache hangs on the old."""
    if resumed_code(code) is not code or is_torchs_shim(code) or code.co_name == "<lambda>":
        return
    for other in compiled_codes():
        if other is code or other.co_qualname != code.co_qualname:
            continue
        if _instructions(other) == _instructions(code) and cache_entries(other):
            name = compilation.function
            message = (
                f"`{name}` was defined again, unchanged, as when its cell is re-run. "
                "The new function cannot use the old one's cache, so it compiled from the start."
            )
            fix = f"Define `{name}` in a cell of its own that you do not re-run."
            finding = Finding(
                "redefined", message, fix, compilation.seconds, compilation.location, compilation.id
            )
            hub.report(finding)
            return


def _instructions(code: CodeType) -> tuple[object, ...]:
    constants = (_instructions(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.co_code, code.co_names, code.co_varnames, *constants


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
    scope = Scope(values(), found[1].guard_manager.global_scope["G"])
    for source in modules:
        module = scope.get(source)
        for registry, kind in _HOOKS.items() if isinstance(module, torch.nn.Module) else ():
            hooks = vars(module).get(registry)
            if hooks and f"{source}.{registry}" not in tree:
                code = getattr(next(iter(hooks.values())), "__code__", None)
                where = sources.locate(code.co_filename, code.co_firstlineno) if code else None
                name = user_name(source, captured.aliases)
                message = (
                    f"The {kind} on `{name}` never runs: `{compilation.function}` was compiled "
                    "without it, and cache hits ignore hooks that are added later."
                )
                fix = (
                    "Register the hook before the first call, or set "
                    "`torch._dynamo.config.skip_nnmodule_hook_guards = False` before it."
                )
                hub.report(Finding("ignored_hook", message, fix, 0.0, where))
    return True


@lru_cache(maxsize=16)
def _called_modules(guard_tree: str) -> list[str]:
    return sorted(set(re.findall(r"___dict_contains\('forward', (.+?)\.__dict__\)", guard_tree)))
