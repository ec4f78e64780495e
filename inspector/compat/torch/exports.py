"""Where `torch.export` and AOTInductor begin."""

import inspect
from typing import Any

from inspector.compat.torch.private import pytree
from inspector.observe.upstream import Private

#: Strict, non-strict and draft exports all pass through this.
export = Private("torch.export._trace", "_export_for_training")
aot_compile = Private("torch._inductor.compile_fx", "compile_fx_aot")
_numbers = Private("torch._logging.structured", "INTERN_TABLE")


def file_of(number: int) -> str:
    """The file name behind a number in the stack of a trace event."""
    return str(next((name for name, each in _numbers.get().items() if each == number), ""))


def input_aliases(module: Any, args: Any, kwargs: Any) -> dict[str, str]:
    """A strict export knows its inputs only by their place in one flat list."""
    signature = inspect.signature(module.forward)
    named = signature.bind_partial(*args).arguments | dict(kwargs or {})
    paths = (path for path, _ in pytree.tree_flatten_with_path(named)[0])
    return {f"L['flat_args'][{n}]": f"L{pytree.keystr(path)}" for n, path in enumerate(paths)}
