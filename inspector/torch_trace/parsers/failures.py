"""The exception that ended a compile, told with real sizes and the user's line."""

import ast
import math
import re
from collections.abc import Mapping
from contextlib import suppress

from inspector.model import Dimension, Failure, FailureKind, Location
from inspector.observe.privacy import redact, shorten
from inspector.observe.sources import editable_frame, library_of, users_frame
from inspector.torch_trace.parsers.names import path_of
from inspector.torch_trace.parsers.stacks import frames, quoted_code
from inspector.torch_trace.parsers.toolchain import missing_tool

_OPERATION = re.compile(
    r"(?:fake tensors:|Failed running) call_\w+ (.+?)\(\*(.*?)\):(?: got|\n)\s*(.*)", re.DOTALL
)
_MARKED = re.compile(r"([LG]\[[^,()]*)\.size\(\)\[(\d{1,3})\]")
_ON_DATA = re.compile(
    r"Could not (guard on|extract specialized integer from) data-dependent expression (.*?) \(unh"
)
_ACCIDENTS = {"InternalTorchDynamoError", "AssertionError", "AttributeError", "KeyError"}
_ACCIDENTS |= {"TypeError", "IndexError", "NotImplementedError", "RecursionError"}
_LONGEST = 1000


def parse_failure(
    kind: str, reason: str, trace: str, hints: Mapping[str, str], aliases: Mapping[str, str]
) -> Failure:
    """`trace` is torch's printed error, and `hints` holds the real value of each symbol."""
    if lacking := missing_tool(f"{reason}\n{trace}"):
        return lacking
    reason = re.sub(r"\bs\d+\b", lambda symbol: hints.get(symbol[0], symbol[0]), reason)
    own_part = re.split(r"\n(?:from user code|User stack):", f"{trace}\n{reason}")[1:]
    stack = frames(own_part[-1]) if own_part else []
    at = editable_frame(stack)
    where = Location(*at, quoted_code(own_part[-1], *at)) if at else None
    if (data := _ON_DATA.search(reason)) and kind in ("GuardOnDataDependentSymNode", "UserError"):
        is_number = data[1].startswith("extract")
        about = FailureKind.DATA_NUMBER if is_number else FailureKind.DATA_CONDITION
        is_size = "Size-like symbols: u" in reason
        return Failure(about, shorten(data[2], 200), where, "size" if is_size else "value")
    if "modified by an inplace operation" in reason:
        output = re.search(r"is output \d+ of (\w+?)(?:Backward\d*)?,", reason)
        return Failure(FailureKind.OVERWRITTEN, _words(reason), where, output[1] if output else "")
    if found := _OPERATION.search(reason):
        sizes = re.findall(r"FakeTensor\(\.\.\.,[^()]*?size=\(((?:[^()]|\([^()]*\))*)\)", found[2])
        numbers = (", ".join(map(_number, each.rstrip(",").split(", "))) for each in sizes)
        shapes = tuple(f"({n}{',' * s.endswith(',')})" for n, s in zip(numbers, sizes, strict=True))
        return Failure(FailureKind.OPERATION, _words(found[3]), where, _operation(found[1]), shapes)
    if kind == "ConstraintViolationError":
        marks = dict.fromkeys(_MARKED.findall(reason.partition("\n")[0]))
        marked = tuple(Dimension(path_of(source, aliases), int(dim)) for source, dim in marks)
        if marked:
            value = re.search(r"a constant \((\d+)\)", reason)
            return Failure(FailureKind.FIXED_SIZE, value[1] if value else "", where, marked=marked)
    if kind == "UncapturedHigherOrderOpError":
        operator = re.search(r"Higher Order Operator: (\S+)", reason)
        inner_words = _words(reason.rpartition("Explanation:")[2])
        return Failure(FailureKind.INNER_BREAK, inner_words, where, operator[1] if operator else "")
    if kind == "Unsupported":
        return Failure(FailureKind.BREAK, _words(reason), where)
    if backend := re.match(r"backend='(.*?)' raised:\s*(.*)", reason, re.DOTALL):
        return Failure(FailureKind.BACKEND, _words(backend[2]), where, backend[1])
    if kind == "InductorError":
        complaint = (
            re.search(r": (?:fatal )?error: (.*)", reason) if "CppCompileError" in reason else None
        )
        words = _words(reason) + (f" ({_words(complaint[1])})" if complaint else "")
        return Failure(FailureKind.BACKEND, words, where, "inductor")
    if _is_crash(kind, trace):
        inner = users_frame(stack)
        words = _words(reason if kind == "InternalTorchDynamoError" else f"{kind}: {reason}")
        return Failure(FailureKind.CRASH, words, where, library_of(inner[0]) if inner else "")
    return Failure(FailureKind.OTHER, _words(f"{kind}: {reason}"), where)


def _is_crash(kind: str, trace: str) -> bool:
    """Whether dynamo's own code raised an error that it does not raise on purpose."""
    own = frames(trace.partition("\nfrom user code:")[0])
    return kind in _ACCIDENTS and bool(own and re.search(r"torch[/\\]_dynamo[/\\]", own[-1][0]))


def _words(text: str) -> str:
    """The first paragraph, without torch's hints. An exception's repr gives its message."""
    text = re.split(r"\n\s*\n|\n\s+Hint: ", text.strip())[0]
    if quoted := re.fullmatch(r"\w+\((['\"].*)\)", text):
        with suppress(ValueError, SyntaxError):
            text = str(ast.literal_eval(quoted[1]))
    return shorten(redact(" ".join(text.split())), _LONGEST).rstrip(".")


def _operation(printed: str) -> str:
    """`matmul`, for `<built-in function matmul>` and its like."""
    named = re.match(r"<(?:built-in )?(?:function|method) '?([\w.<>]*?)(\w+)'?[ >]", printed)
    return named[2] if named else shorten(printed)


def _number(size: str) -> str:
    """A size that was a product or a sum of symbols."""
    if not re.fullmatch(r"[\d*+ ]{1,40}", size) or "**" in size:
        return size
    with suppress(ValueError):
        return str(sum(math.prod(map(int, term.split("*"))) for term in size.split("+")))
    return size
