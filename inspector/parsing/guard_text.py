"""Dynamo's printed guards, split into their parts."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from inspector.model import Location
from inspector.observe.privacy import redact

_MANAGER = re.compile(
    r"GuardManager: source=(.*?)(?:, accessed_by=.*?)?, type=<(?:class|enum) '(.*?)'>"
)
_LEAF = re.compile(r"([A-Z][A-Z_]+)(?:: (.*))?$")
_CITATION = re.compile(r"(?:(.*?)  # )?([^#]+?):(\d{1,9}) in \S+")
# A guarded string may itself hold what looks like the start of a comment.
_BEFORE_COMMENT = re.compile(r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(?!  # ).)*+""")
_TENSOR = re.compile(
    r"check_tensor\((.*), (\w+), DispatchKeySet\((.*?)\), torch\.(\w+), device=(\w+), "
    r"requires_grad=(\w+), size=\[(.*?)\], stride=\[(.*?)\]"
)

Sizes = tuple[int | None, ...]


@dataclass(frozen=True, slots=True)
class RawGuard:
    #: Torch's name for the check, such as `TENSOR_MATCH`.
    kind: str
    #: The value that it checks; empty for global state and for conditions on several values.
    source: str
    code: str
    comment: str = ""
    #: The qualified type of the value at compile time.
    value_type: str = ""

    @property
    def shown(self) -> str:
        """The code as a recording may keep it."""
        return redact(self.code)

    @property
    def cited(self) -> Location | None:
        """The line in the comment. Its file is only the end of a path."""
        cited = _CITATION.match(self.comment)
        if cited is None or cited[2].startswith("_dynamo/"):
            return None
        return Location(cited[2], int(cited[3]), cited[1] or "")


def raw_guard(kind: str, source: str, text: str, value_type: str = "") -> RawGuard:
    code = _BEFORE_COMMENT.match(text)[0] if "  # " in text else text  # type: ignore[index]
    comment = text[len(code) + 4 :]
    code = re.sub(r"\s*\(HINT: .*", "", code).strip()
    return RawGuard(kind, source, code, comment.strip(), value_type)


def parse_tree(text: str) -> list[RawGuard]:
    """Reads the `dynamo_cpp_guards_str` artifact."""
    guards = []
    managers: list[tuple[int, str, str]] = []
    for line in text.split("\n"):
        content = line.lstrip("|+- ")
        depth = len(line) - len(content)
        while managers and managers[-1][0] >= depth:
            managers.pop()
        if leaf := _LEAF.match(content):
            _, source, value_type = managers[-1] if managers else (0, "", "")
            # A check on several values is spelt out only where it first appears.
            if leaf[2] or leaf[1] == "NO_TENSOR_ALIASING":
                guards.append(raw_guard(leaf[1], source, leaf[2] or "", value_type))
        elif manager := _MANAGER.search(content):
            managers.append((depth, manager[1], manager[2]))
    return guards


@dataclass(frozen=True, slots=True)
class TensorFacts:
    """What a tensor guard checks. A size or stride of None is symbolic."""

    type: str
    keys: frozenset[str]
    dtype: str
    device_index: int | None
    requires_grad: bool
    sizes: Sizes
    strides: Sizes

    @property
    def device(self) -> str:
        for key in sorted(self.keys):
            if kind := re.search(r"(CPU|CUDA|Meta|MPS|XPU|XLA|HPU|MTIA|PrivateUse1)$", key):
                if key.startswith("Autocast"):
                    continue
                index = "" if self.device_index is None else f":{self.device_index}"
                return kind[1].lower() + index
        return "unknown"


@lru_cache(maxsize=4096)
def parse_tensor(code: str) -> TensorFacts | None:
    found = _TENSOR.match(code)
    if found is None:
        return None
    _, kind, keys, dtype, device, requires_grad, sizes, strides = found.groups()
    return TensorFacts(
        kind,
        frozenset(filter(None, keys.split(", "))),
        dtype,
        int(device) if device.isdecimal() else None,
        requires_grad == "True",
        _sizes(sizes),
        _sizes(strides),
    )


def _sizes(text: str) -> Sizes:
    return tuple(int(n) if re.fullmatch(r"-?\d{1,19}", n) else None for n in text.split(", ") if n)


def parse_state(code: str) -> dict[str, Any]:
    """The settings in a `GLOBAL_STATE` guard, which torch prints as JSON."""
    try:
        state = json.loads(code.partition(" against ")[2])
    except (ValueError, RecursionError):
        return {}
    return state if isinstance(state, dict) else {}


def expected_value(guard: RawGuard) -> str | None:
    """The text on the right of `source == value` or `source is value`."""
    for operator in (" == ", " is "):
        if guard.source and guard.code.startswith(guard.source + operator):
            return guard.code.removeprefix(guard.source + operator)
    return None


def expected_length(guard: RawGuard) -> int | None:
    if length := re.search(r"len_*\(.*\) == (\d{1,19})$", guard.code):
        return int(length[1])
    return 0 if guard.code == f"not {guard.source}" else None


def expected_member(guard: RawGuard) -> tuple[str, bool] | None:
    """The key or attribute that a guard looks for, and whether it was there."""
    found = (
        re.search(r"___dict_contains\((.+), " + re.escape(guard.source), guard.code)
        or re.search(r"(?:__contains__|hasattr)\(.*, (.+?)\)( == False)?$", guard.code)
        or re.search(r"^(?:not )?(.+?) (?:not )?in ", guard.code)
    )
    if found is None:
        return None
    absent = (
        guard.code.startswith("not ") or guard.code.endswith("False") or " not in " in guard.code
    )
    return found[1], not absent
