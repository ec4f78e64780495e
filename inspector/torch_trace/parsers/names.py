"""Dynamo's sources, such as `L['self']._modules['drop'].training`, as the user would write them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from inspector.model import Path, Role, Root
from inspector.observe.privacy import redact_code

#: How sources begin: a value pending at a graph break, a NumPy array, and a mode on the stack.
STACK, FROM_NUMPY, MODE = "___stack", "___from_numpy", "___get_torch_function_mode_stack_at"
# Something that a subscript, an attribute or a call can follow: a name and its trailers.
_PATH = r"[\w.]+(?:\[[^\[\]]*\][\w.]*)*"
# Functions that stand around a value and leave it the same thing to the user.
_WRAPPERS = (
    "___from_numpy|___as_tensor|dict|type|list|int|cast_symbool_to_symint_guardless"
    "|___unwrap_async_collective_tensor|___list_reverseiterator_backing_list"
)
# A pattern is tried only on a name that holds the text before it, which is far quicker to test.
_REWRITES = [
    (text, re.compile(pattern), replacement)
    for text, pattern, replacement in [
        ("__builtins", r"G\['__builtins_dict__\w*'\]\['(\w+)'\]", r"\1"),
        (
            "dict(type(",
            r"dict\(type\(([^()]+)\)(?:\.__mro__\[\d+\])?\.__dict__\)\['(\w+)'\]",
            r"\1.\2",
        ),
        (".__dict__[", r"\.__dict__\['(_modules|_parameters|_buffers)'\]", r".\1"),
        ("get_referents", r"__import__\('gc'\)\.get_referents\(([^()]+)\)\[0\]", r"\1"),
        ("__import__", r"__import__\('([\w.]+)'\)", r"\1"),
        ("__tensor_flatten__", r"\.__tensor_flatten__\(\)\[0\]", ".inner_tensors"),
        ("unnamed_scope_", r"(?:G\[')?\b_*unnamed_scope_\w+(?:'\])?\['(\w+)'\]", r"\1"),
        ("__optimizer_", r"G\['__optimizer_\w+'\]\(\)", "optimizer"),
        ("__import_", r"\bG\['__import_(?:__main__|builtins)'\]\.", ""),
        ("__import_", r"\bG\['__import_(\w+)'\]", lambda m: m[1].replace("_dot_", ".")),
        ("___stack", r"\bL\['___stack\d+'\]", "intermediate"),
        ("['", r"\b[LG]\['([^']+)'\]", r"\1"),
        ("._", r"\.(?:_modules|_parameters|_buffers|__dict__)\['([A-Za-z_]\w*)'\]", r".\1"),
        ("._modules[", r"\._modules\['(\d+)'\]", r"[\1]"),
        ("._", r"\.(?:_modules|_parameters|_buffers)(?=\[|$|\))", ""),
        ("", r"\.(?:__code__|__func__|fget|cell_contents)\b|\.__mro__\[\d+\]", ""),
        (".__dict__", r"\.__dict__\b", ""),
        ("environ", r"\benviron\._data(?:(\[)b?)?", r"environ\1"),
        ("._", r"\._(name|value)_\b", r".\1"),
        ("(", rf"\b(?:{_WRAPPERS})\(({_PATH})\)(?:\.item\(\))?", r"\1"),
        ("_fields(", rf"\b___(?:namedtuple|dataclass)_fields\(({_PATH})\)", r"fields(\1)"),
        ("dict.keys", rf"list\(dict\.keys\(({_PATH})\)\)\[(\d+)\]", r"\1.__key__[\2]"),
        (
            "getitem",
            rf"\b(?:(?:dict|list)\.__getitem__|___\w+_getitem)\(({_PATH}), ([^()]+)\)",
            r"\1[\2]",
        ),
        (
            "getattr",
            rf"\b(?:object\.__getattribute__|getattr)\(({_PATH}), ['\"](\w+)['\"]\)",
            r"\1.\2",
        ),
        ("mode_stack_at", r"___get_torch_function_mode_stack_at\((\d+)\)", r"modes[\1]"),
        ("___", r"\b___(\w+)", r"\1"),
    ]
]


_ROLES = [
    (re.compile(pattern), role)
    for pattern, role in [
        (r"^___from_numpy", Role.ARRAY),
        (r"\._modules$", Role.MODULE),
        (r"\._base$", Role.BASE),
        (r"\._buffers\[[^\]]*\]$", Role.BUFFER),
        (r"\._(global_)?(forward|backward)_(pre_)?hooks$", Role.HOOKS),
        (r"\benvironb?('\])?(\._data)?\[", Role.ENVIRONMENT),
    ]
]
_UNNAMED = re.compile(r"(?<![\w.])args\[(\d{1,9})\]")


def path_of(source: str, aliases: Mapping[str, str] | None = None) -> Path:
    """`aliases` names the sources that hide their names."""
    role = next((role for pattern, role in _ROLES if pattern.search(source)), Role.OTHER)
    expression = _expression(source, aliases)
    if unnamed := _UNNAMED.match(expression):
        path = Path.of(f"_{expression[unnamed.end() :]}", Root.UNNAMED, role)
        if path.name == "_":
            return replace(path, name=str(int(unnamed[1]) + 1))
    if STACK in source:
        root = Root.INTERMEDIATE
    elif "__closure__" in source:
        root = Root.OTHER
    else:
        root = Root.GLOBAL if re.match(r"(\w+\()*G\[", source) else Root.ARGUMENT
    return Path.of(_with_positions(expression), root, role)


def user_name(source: str, aliases: Mapping[str, str] | None = None) -> str:
    """As `path_of`, for display. It also takes an expression over several sources."""
    return _with_positions(_expression(source, aliases))


def _with_positions(expression: str) -> str:
    if "args[" not in expression:
        return expression
    name = _UNNAMED.sub(lambda found: f"argument {int(found[1]) + 1}", expression)
    return re.sub(r"(argument \d+)(?=[.\[])", r"(\1)", name)


def _expression(source: str, aliases: Mapping[str, str] | None) -> str:
    name = source
    for hidden in sorted(aliases or (), key=len, reverse=True):
        if aliases and hidden in name:
            name = name.replace(hidden, aliases[hidden])
    return _rewritten(redact_code(name))


@lru_cache(maxsize=20_000)
def _rewritten(name: str) -> str:
    name = re.sub(r"\b(?:L\[')?kwargs(?:'\])?\['(\w+)'\]", r"\1", name)
    for _ in range(4):  # Wrappers nest, and each pass peels one.
        before = name
        for text, pattern, replacement in _REWRITES:
            if text in name:
                name = pattern.sub(replacement, name)  # type: ignore[call-overload]
        if name == before:
            break
    name = re.sub(rf"({_PATH})\.__key__\[", r"list(\1)[", name) if "__key__" in name else name
    return re.sub(r"\.size\(\)\[", ".shape[", name)


def module_path(source: str, aliases: Mapping[str, str] | None = None) -> str:
    """A module's path as `named_modules` gives it: `h.0.attn`."""
    name = re.sub(r"\[slice\([^)]*\)\]", "", user_name(source, aliases))
    name = re.sub(r"\['?([^\]']+)'?\]", r".\1", name)
    return re.sub(r"^self(\.|$)", "", name)
