"""Torch's own recompile reasons, which name only the first failed guard of each entry."""

import json
import re
from contextlib import suppress
from dataclasses import replace

from inspector.causes.values import aliasing, described
from inspector.model import Cause, CauseKind, Described, Part, Path, Root
from inspector.model.values import from_repr
from inspector.observe.privacy import shorten
from inspector.torch_trace.parsers.guard_forms import form_of
from inspector.torch_trace.parsers.guards import raw_guard
from inspector.torch_trace.parsers.names import path_of, user_name

#: Stands for a new value that torch's message leaves out.
NOT_TOLD = Described("something else")

_TENSOR = re.compile(
    r"tensor '(.+)' (size|stride|rank|dtype|requires_grad) mismatch(?: at index (\d{1,9}))?\. "
    r"expected (?:requires_grad=)?(\w+)(?:, actual (\w+))?"
)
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


def split_reasons(payload: str) -> list[str]:
    """One for each earlier entry, the most recently used first. One alone is no JSON."""
    # The check keeps deeply nested JSON from a damaged log away from the parser.
    if re.match(r'\[\s*"', payload) and not re.search(r"^\s*[\[{]", payload[1:], re.MULTILINE):
        with suppress(ValueError, RecursionError):
            return [str(each) for each in json.loads(payload)]
    return [payload]


def parse_reason(reason: str) -> Cause:
    guard = raw_guard("", "", re.sub(r"^[\d/!]+: ", "", reason.split("\n")[0]))
    # Reasons drop the `L[...]` around locals, and a value pending at a break is known by it.
    text = re.sub(r"(?<!\[')\b___stack\d+", r"L['\g<0>']", guard.shown)
    return replace(_cause(text), location=guard.cited, guard=text)


def freed_source(reason: str) -> str | None:
    found = re.search(r"invalidated because (.+) got deallocated", reason)
    return found and found[1]


def _cause(text: str) -> Cause:
    if tensor := _TENSOR.match(text):
        return _tensor_cause(*tensor.groups())
    if freed := freed_source(text):
        if freed.endswith("__code__"):
            told = "an earlier definition", "a new one"
            return described(CauseKind.IDENTITY, path_of(freed), *told, part=Part.DEFINITION)
        told = "an object that no longer exists", "a new one"
        return described(CauseKind.IDENTITY, path_of(freed), *told)
    if state := re.match(r"GLOBAL_STATE changed: (\S+)", text):
        kinds = {"grad_mode": CauseKind.GRAD_MODE, "autocast": CauseKind.AUTOCAST}
        kind, name = kinds.get(state[1], CauseKind.GLOBAL_STATE), state[1].replace("_", " ")
        return described(kind, Path(Root.SETTING, name), "its earlier setting", "another")
    if text.startswith("BACKEND_MATCH"):
        return described(
            CauseKind.BACKEND, Path(Root.SETTING, "the backend"), "one backend", "another"
        )
    if "torch_function_mode_stack" in text:
        stack = Path(Root.SETTING, "the mode stack")
        return described(CauseKind.FUNCTION_MODE, stack, "one stack", "another")
    if same := re.match(r"___check_(obj|type)_id\((.+), \d+\)", text):
        kind, noun = (
            (CauseKind.TYPE, "type") if same[1] == "type" else (CauseKind.IDENTITY, "object")
        )
        return described(kind, path_of(same[2]), f"one {noun}", "another")
    if found := re.match(r"expected type of '(.+?)' to be .* found <class '(?:.*\.)?(\w+)'>", text):
        new = found[2].replace("NoneType", "None")
        return described(CauseKind.TYPE, path_of(found[1]), "Tensor", new)
    if duplicate := re.match(r"Duplicate tensors found: \[(.*)\]", text):
        first, *others = re.findall(r'"(.+?)"', duplicate[1]) or ["an input"]
        return aliasing(path_of(first), ", ".join(map(user_name, others)) or "another input", False)
    if pair := re.fullmatch(r"(\S+) is (?!None$|True$|False$)(\S+)", text):
        return aliasing(path_of(pair[1]), user_name(pair[2]), True, "object")
    if form := form_of(text):
        # A reason has no source of its own, so the value is known only if the code spells it.
        subject = re.search(r"\((?:overlapping=\[)?([\w.]+(?:\[[^\]]*\][\w.]*)*)", text)
        return form.cause(path_of(subject[1]) if subject else Path(Root.OTHER, "an input"))
    if length := re.fullmatch(r"len\((.+)\) == (\d{1,19})", text):
        path = path_of(length[1])
        return Cause.of(CauseKind.CONTAINER, path, int(length[2]), NOT_TOLD, part=Part.LENGTH)
    if (equal := re.fullmatch(r"(\S+) (?:==|is) (.+)", text)) and ".size()" not in text:
        kind = CauseKind.TYPE if equal[2] == "None" else CauseKind.VALUE
        return Cause.of(kind, path_of(equal[1]), from_repr(shorten(equal[2])), NOT_TOLD, aspect="")
    return Cause.other("a guard")


def _tensor_cause(name: str, what: str, index: str | None, before: str, after: str | None) -> Cause:
    path = path_of(name)
    old, new = (from_repr(_DTYPES.get(e, e)) if e else NOT_TOLD for e in (before, after))
    if what == "requires_grad":
        return Cause.of(CauseKind.REQUIRES_GRAD, path, old == 1, old != 1)
    if what == "size":
        return Cause.of(CauseKind.SHAPE, path, old, new, dims=(int(index),) if index else ())
    return Cause.of(CauseKind(what), path, old, new, aspect=f"{what} {index}" if index else what)
