"""Errors that come of what the machine lacks, and not of the code."""

import re

from inspector.model import Failure, FailureKind, Tool
from inspector.observe.privacy import shorten

_UNWRITABLE = (
    r"\[Errno \d+\] ((?:Permission denied|Read-only file system|No space left on device"
    r"|Disk quota exceeded|Not a directory|File exists|No such file or directory)[^\n]*)"
)
# The group of each is the part of the error that is worth quoting.
_SIGNS = {
    Tool.PYTHON_HEADERS: r"""Python\.h(?:: No such file|' file not found|': No such file)()""",
    Tool.OPENMP: r"""omp\.h(?:: No such file|' file not found|': No such file)()""",
    Tool.CXX: r"No working C\+\+ compiler found[^:\n]*:?([^\n]*)|Compiler: (\S+) is not found",
    Tool.CXX_PART: (
        r"(?s)CppCompileError.*?(?:fatal error: (\S+ (?:No such file or directory|file not found))"
        r"|ld\S*: (cannot find [^\s:]+)|error: (unrecognized command.line option \S+))"
    ),
    Tool.CC: r"Failed to find C compiler()",
    Tool.GPU: r"Found ([^\n]*?) which is too old to be supported by the triton",
    Tool.TRITON: r"Cannot find a working triton installation()|No module named 'triton'()",
}
_CACHE_CODE = re.compile(r"cache_dir_utils\.py|codecache\.py[^\n]*(write|lock)|filelock")


def missing_tool(text: str) -> Failure | None:
    """`text` is an error, with as much of its traceback as is known."""
    for tool, sign in _SIGNS.items():
        if found := re.search(sign, text):
            quoted = re.sub(r"None, |[()',]", "", "".join(filter(None, found.groups())))
            return Failure(FailureKind.TOOLCHAIN, shorten(quoted.strip(), 200), subject=tool.value)
    if _CACHE_CODE.search(text) and (found := re.search(_UNWRITABLE, text)):
        return Failure(FailureKind.TOOLCHAIN, shorten(found[1], 300), subject=Tool.CACHE.value)
    return None
