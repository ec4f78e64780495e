"""What `torch.compile(f).aot_compile(...)` and `load_compiled_function` give."""

import ast
import re
from contextlib import suppress
from types import CodeType
from typing import Any

from inspector.observe.upstream import Private

MODULE = "torch._dynamo.aot_compile"
call = Private(MODULE, "AOTCompiledFunction.__call__")


def code_of(function: Any) -> CodeType:
    return function._artifacts.original_code  # type: ignore[no-any-return]


def failed_guard(error: BaseException) -> str:
    """Torch's reason for refusing a call. Empty for any other error."""
    found = re.search(r"^GuardManager check failed.*?verbose_code_parts=(\[.*\])", str(error), re.S)
    with suppress(ValueError, SyntaxError, IndexError):
        return str(ast.literal_eval(found[1])[0]) if found else ""
    return ""
