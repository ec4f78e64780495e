"""Torch's own recompile reasons, which name only the first failed guard of each entry."""

import json
import re

from inspector.model import Cause, CauseKind
from inspector.observe.values import shorten
from inspector.parsing.guard_text import raw_guard
from inspector.parsing.names import user_name

#: Stands for a new value that torch's message leaves out.
NOT_TOLD = "something else"

_TENSOR_KINDS = {
    "size": (CauseKind.SHAPE, "dimension"),
    "stride": (CauseKind.STRIDE, "stride"),
    "rank": (CauseKind.RANK, "rank"),
    "dtype": (CauseKind.DTYPE, "dtype"),
    "requires_grad": (CauseKind.REQUIRES_GRAD, "requires_grad flag"),
}
# The message is written in C++, which has its own names for these.
_DTYPES = {
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "Int": "int32",
    "Long": "int64",
    "Bool": "bool",
}


def parse_reasons(payload: str) -> list[Cause]:
    """One cause for each earlier entry, the most recently used first."""
    try:
        reasons = json.loads(payload) if payload.startswith("[") else [payload]
    except (ValueError, RecursionError):
        reasons = [payload]
    return [parse_reason(str(reason)) for reason in reasons]


def parse_reason(reason: str) -> Cause:
    guard = raw_guard("", "", re.sub(r"^[\d/!]+: ", "", reason.split("\n")[0]))
    text, location = guard.shown, guard.cited

    def cause(
        kind: CauseKind, name: str, before: str, after: str = NOT_TOLD, **more: object
    ) -> Cause:
        return Cause(kind, user_name(name), shorten(before), after, location, text, **more)  # type: ignore[arg-type]

    tensor = re.match(
        r"tensor '(.+)' (\w+) mismatch(?: at index (\d{1,9}))?\. "
        r"expected (?:requires_grad=)?(\w+)(?:, actual (\w+))?",
        text,
    )
    if tensor and tensor[2] in _TENSOR_KINDS:
        name, what, index, before, after = tensor.groups()
        kind, aspect = _TENSOR_KINDS[what]
        if what == "requires_grad":
            before, after = str(before == "1"), str(before != "1")
        elif what == "dtype":
            before, after = _DTYPES.get(before, before), _DTYPES.get(after, after)
        dims = (int(index),) if index and what == "size" else ()
        aspect = f"{aspect} {index}" if index else aspect
        return cause(kind, name, before, after or NOT_TOLD, aspect=aspect, dims=dims)
    if freed := re.match(r"Cache line invalidated because (.+) got deallocated", text):
        function = freed[1].endswith("__code__")
        return cause(
            CauseKind.IDENTITY,
            freed[1],
            "an earlier definition" if function else "an object that no longer exists",
            "a new one",
            detail="redefined" if function else "",
        )
    if state := re.match(r"GLOBAL_STATE changed: (.+)", text):
        kinds = {"grad_mode": CauseKind.GRAD_MODE, "autocast": CauseKind.AUTOCAST}
        first = state[1].split()[0]
        kind = kinds.get(first, CauseKind.GLOBAL_STATE)
        return cause(kind, first.replace("_", " "), "its earlier setting", "another")
    if text.startswith("BACKEND_MATCH"):
        return cause(CauseKind.BACKEND, "the backend", "one backend", "another")
    if "torch_function_mode_stack" in text:
        return cause(CauseKind.FUNCTION_MODE, "the mode stack", "one stack", "another")
    if same := re.match(r"___check_(obj|type)_id\((.+), \d+\)", text):
        if same[1] == "obj":
            return cause(CauseKind.IDENTITY, same[2], "one object", "another")
        return cause(CauseKind.TYPE, same[2], "one type", "another", aspect="type")
    if length := re.fullmatch(r"len\((.+)\) == (\d+)", text):
        return cause(CauseKind.CONTAINER, length[1], length[2], aspect="length")
    if (equal := re.fullmatch(r"(\S+) (?:==|is) (.+)", text)) and ".size()" not in text:
        return cause(CauseKind.TYPE if equal[2] == "None" else CauseKind.VALUE, equal[1], equal[2])
    return cause(CauseKind.OTHER, "a guard", "true", "false")
