"""Dynamo's printed guards, split into their parts."""

import json
import re
from functools import lru_cache
from typing import NamedTuple

from inspector.causes.tensors import TensorFacts, device_name
from inspector.causes.values import Settings
from inspector.model import CauseKind, Described, Location, Sizes
from inspector.observe.privacy import redact_code

_MANAGER = re.compile(
    r"GuardManager: source=(.*?)(?:, accessed_by=.*?)?, type=<(?:class|enum) '(.*?)'>"
)
_LEAF = re.compile(r"([A-Z][A-Z_]+)(?:: (.*))?$")
_CITATION = re.compile(r"(?:(.*?)  # )?([^#]+?):(\d{1,9}) in \S+")
# A guarded string may itself hold what looks like the start of a comment.
_BEFORE_COMMENT = re.compile(
    r"""(?:[^'" \n]++|'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|(?!  # ).)*+"""
)
_TENSOR = re.compile(
    r"check_tensor\((.*), (\w+), DispatchKeySet\((.*?)\), torch\.(\w+), device=(\w+), "
    r"requires_grad=(\w+), size=\[(.*?)\], stride=\[(.*?)\]"
)

# The numbers that torch's C++ side gives to floating dtypes.
_DTYPES = {5: "float16", 6: "float32", 7: "float64", 15: "bfloat16"}
_SETTING_NAMES = {
    "grad_mode": "grad mode",
    "allow_tf32": "TF32 matmul",
    "allow_bf16_reduce": "the bfloat16 reduction setting",
    "allow_fp16_reduce": "the float16 reduction setting",
    "default_dtype": "the default dtype",
    "deterministic_algorithms": "deterministic algorithms",
    "deterministic_algorithms_warn_only": "warn-only determinism",
    "num_threads": "the number of threads",
    "torch_function": "__torch_function__ dispatch",
    "torch_function_all_disabled": "the switch that disables __torch_function__",
}


class RawGuard(NamedTuple):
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
        return redact_code(self.code)

    @property
    def cited(self) -> Location | None:
        """The line in the comment. Its file is only the end of a path."""
        return _cited(self.comment)


@lru_cache(maxsize=4096)
def _cited(comment: str) -> Location | None:
    cited = _CITATION.match(comment)
    if cited is None or cited[2].startswith("_dynamo/"):
        return None
    return Location(cited[2], int(cited[3]), cited[1] or "")


# A recompile repeats nearly every guard.
@lru_cache(maxsize=20_000)
def raw_guard(kind: str, source: str, text: str, value_type: str = "") -> RawGuard:
    code = _BEFORE_COMMENT.match(text)[0] if "  # " in text else text  # type: ignore[index]
    comment = text[len(code) + 4 :]
    return RawGuard(kind, source, code.partition("(HINT: ")[0].strip(), comment.strip(), value_type)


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


@lru_cache(maxsize=4096)
def parse_tensor(code: str) -> TensorFacts | None:
    found = _TENSOR.match(code)
    if found is None:
        return None
    _, kind, names, dtype, index, requires_grad, sizes, strides = found.groups()
    keys = frozenset(filter(None, names.split(", ")))
    device = device_name(keys, int(index[:9]) if index.isdecimal() else None)
    tracked = requires_grad == "True"
    return TensorFacts(_sizes(sizes), _sizes(strides), dtype, device, tracked, kind, keys)


def _sizes(text: str) -> Sizes:
    return tuple(int(n) if re.fullmatch(r"-?\d{1,19}", n) else None for n in text.split(", ") if n)


def parse_state(code: str) -> Settings:
    """The settings in a `GLOBAL_STATE` guard, which torch prints as JSON."""
    try:
        state = json.loads(code.partition(" against ")[2])
    except (ValueError, RecursionError):
        return {}
    settings: Settings = {}
    for key, value in state.items() if isinstance(state, dict) else ():
        if key == "autocast_state" and isinstance(value, dict):
            pairs = zip(value.get("enabled", ()), value.get("dtype", ()), strict=False)
            active = sorted({_DTYPES.get(dtype, str(dtype)) for on, dtype in pairs if on})
            text = f"on ({', '.join(active)})" if active else "off"
            uncached = "" if value.get("cached_enabled", True) else ", uncached"
            settings[CauseKind.AUTOCAST, "autocast"] = Described(text + uncached)
        else:
            kind = CauseKind.GRAD_MODE if key == "grad_mode" else CauseKind.GLOBAL_STATE
            value = _DTYPES.get(value, value) if key == "default_dtype" else value
            kept = value if isinstance(value, int) else Described(str(value))
            settings[kind, _SETTING_NAMES.get(key, str(key))] = kept
    return settings


def is_branch(line: Location | None) -> bool:
    return line is not None and bool(re.search(r"\b(if|elif|while|assert)\b", line.code))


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
    # The source is cut off by hand, since a pattern that held it would be compiled for each guard.
    before, source, _ = guard.code.rpartition(f", {guard.source}")
    found = (
        (re.search(r"___dict_contains\((.+)", before) if source else None)
        or re.search(r"(?:__contains__|hasattr)\(.*, (.+?)\)( == False)?$", guard.code)
        or re.search(r"^(?:not )?(.+?) (?:not )?in ", guard.code)
    )
    if found is None:
        return None
    absent = (
        guard.code.startswith("not ") or guard.code.endswith("False") or " not in " in guard.code
    )
    return found[1], not absent
