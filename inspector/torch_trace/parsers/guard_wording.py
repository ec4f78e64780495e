"""Guards in plain words."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

from inspector.model import CauseKind, Guard, Location, Role
from inspector.model.values import show, show_setting
from inspector.observe.privacy import environment_read_once, hidden, short_value, shorten
from inspector.observe.sources import is_installed
from inspector.torch_trace.parsers.guard_forms import form_of
from inspector.torch_trace.parsers.guards import (
    RawGuard,
    expected_length,
    expected_member,
    expected_value,
    parse_state,
    parse_tensor,
)
from inspector.torch_trace.parsers.names import path_of, user_name

SOURCE = r"[LG]\['[^']+'\](?:\.(?!size\(|stride\(|storage_offset\(|item\()\w+|\[[^\[\]]*\])*"
_INTERNAL = re.compile(
    r"G\['__(?:builtins|optimizer|import_torch)|G\['torch'\]|\.__(?:dict|mro|class)__$"
    r"|\._(?:modules|parameters|buffers|\w*_hooks)$|^list\(dict\.keys|\.__(?:kw)?defaults__$"
)
# These tables go by their owner's name, so a condition on one must say which it is about.
_TABLES = [
    (re.compile(pattern), words)
    for pattern, words in [
        (r"\.__mro__\[[1-9]\d*\]\.__dict__\)?$", "a base class"),
        (r"^(?:dict\()?type\(.*\.__dict__\)?$", "its class"),
        (r"\.(?:__dict__\[')?(_modules|_parameters|_buffers|__dict__)(?:'\])?$", r"its \1"),
    ]
]
# What a library reads of its own functions and globals, and not of the user's objects.
_PLUMBING = re.compile(r"G\[|\.__\w+__|^L\['(?:args|kwargs)'\]$|^(?:dict\(|type\()")


def sources_in(expression: str) -> list[str]:
    """The values that a condition mentions, each once."""
    return list(dict.fromkeys(re.findall(SOURCE, expression)))


def readable_guards(
    guards: Iterable[RawGuard],
    aliases: Mapping[str, str],
    read_at: Callable[[str, Location | None], Location | None],
) -> list[Guard]:
    """The guards grouped by variable, with the boilerplate last."""
    by_name: dict[str, list[Guard]] = {}
    named = tuple(aliases.items())
    with environment_read_once() as environment:
        for guard in guards:
            name, text, shown, boilerplate = _described(guard, named, environment)
            location = read_at(guard.source, guard.cited)
            if location and _PLUMBING.search(guard.source) and is_installed(location.file):
                boilerplate = True
            by_name.setdefault(name, []).append(Guard(name, text, shown, location, boilerplate))
    flat = [guard for group in by_name.values() for guard in group]
    return sorted(flat, key=lambda guard: (guard.boilerplate, guard.name == "settings"))


# A recompile repeats nearly every guard. The environment decides what is hidden, so it is a key.
@lru_cache(maxsize=20_000)
def _described(
    guard: RawGuard, named: tuple[tuple[str, str], ...], environment: int
) -> tuple[str, str, str, bool]:
    """The variable, the condition, the code that may be kept, and whether it is boilerplate."""
    aliases = dict(named)
    subjects = [guard.source] if guard.source else sources_in(guard.code)
    name = user_name(subjects[0], aliases) if subjects else "settings"
    text, boilerplate = _wording(guard, aliases)
    if table := _table(guard.source):
        boilerplate = True
        if guard.kind == "TYPE_MATCH" or expected_member(guard):
            text = f"{table} {text}"
    return name, text, guard.shown, boilerplate or any(map(_INTERNAL.search, subjects))


def _table(source: str) -> str:
    found = ((pattern.search(source), words) for pattern, words in _TABLES)
    return next((match.expand(words) for match, words in found if match), "")


def _wording(guard: RawGuard, aliases: Mapping[str, str]) -> tuple[str, bool]:
    """The condition, and whether it is boilerplate."""
    kind = guard.value_type.rpartition(".")[2]
    if tensor := parse_tensor(guard.code):
        shape, strides = show(tensor.sizes), show(tensor.strides)
        text = f"is a {tensor.type} of {tensor.dtype} on {tensor.device}, "
        text += f"shape {shape}, strides {strides}"
        return text + ", requires grad" * tensor.requires_grad, tensor.type == "Parameter"
    if " against " in guard.code and (state := parse_state(guard.code)):
        # Grad mode and autocast first: they are the ones that programs switch.
        ordered = sorted(state.items(), key=lambda each: each[0][0] == CauseKind.GLOBAL_STATE)
        return "; ".join(f"{name}: {show_setting(value)}" for (_, name), value in ordered), False
    if form := form_of(guard.code):
        return form.wording, bool(form.setting) or form.kind == CauseKind.TYPE
    match guard.kind:
        case "NOT_NONE":
            return "is not None", False
        case "FLOAT_IS_NAN" | "COMPLEX_IS_NAN":
            return "is nan", False
        case "TORCH_FUNCTION_MODE_STACK":
            return "the same __torch_function__ modes are active", True
        case "DEFAULT_DEVICE":
            return f"the default device is {guard.code.rpartition('== ')[2]}", True
        case "TYPE_MATCH":
            return f"has type {kind}", kind in ("dict", "OrderedDict", "tuple", "Tensor")
        case "ID_MATCH":
            what = "function" if kind == "code" else kind
            return f"is the same {what}", kind in ("module", "builtin_function_or_method", "type")
        case "NO_TENSOR_ALIASING":
            return "is not the same object as another tensor input", True
        case "DIMENSION_DYNAMIC_MARKING_GUARD":
            return "has no new marks on its dimensions", True
    if (value := expected_value(guard)) is not None:
        if sources_in(value):
            return f"is {shorten(user_name(value, aliases))}", False
        is_environment = (
            "environ" in guard.source and path_of(guard.source).role == Role.ENVIRONMENT
        )
        return f"is {hidden(value) if is_environment else short_value(value)}", False
    if (length := expected_length(guard)) is not None:
        return f"has length {length}", False
    if guard.source and (member := expected_member(guard)):
        return (
            f"has {'' if member[1] else 'no '}{short_value(member[0])}",
            guard.kind == "NO_HASATTR",
        )
    return user_name(guard.shown, aliases), not sources_in(guard.code)
